"""The record of the last doit run, for `bitkiln summary`. Builds through the Python interface do not change it."""

import time
from pathlib import Path

import msgspec

from ..engine.files import write_files_atomically
from ..engine.records import RunRecord
from ..engine.workspace import Workspace
from ..errors import Error
from .metrics import KeyMetrics

UNFINISHED_RUN_MESSAGE = "doit did not finish: it was killed, could not load dodo.py, or is still running."


class LastRun(msgspec.Struct):
    """The results of one doit run."""

    timestamp: float = msgspec.field(name="run")  # identifies the run
    key_metrics: dict[str, KeyMetrics] = msgspec.field(name="designs")  # by design
    records: list[RunRecord] | None = None  # None in files of release 0.1.0, which stored them only in last-run.json
    error: str = ""  # a failure outside any step


def write_last_run(
    workspace: Workspace, error: str, records: list[RunRecord], key_metrics: dict[str, KeyMetrics]
) -> None:
    """Replace the last run of ``workspace``. ``error`` is the message of a failure outside any step, or empty."""
    last_run = LastRun(time.time(), key_metrics, records, error)
    write_files_atomically({_get_last_run_path(workspace): msgspec.json.encode(last_run)}, workspace.state_directory)


def read_last_run(workspace: Workspace) -> LastRun:
    """Return the last run of ``workspace``, with its records. Raises Error if there is none."""
    try:
        last_run = msgspec.json.decode(_get_last_run_path(workspace).read_bytes(), type=LastRun)
        if last_run.records is None:
            records_path = workspace.directory / "last-run.json"
            last_run.records = msgspec.json.decode(records_path.read_bytes(), type=list[RunRecord])
    except FileNotFoundError, msgspec.DecodeError:
        raise Error(f"{workspace.directory} has no record of a finished run. Run `doit` first.") from None
    return last_run


def _get_last_run_path(workspace: Workspace) -> Path:
    return workspace.state_directory / "figures.json"
