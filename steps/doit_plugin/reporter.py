"""Console output: doit's lines for the user's tasks, and a summary of each design at the end of a run."""

import os
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from doit.exceptions import UnmetDependency
from doit.reporter import ConsoleReporter

from ..engine.records import RunRecord, group_records
from ..pipeline import STAGES, format_stage_summaries
from ..report import SWEEP
from .stamps import DesignResult

STAGE_COLUMN_WIDTH = 11


def _format_status(record: RunRecord) -> str:
    return record["status"] + {None: "", "shared": " in the shared store"}.get(record["where"], " on workers")


def format_step_counts(records: Sequence[RunRecord]) -> Iterator[str]:
    """Yield a line for each stage of one design: its step counts by status, its time, and the first rebuild reason."""
    if all(record["status"] == "up-to-date" for record in records):
        yield f"all {len(records)} steps are up to date"
        return
    records_by_stage = group_records(records, "stage")
    for stage in sorted(records_by_stage, key=[*STAGES, SWEEP].index):
        stage_records = records_by_stage[stage]
        status_counts = Counter(map(_format_status, stage_records)).most_common()
        line = f"{stage:<{STAGE_COLUMN_WIDTH}}{', '.join(f'{count} {status}' for status, count in status_counts):<33} "
        if rebuilt := [record for record in stage_records if record["status"] in ("ran", "cached")]:
            first = next((record for record in rebuilt if record["status"] == "ran"), rebuilt[0])
            layer = f"{first['layer']!r}: " if first["layer"] and len(rebuilt) < len(stage_records) else ""
            line += f"{sum(record['seconds'] for record in rebuilt):6.2f} s  {layer}{first['why']}"
        yield line.rstrip()


def format_design_summary(name: str, records: Sequence[RunRecord], result: DesignResult, artifacts: Path) -> str:
    """Return the step counts, metrics and products of the design ``name``, whose outputs are under ``artifacts``."""
    summaries = format_stage_summaries(result.metrics)
    result_lines = [f"{stage:<{STAGE_COLUMN_WIDTH}}{summary}" for stage, summary in summaries.items()]
    result_lines += [" " * STAGE_COLUMN_WIDTH + os.path.relpath(artifacts / path) for path in result.products]
    if result.stop_reason:
        result_lines.append(f"Stopped here: {result.stop_reason}")
    lines = list(format_step_counts(records))
    if result_lines:
        lines += ["Result", *result_lines]
    return f"{name}\n" + "".join(f"  {line}\n" for line in lines)


class UserTaskReporter(ConsoleReporter):  # type: ignore[misc]
    """Reports the user's tasks as doit does, and omits bitkiln's own, which the summary covers."""

    def __init__(self, stream: TextIO, own_task_names: Collection[str]) -> None:
        super().__init__(stream, {})
        self._own_task_names = own_task_names

    def execute_task(self, task: Any) -> None:
        if task.name not in self._own_task_names:
            super().execute_task(task)

    def skip_uptodate(self, task: Any) -> None:
        if task.name not in self._own_task_names:
            super().skip_uptodate(task)

    def add_failure(self, task: Any, fail: Any) -> None:
        if task.name not in self._own_task_names:
            super().add_failure(task, fail)
        elif not isinstance(fail, UnmetDependency) and fail.traceback:  # an internal error, not a bitkiln.Error
            sys.stderr.write(fail.get_msg())
