"""One run's access to a shared store. A failure of the store causes one warning, and the build continues."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from msgspec import structs

from ...errors import Error
from ..build import MAX_CONCURRENT_TRANSFERS
from ..entry import Blob, CacheEntry
from ..files import compute_digest
from ..garbage_collection import UPLOAD_LOGS
from ..options import OPTIONS_FILE, TIME_UNITS, BuildOptions
from ..store import LocalStore
from . import SIGNING_KEY_VARIABLE, require_extra

if TYPE_CHECKING:
    from .objects import RemoteStore
    from .signing import Signer

log = logging.getLogger("bitkiln")

Operation = Literal["read", "write", "verify"]
FALLBACK_MESSAGES: dict[Operation, str] = {
    "read": "Continuing without the shared store",
    "write": "Continuing without uploads",
    "verify": "Building the affected steps locally",
}


def fetch_upload_epoch(options: BuildOptions, signing_key: str | None) -> str | None:
    """Return a publisher's upload epoch, or None for a reader. An up-to-date design uploads again when it changes."""
    if not options.shared or not signing_key:
        return None
    from .objects import RemoteStore
    from .signing import Signer

    generation = b""
    with suppress(Error):  # the build retries with the full timeout, and reports a failure
        generation = RemoteStore(structs.replace(options, timeout=options.timeout / 10)).get_generation()
    return _compute_upload_epoch(options, Signer(signing_key), generation or os.urandom(8))


def _compute_upload_epoch(options: BuildOptions, signer: Signer, generation: bytes) -> str:
    """Return an identifier that changes after any deletion from the store, and weekly so that gc retains results."""
    week = time.time() // TIME_UNITS["w"]
    return compute_digest(repr((options.shared, options.endpoint, signer.public_key, generation, week)).encode())


class _UploadLog:
    """The action keys that this machine has uploaded in one upload epoch."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.keys: set[str] = set()
        with suppress(OSError):
            self.keys = set(path.read_text(errors="replace").split())

    def append_keys(self, keys: Iterable[str]) -> None:
        """Append those ``keys`` that the log lacks. A write error is ignored, since it only repeats uploads."""
        with suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("a") as file:
                file.write("".join(f"{key}\n" for key in keys if key not in self.keys))


class SharedStore:
    """Implements ``RemoteCache``. It connects on first use, and uploads in the background if it has a signing key."""

    def __init__(self, options: BuildOptions, local: LocalStore, signing_key: str | None) -> None:
        require_extra("shared")
        if signing_key and (options.shared or "").startswith("http"):
            raise Error(
                f"shared: the web server {options.shared} is read-only. To publish, set `shared` to its directory or "
                f"bucket; otherwise unset {SIGNING_KEY_VARIABLE}."
            )
        if not signing_key and not options.trust and not options.scheduler:
            log.warning("No result is read from the shared store, because `trust` in %s is empty.", OPTIONS_FILE)
        self._options = options
        self._local = local
        self._trusted_keys = list(options.trust)  # the signer of the most recent hit is first
        self._signer: Signer | None = None
        if signing_key:
            from . import signing

            self._signer = signing.Signer(signing_key)
        self._upload_log: _UploadLog | None = None
        self._remote: RemoteStore | None = None
        self._missing_keys: set[str] = set()
        self._failed_operations: set[Operation] = set()
        self._uploads: dict[str, Future[bool | None]] = {}
        self._upload_pool = ThreadPoolExecutor(MAX_CONCURRENT_TRANSFERS)
        self._lock = threading.RLock()

    def get_entry(self, key: str) -> CacheEntry | None:
        """Return a trusted signer's entry for ``key``, or None."""
        if key in self._missing_keys:
            return None
        for signer in self._trusted_keys:
            if entry := self._try_operation("read", lambda remote: remote.read_entry(signer, key)):  # noqa: B023 - called within the iteration
                self._trusted_keys = sorted(self._trusted_keys, key=lambda other: other != signer)
                return entry
        self._missing_keys.add(key)
        return None

    def download_blobs(self, blobs: Iterable[Blob]) -> dict[str, bytes]:
        """Return the content of each available blob in ``blobs``, by digest."""
        from .objects import map_concurrently

        def download_blob(blob: Blob) -> tuple[str, bytes | None]:
            return blob.digest, self._try_operation("read", lambda remote: remote.read_blob(blob))

        return {digest: content for digest, content in map_concurrently(download_blob, blobs) if content is not None}

    def upload_blobs(self, blobs: Mapping[str, bytes]) -> bool:
        """Upload ``blobs`` (contents by digest) without an entry, and return whether that succeeded."""

        def write_blobs(remote: RemoteStore) -> bool:
            remote.write_blobs(blobs)
            return True

        return bool(self._try_operation("write", write_blobs))

    def schedule_upload(self, key: str, is_new: bool) -> None:
        """Upload the local entry for ``key`` in the background, if this run has a signing key."""
        with self._lock:
            if (signer := self._signer) and key not in self._uploads:
                upload = partial(self._upload_result, signer=signer, key=key, is_new=is_new)
                self._uploads[key] = self._upload_pool.submit(self._try_operation, "write", upload)

    def close(self, wait: bool) -> bool:
        """Complete the uploads if ``wait``, else cancel them. Return whether all of them succeeded."""
        self._upload_pool.shutdown(wait, cancel_futures=not wait)
        uploaded_keys = [key for key, upload in self._uploads.items() if wait and upload.result()]
        self._failed_operations |= {"read", "write"}  # transfers in progress stop after their current request
        if self._upload_log:
            self._upload_log.append_keys(uploaded_keys)
        return len(uploaded_keys) == len(self._uploads)

    def _try_operation[T](self, operation: Operation, function: Callable[[RemoteStore], T]) -> T | None:
        """Return the result of ``function``, or None if it fails or ``operation`` is disabled.

        A failed write disables further writes. A failed read or connection disables both reads and writes.
        """
        from .objects import InvalidObjectError

        if (remote := self._get_connection(operation)) is None:
            return None
        try:
            return function(remote)
        except Error as error:
            self._record_failure("verify" if isinstance(error, InvalidObjectError) else operation, error)
            return None

    def _get_connection(self, operation: Operation) -> RemoteStore | None:
        """Return the store, connecting on first use, or None if that fails or ``operation`` is disabled."""
        from .objects import RemoteStore

        with self._lock:
            if not self._failed_operations.isdisjoint((operation, "read")):
                return None
            if self._remote is None:
                try:
                    self._remote = RemoteStore(self._options, may_create=bool(self._signer or self._options.scheduler))
                except Error as error:
                    self._record_failure("read", error)
            return self._remote

    def _record_failure(self, operation: Operation, error: Error) -> None:
        with self._lock:
            if not self._failed_operations:
                log.warning("The shared store %s: %s. %s.", self._options.shared, error, FALLBACK_MESSAGES[operation])
            self._failed_operations.add(operation)

    def _upload_result(self, remote: RemoteStore, signer: Signer, key: str, is_new: bool) -> bool:
        """Sign and upload the result for ``key`` if this machine built it. Return True unless the store raises.

        The files are read from the local store, because any program may have modified those in artifacts/.
        """
        epoch = _compute_upload_epoch(self._options, signer, remote.get_generation())
        with self._lock:
            self._upload_log = self._upload_log or _UploadLog(self._local.directory / UPLOAD_LOGS / epoch)
        if (is_new or key not in self._upload_log.keys) and (entry := self._local.read_entry(key)) and not entry.signer:
            contents = {blob.digest: self._local.read_blob(blob.digest) for blob in entry.outputs.values()}
            blobs = {digest: content for digest, content in contents.items() if content is not None}
            if len(blobs) == len(contents):
                remote.write_blobs(blobs)
                remote.write_entry(signer, entry)
        return True
