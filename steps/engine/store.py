"""The local store: content-addressed blobs, and one entry per action key that lists a step's outputs."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from .entry import STORE_FORMAT, Blob, CacheEntry, decode_entry
from .files import compute_digest, read_verified_file, write_files_atomically
from .garbage_collection import BLOBS, ENTRIES, STAGING, ObjectInfo, collect_garbage

PRIVATE_BLOBS = f"{BLOBS}/private"  # these contain rows of data, so a CI job deletes them before it uploads the store
WRITE_LOG = "written"  # the number of bytes that each run has written since the last garbage collection
WRITE_LOG_RECORD_BYTES = 8


def get_store_directory() -> Path:
    """Return the directory of the user's local store: $BITKILN_CACHE, or else the platform's cache directory."""
    if directory := os.environ.get("BITKILN_CACHE"):
        return Path(directory).expanduser().absolute()
    from platformdirs import user_cache_path

    return user_cache_path("bitkiln")


class LocalStore:
    """A store that is safe for concurrent threads and processes. A corrupt or concurrently deleted object is a miss."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory / STORE_FORMAT
        self._write_sizes: list[int] = []  # a list, because appending is atomic

    def read_blob(self, digest: str) -> bytes | None:
        """Return the content that has the SHA-256 ``digest``, or None if it is missing or corrupt."""
        for directory in BLOBS, PRIVATE_BLOBS:
            if (content := read_verified_file(self._get_object_path(directory, digest), digest)) is not None:
                return content
        return None

    def read_entry(self, key: str) -> CacheEntry | None:
        """Return the entry for ``key`` and mark it as recently used, or return None if it is missing or corrupt."""
        path = self._get_object_path(ENTRIES, key)
        try:
            entry = _decode_checksummed_entry(path.read_bytes(), key)
        except OSError, ValueError:
            return None
        with suppress(OSError):
            os.utime(path)  # garbage collection evicts the least recently used entries
        return entry

    def write_objects(
        self, blobs: Mapping[str, bytes], entry: CacheEntry | None = None, is_private: bool = False
    ) -> None:
        """Write those ``blobs`` (contents by digest) that the store lacks, and then ``entry``."""
        directory = PRIVATE_BLOBS if is_private else BLOBS
        contents = {
            self._get_object_path(directory, digest): content
            for digest, content in blobs.items()
            if self.read_blob(digest) is None
        }
        if entry:
            body = msgspec.json.encode(entry)
            contents[self._get_object_path(ENTRIES, entry.key)] = compute_digest(body).encode() + b"\n" + body
        write_files_atomically(contents, self.directory / STAGING)
        self._write_sizes.append(sum(map(len, contents.values())))

    def enforce_size_limit(self, max_bytes: int) -> None:
        """Keep the store within ``max_bytes``.

        Listing a large store is slow, so garbage is collected only after a tenth of ``max_bytes`` has been written.
        """
        if not self._write_sizes:
            return
        log_path, headroom = self.directory / WRITE_LOG, max_bytes // 10
        with log_path.open("ab") as file:
            file.write(sum(self._write_sizes).to_bytes(WRITE_LOG_RECORD_BYTES))
        self._write_sizes.clear()
        records = log_path.read_bytes()
        offsets = range(0, len(records), WRITE_LOG_RECORD_BYTES)
        if sum(int.from_bytes(records[offset : offset + WRITE_LOG_RECORD_BYTES]) for offset in offsets) > headroom:
            log_path.unlink(missing_ok=True)
            collect_garbage(self, max_bytes=max_bytes - headroom)

    def list_objects(self, directory: str) -> Iterator[ObjectInfo]:
        """Yield every object under the subdirectory ``directory``."""
        for parent, _, names in os.walk(self.directory / directory):
            for path in (f"{parent}/{name}" for name in names):
                with suppress(FileNotFoundError):
                    status = os.stat(path)  # noqa: PTH116 - pathlib is too slow for a million objects
                    yield ObjectInfo(path, status.st_size, status.st_mtime)

    def read_entries(self, objects: Iterable[ObjectInfo]) -> Iterator[CacheEntry | None]:
        """Yield the entry in each of ``objects``, or None for one that is corrupt or missing."""
        for info in objects:
            try:
                yield _decode_checksummed_entry(Path(info.path).read_bytes(), info.name)
            except FileNotFoundError, ValueError:
                yield None

    def find_corrupt_blobs(self, blobs: Iterable[Blob]) -> list[Blob]:
        """Return those ``blobs`` whose stored content is missing or does not match its digest."""
        return [blob for blob in blobs if self.read_blob(blob.digest) is None]

    def delete_objects(self, objects: Iterable[ObjectInfo]) -> None:
        """Delete ``objects``, ignoring any that no longer exist."""
        for info in objects:
            Path(info.path).unlink(missing_ok=True)

    def _get_object_path(self, directory: str, name: str) -> Path:
        return self.directory / f"{directory}/{name[:1]}/{name}"


def _decode_checksummed_entry(content: bytes, key: str) -> CacheEntry:
    """Return the entry in ``content``, whose first line is the SHA-256 of the rest. Raises ValueError if invalid."""
    checksum, _, body = content.partition(b"\n")
    if checksum != compute_digest(body).encode():
        raise ValueError(f"checksum mismatch in entry {key[:12]}")
    return decode_entry(body, key)
