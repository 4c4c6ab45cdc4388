"""Temporary directories that a later process deletes if their owner is killed."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from .files import acquire_file_lock

DIRECTORY_PREFIX = "bitkiln-"
LOCK_FILE = "owner.lock"

_active_directories: set[Path] = set()
os.register_at_fork(after_in_child=_active_directories.clear)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield an empty directory, and delete it when the context exits."""
    _delete_abandoned_directories()
    _active_directories.add(root := Path(tempfile.mkdtemp(prefix=DIRECTORY_PREFIX)))
    with acquire_file_lock(root / "new"):
        try:
            (root / "new").rename(root / LOCK_FILE)  # other processes must never find LOCK_FILE before it is held
            (root / "files").mkdir()
            yield root / "files"
        finally:
            _delete_directory(root)
            _active_directories.discard(root)


def _delete_directory(root: Path) -> None:
    """Delete ``root``. LOCK_FILE is deleted last, so that cleanup can resume if this process is killed."""
    shutil.rmtree(root / "files", ignore_errors=True)
    shutil.rmtree(root, ignore_errors=True)


@atexit.register
def _delete_active_directories() -> None:
    """Delete the directories of doit's daemon threads, whose stacks an interrupt does not unwind."""
    for root in list(_active_directories):
        _delete_directory(root)


@cache
def _delete_abandoned_directories() -> None:
    """Delete this user's directories whose lock no process holds. It runs once per process."""

    def skip_directory() -> None:
        raise BlockingIOError

    for lock_path in Path(tempfile.gettempdir()).glob(f"{DIRECTORY_PREFIX}*/{LOCK_FILE}"):
        with suppress(OSError):
            if lock_path.parent.lstat().st_uid == os.getuid():
                with acquire_file_lock(lock_path, on_wait=skip_directory):
                    _delete_directory(lock_path.parent)
