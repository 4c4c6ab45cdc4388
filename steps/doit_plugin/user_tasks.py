"""The tasks that a user's dodo.py defines, and their dependencies on bitkiln's tasks and files."""

import os
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from doit.task import Task

from ..config.design_files import DesignFiles, find_parent_design
from .selection import Selection, is_stage_task


class UserTasks:
    """The tasks in dodo.py, indexed by name and by target."""

    def __init__(self, tasks: Sequence[Task], artifacts_directory: Path, design_files: DesignFiles) -> None:
        self.by_name = {task.name: task for task in tasks}
        self._by_target = {target: task for task in tasks for target in task.targets}
        self._artifacts_directory = artifacts_directory
        self._design_files = design_files

    def find_reachable_tasks(self, arguments: Sequence[str]) -> list[Task]:
        """Return the tasks that doit may run for the command-line ``arguments``."""
        reachable: dict[str, Task] = {}
        pending = [task for argument in arguments or ["*"] for task in self._match_argument(argument)]
        while pending:
            if (task := pending.pop()).name not in reachable:
                if _is_dynamic(task):
                    return list(self.by_name.values())
                reachable[task.name] = task
                pending += (match for name in _list_dependencies(task) for match in self._match_reference(name))
        return list(reachable.values())

    def create_selection(self, arguments: Sequence[str], reachable: Sequence[Task]) -> Selection:
        """Return which of bitkiln's tasks the arguments and the ``reachable`` tasks need."""
        is_dynamic = any(map(_is_dynamic, reachable))
        references = [*arguments, *(name for task in reachable for name in _list_dependencies(task))]
        if is_dynamic or not arguments:
            references.append("*")
        names = (
            name if is_stage_task(name) or "*" in name else self._find_stage_task(name)
            for name in references
            if name not in self.by_name and name not in self._by_target
        )
        # A wildcard would select every report task that exists.
        may_add_reports = is_dynamic and bool(arguments) and not any("*" in argument for argument in arguments)
        return Selection(list(dict.fromkeys(filter(None, names))), may_add_reports)

    def declare_targets(self, stage_tasks: Iterable[Task], arguments: Sequence[str], tasks: Sequence[Task]) -> None:
        """Make each path in artifacts/NAME/STAGE that the arguments or ``tasks`` refer to a target of STAGE:NAME.

        Most outputs have no name until their step has run, and doit compares paths as strings.
        """
        by_name = {task.name: task for task in stage_tasks}
        paths = {*arguments, *(path for task in tasks for path in task.file_dep)}
        if any(map(_is_dynamic, tasks)):
            declared = (path for task in by_name.values() for path in task.targets)
            candidates = [*self._artifacts_directory.glob("*/*/**"), *declared]
            paths |= {convert(path) for path in candidates for convert in (os.path.relpath, os.path.abspath)}
        for path in paths:
            if task := by_name.get(self._find_stage_task(path)):
                task.targets.append(path)
        for task in by_name.values():
            task.targets = sorted(set(task.targets) - self._by_target.keys())

    def _find_stage_task(self, path: str) -> str | None:
        """Return STAGE:NAME if ``path`` is in artifacts/NAME/STAGE, else None."""
        resolved, artifacts = Path(path).resolve(), self._artifacts_directory.resolve()
        match resolved.relative_to(artifacts).parts if resolved.is_relative_to(artifacts) else ():
            case (design, stage, _, *_) if is_stage_task(stage) and find_parent_design(design, self._design_files):
                return f"{stage}:{design}"
        return None

    def _match_reference(self, reference: str) -> list[Task]:
        if "*" in reference:
            return [task for name, task in self.by_name.items() if fnmatchcase(name, reference)]
        return [task for task in (self.by_name.get(reference), self._by_target.get(reference)) if task]

    def _match_argument(self, argument: str) -> list[Task]:
        """Return the tasks that ``argument`` may select. If it is unknown, any delayed task creator may define it."""
        if (tasks := self._match_reference(argument)) or is_stage_task(argument):
            return tasks
        return [task for task in self.by_name.values() if task.loader]


def _list_dependencies(task: Task) -> list[str]:
    return [*task.task_dep, *task.wild_dep, *task.setup_tasks, *task.calc_dep, *sorted(task.file_dep)]


def _is_dynamic(task: Task) -> bool:
    """Return whether the task's dependencies are unknown until it runs."""
    return bool(task.calc_dep or task.loader)
