"""`bitkiln watch`: runs doit, and reruns it whenever one of the project's input files changes."""

import multiprocessing
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..config.design_files import list_project_inputs
from ..engine.signals import Terminated
from ..errors import Error

POLL_SECONDS = 0.1  # polling also works on network drives, and there are few files
# Importing these is most of a small rebuild. bitkiln itself is imported for each run, since it may change too.
PRELOADED_MODULES = ["doit.doit_cmd", "jinja2", "msgspec", "numpy", "onnx", "onnxruntime", "rich.live", "yaml"]

type FileStats = dict[Path, tuple[int, int]]  # inode and ctime, by path


def watch_project(root: Path, arguments: Sequence[str]) -> None:
    """Run doit with ``arguments``, now and after each change to an input of the project at ``root``."""
    if not (root / "dodo.py").exists():
        raise Error(f"{root} has no dodo.py. Create a project with `bitkiln init MODEL`.")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    while True:
        initial_stats = _stat_inputs(root)  # before the build, so that a change during it is not missed
        process = context.Process(target=_run_child_process, args=[arguments])
        process.start()
        try:
            process.join()
        except Terminated:
            process.terminate()  # unlike Ctrl-C, the signal may have been sent to this process only
            raise
        finally:
            process.join()  # lets it record the steps that have finished
        print("Watching for changes. Press Ctrl-C to stop.", flush=True)
        _wait_for_change(root, initial_stats)


def _run_child_process(arguments: Sequence[str]) -> None:
    from ..doit_plugin.command import run_doit

    run_doit(arguments)


def _stat_inputs(root: Path) -> FileStats:
    stats = {}
    for path in list_project_inputs(root):
        with suppress(OSError, ValueError):
            status = path.stat()
            stats[path] = status.st_ino, status.st_ctime_ns
    return stats


def _wait_for_change(root: Path, initial_stats: FileStats) -> None:
    """Return once the inputs differ from ``initial_stats`` and two consecutive polls agree, so that writing is done."""
    previous, current = initial_stats, _stat_inputs(root)
    while current == initial_stats or current != previous:
        time.sleep(POLL_SECONDS)
        previous, current = current, _stat_inputs(root)
