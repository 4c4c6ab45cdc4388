"""The two-level cache that one run uses: the local store, backed by an optional shared store."""

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Protocol

from .entry import Blob, CacheEntry, OutputDigests
from .files import Files
from .store import LocalStore

log = logging.getLogger("bitkiln")


class RemoteCache(Protocol):
    """A shared store. Its methods never raise: an object that is unreachable or fails verification is a miss."""

    def get_entry(self, key: str) -> CacheEntry | None:
        """Return a trusted signer's entry for ``key``, or None."""

    def download_blobs(self, blobs: Iterable[Blob]) -> dict[str, bytes]:
        """Return the content of each available blob in ``blobs``, by digest."""

    def schedule_upload(self, key: str, is_new: bool) -> None:
        """Upload the local entry for ``key`` in the background, if this run has a signing key.

        Unless ``is_new``, an entry that this machine has uploaded in the current epoch is skipped.
        """

    def close(self, wait: bool) -> bool:
        """Complete the uploads if ``wait``, else cancel them. Return whether all of them succeeded."""


class Cache:
    """Looks up and stores results. A local store that is not writable causes one warning, and no failure."""

    def __init__(
        self, local: LocalStore, max_bytes: int, shared: RemoteCache | None = None, trusted_keys: Collection[str] = ()
    ) -> None:
        self.shared = shared
        self._local = local
        self._max_bytes = max_bytes
        self._trusted_keys = trusted_keys
        self._has_warned = False

    def is_trusted(self, signer: str | None) -> bool:
        """Return whether this project accepts results from ``signer``, which is None for this machine."""
        return signer is None or signer in self._trusted_keys

    def get_local_entry(self, key: str) -> CacheEntry | None:
        """Return the local store's entry for ``key``, or None if it is absent or its signer is not trusted."""
        # All of a user's projects use one local store, so it may hold entries that only another project trusts.
        entry = self._local.read_entry(key)
        return entry if entry and self.is_trusted(entry.signer) else None

    def get_shared_entry(self, key: str) -> CacheEntry | None:
        """Return the shared store's entry for ``key`` and copy it to the local store, or return None."""
        entry = self.shared.get_entry(key) if self.shared else None
        if entry:
            self._write_objects({}, entry)
        return entry

    def read_outputs(self, outputs: OutputDigests, may_download: bool) -> Files | None:
        """Return all files in ``outputs``, or None if any is unavailable. ``may_download`` enables the shared store."""
        contents = {blob.digest: self._local.read_blob(blob.digest) for blob in outputs.values()}
        missing = {blob for blob in outputs.values() if contents[blob.digest] is None}
        if missing and may_download and self.shared:
            downloaded = self.shared.download_blobs(missing)
            self._write_objects(downloaded)
            contents |= downloaded
        files = {name: content for name, blob in outputs.items() if (content := contents[blob.digest]) is not None}
        return files if len(files) == len(outputs) else None

    def store_result(self, entry: CacheEntry, files: Files, is_private: bool) -> None:
        """Write ``entry`` and its ``files`` to the local store."""
        self._write_objects({blob.digest: files[name] for name, blob in entry.outputs.items()}, entry, is_private)

    def schedule_upload(self, key: str, is_new: bool = False) -> None:
        """Schedule the upload of the local entry for ``key``, if there is a shared store."""
        if self.shared:
            self.shared.schedule_upload(key, is_new)

    def close(self, wait: bool) -> bool:
        """Close the shared store and enforce the local size limit. Return whether no upload is outstanding."""
        is_published = self.shared.close(wait) if self.shared else True
        try:
            self._local.enforce_size_limit(self._max_bytes)
        except OSError as error:
            self._warn_once(error)
        return is_published

    def _write_objects(
        self, blobs: Mapping[str, bytes], entry: CacheEntry | None = None, is_private: bool = False
    ) -> None:
        try:
            self._local.write_objects(blobs, entry, is_private)
        except OSError as error:
            self._warn_once(error)

    def _warn_once(self, error: OSError) -> None:
        has_warned, self._has_warned = self._has_warned, True
        if not has_warned:
            log.warning(
                "The cache at %s cannot be written (%s). Continuing without caching results.",
                self._local.directory,
                error.strerror,
            )
