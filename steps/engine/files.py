"""Content digests, file locks and atomic writes."""

import fcntl
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from weakref import WeakSet

Files = Mapping[str, bytes]  # contents by relative path

_lock_files = WeakSet[FileIO]()


def compute_digest(content: bytes) -> str:
    """Return the SHA-256 of ``content`` in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def read_verified_file(path: Path, expected_digest: str) -> bytes | None:
    """Return the content of ``path``, or None if it is unreadable or its digest is not ``expected_digest``."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    return content if compute_digest(content) == expected_digest else None


def write_files_atomically(contents: Mapping[Path, bytes], staging_directory: Path) -> None:
    """Write all ``contents`` in ``staging_directory``, then rename each in order. A full disk replaces no file."""
    temporary_paths = {path: staging_directory / os.urandom(12).hex() for path in contents}
    try:
        for directory in {staging_directory, *(path.parent for path in contents)}:
            directory.mkdir(parents=True, exist_ok=True)
        for path, temporary_path in temporary_paths.items():
            temporary_path.write_bytes(contents[path])
        for path, temporary_path in temporary_paths.items():
            temporary_path.replace(path)
    except BaseException:
        for temporary_path in filter(Path.exists, temporary_paths.values()):
            temporary_path.unlink()
        raise


@contextmanager
def acquire_file_lock(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold an exclusive lock on ``path`` against other threads and processes. Call ``on_wait`` before blocking.

    The kernel releases the lock if its holder is killed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as file:
        _lock_files.add(file)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            if not file.closed:  # a child that C code forked still has the descriptor, so closing would not unlock
                fcntl.flock(file, fcntl.LOCK_UN)


def _close_lock_files() -> None:
    """Close the lock files that a forked child inherits, so that it does not hold the locks after its parent exits."""
    for file in list(_lock_files):
        file.close()


os.register_at_fork(after_in_child=_close_lock_files)
