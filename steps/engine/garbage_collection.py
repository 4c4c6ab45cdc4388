"""Garbage collection for local and shared stores. It takes no lock, because readers verify every object."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from .entry import Blob, CacheEntry

# The subdirectories of a store.
BLOBS, ENTRIES, STAGING, UPLOAD_LOGS = "blobs", "entries", "staging", "published"

GRACE_PERIOD_SECONDS = 24 * 3600  # an unreferenced object that is younger may belong to a running build
UPLOAD_LOG_RETENTION_SECONDS = 14 * 24 * 3600  # no build reads an older upload log


class ObjectInfo(NamedTuple):
    """The metadata of one file in a store."""

    path: str
    size: int
    modification_time: float

    @property
    def name(self) -> str:
        """The last component of the path: a blob's digest, or an entry's key."""
        return self.path.rpartition("/")[2]


class ObjectStore(Protocol):
    """The operations that cache maintenance requires of a store."""

    def list_objects(self, directory: str) -> Iterator[ObjectInfo]:
        """Yield every object under the subdirectory ``directory``."""

    def read_entries(self, objects: Iterable[ObjectInfo]) -> Iterator[CacheEntry | None]:
        """Yield the entry in each of ``objects``, or None for one that is corrupt or missing."""

    def find_corrupt_blobs(self, blobs: Iterable[Blob]) -> list[Blob]:
        """Return those ``blobs`` whose stored content is missing or does not match its digest."""

    def delete_objects(self, objects: Iterable[ObjectInfo]) -> None:
        """Delete ``objects``, ignoring any that no longer exist."""


def collect_garbage(store: ObjectStore, max_bytes: float = math.inf, max_age: float = math.inf) -> list[ObjectInfo]:
    """Retain the newest entries and their blobs within ``max_bytes`` and ``max_age`` seconds, and delete the rest.

    Return the deleted objects.
    """
    now = time.time()
    blobs = {blob.name: blob for blob in store.list_objects(BLOBS)}
    entry_objects = sorted(store.list_objects(ENTRIES), key=lambda info: -info.modification_time)
    evicted, retained_digests, referenced_digests, retained_bytes = list[ObjectInfo](), set[str](), set[str](), 0
    for info, entry in zip(entry_objects, store.read_entries(entry_objects), strict=True):
        digests = {blob.digest for blob in entry.outputs.values()} if entry else set()
        referenced_digests |= digests
        size = info.size + sum(blobs[digest].size for digest in digests - retained_digests if digest in blobs)
        if entry and now - info.modification_time <= max_age and retained_bytes + size <= max_bytes:
            retained_digests |= digests
            retained_bytes += size
        else:
            evicted.append(info)
    for digest in blobs.keys() - retained_digests:
        blob = blobs[digest]
        is_recent = now - blob.modification_time < min(GRACE_PERIOD_SECONDS, max_age)
        if digest not in referenced_digests and is_recent and retained_bytes + blob.size <= max_bytes:
            retained_bytes += blob.size
        else:
            evicted.append(blob)
    for directory, retention in (STAGING, GRACE_PERIOD_SECONDS), (UPLOAD_LOGS, UPLOAD_LOG_RETENTION_SECONDS):
        evicted += [info for info in store.list_objects(directory) if now - info.modification_time > retention]
    store.delete_objects(evicted)  # entries precede their blobs
    return evicted
