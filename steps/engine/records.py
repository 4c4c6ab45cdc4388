"""The result of each step in one run, as listeners receive it and last-run.json stores it."""

from collections.abc import Iterable
from typing import Literal, TypedDict

import msgspec

from .step import Step

Status = Literal["ran", "cached", "up-to-date", "failed", "skipped"]
UP_TO_DATE_REASON = "its inputs and outputs are unchanged"


class RunRecord(TypedDict):
    """A row of last-run.json."""

    design: str
    stage: str
    layer: str | None
    step: str
    status: Status
    why: str
    seconds: float
    where: str | None  # "shared" for a hit in the shared store, or the address of the worker that executed the step


def create_run_record(
    step: Step, status: Status, reason: str, seconds: float = 0.0, origin: str | None = None
) -> RunRecord:
    """Return the row of last-run.json for ``step``, with ``reason`` as its `why` and ``origin`` as its `where`."""
    return RunRecord(
        design=step.design,
        stage=step.stage,
        layer=step.layer,
        step=step.name,
        status=status,
        why=reason,
        seconds=round(seconds, 4),
        where=origin,
    )


def group_records(records: Iterable[RunRecord], by: Literal["design", "stage", "status"]) -> dict[str, list[RunRecord]]:
    """Return ``records`` grouped by their value of the field ``by``, in order of first occurrence."""
    groups: dict[str, list[RunRecord]] = {}
    for record in records:
        groups.setdefault(record[by], []).append(record)
    return groups


def encode_records(records: Iterable[RunRecord]) -> bytes:
    """Return ``records`` as a JSON array with one record per line."""
    return b"[\n" + b",\n".join(map(msgspec.json.encode, records)) + b"\n]\n"


class BuildListener:
    """Receives events, from any thread, for the steps that are not up to date."""

    def on_step_started(self, step: Step) -> None:
        """Handle the start of ``step``, which precedes its cache lookup."""

    def on_step_finished(self, step: Step, record: RunRecord) -> None:
        """Handle the completion or failure of ``step``."""
