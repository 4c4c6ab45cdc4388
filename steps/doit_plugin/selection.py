"""Maps the selected task names and patterns to the stages that they request of each design."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from ..config.sweep import VARIANT_SEPARATOR
from ..pipeline import STAGES
from ..report import REPORT, SWEEP

FLASH = "flash"
DEFAULT_STAGES = [stage for stage in STAGES if stage != REPORT]  # a report is built only on request


def is_stage_task(name: str) -> bool:
    """Return whether the task ``name`` starts with a stage, ``flash`` or ``sweep``."""
    return name.partition(":")[0] in (*STAGES, FLASH, SWEEP)


class _Selector(NamedTuple):
    stages: list[str]
    design_pattern: str  # a design's name, or a glob


def _parse_selector(task: str) -> _Selector:
    if not is_stage_task(task):  # its stage is a wildcard
        return _Selector(DEFAULT_STAGES, "*")
    stage, _, remainder = task.partition(":")
    stages = {SWEEP: DEFAULT_STAGES, FLASH: ["bitfile"]}.get(stage, [stage])
    return _Selector(stages, remainder.partition(":")[0] or "*")


class Selection:
    """The task names and patterns that select bitkiln's tasks."""

    def __init__(self, tasks: Sequence[str], may_add_reports: bool = False) -> None:
        """``may_add_reports`` is true if a user's task may add a report to ``tasks`` at run time."""
        self.tasks = tasks
        self.may_select_steps = any(task != "*" and ("*" in task or task.count(":") > 1) for task in tasks)
        self._may_add_reports = may_add_reports
        self._selectors = list(map(_parse_selector, tasks))

    def list_explicit_designs(self) -> list[str]:
        """Return the designs that are named without a wildcard."""
        return [pattern for _, pattern in self._selectors if "*" not in pattern]

    def list_explicit_stages(self, design: str) -> list[str]:
        """Return the stages that are selected as STAGE:NAME, where NAME is exactly ``design``."""
        return [stages[0] for stages, pattern in self._selectors if pattern == design and len(stages) == 1]

    def get_selected_stages(self, *names: str) -> list[str]:
        """Return the stages that may be requested of a design with any of ``names``, in pipeline order."""
        matches = [stages for stages, pattern in self._selectors if any(fnmatchcase(name, pattern) for name in names)]
        return [stage for stage in STAGES if any(stage in stages for stages in matches)]

    def may_select_report(self, *names: str) -> bool:
        """Return whether the report of a design with any of ``names`` may be requested."""
        return self._may_add_reports or REPORT in self.get_selected_stages(*names)

    def may_select_variants(self, design: str) -> bool:
        """Return whether a name or pattern may match a sweep variant of ``design``."""
        prefix = design + VARIANT_SEPARATOR
        patterns = (pattern.partition("*") for _, pattern in self._selectors)
        return any(head.startswith(prefix) or (star and prefix.startswith(head)) for head, star, _ in patterns)

    def selects_flash(self, design: str) -> bool:
        """Return whether ``flash:design`` is selected. A pattern must start with ``flash`` to select it."""
        return any(task.startswith(FLASH) and fnmatchcase(f"{FLASH}:{design}", task) for task in self.tasks)
