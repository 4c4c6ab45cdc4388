"""The layout of a shared store: compressed blobs, and signed entries in one directory per signer.

Separate directories prevent teams that do not trust each other from overwriting each other's entries.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import compress

from ...errors import Error
from ..build import MAX_CONCURRENT_TRANSFERS
from ..entry import Blob, CacheEntry
from ..files import compute_digest
from ..garbage_collection import BLOBS, ENTRIES, ObjectInfo
from ..options import BuildOptions
from .signing import PUBLIC_KEY_PREFIX, Signer, verify_entry
from .transport import ForbiddenError, StoreUnavailableError, Transport

MAX_ENTRY_BYTES = 2**26
GENERATION_PATH = "generation"
EXISTENCE_CHECK_THRESHOLD_BYTES = 2**16  # for a larger blob, a HEAD request is faster than a redundant upload


class InvalidObjectError(Error):
    """An object is missing, or fails the verification of its signature, format or digest."""


def map_concurrently[A, B](function: Callable[[A], B], items: Iterable[A]) -> list[B]:
    """Return ``function`` applied to each of ``items``, using up to MAX_CONCURRENT_TRANSFERS threads."""
    if len(items := list(items)) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(MAX_CONCURRENT_TRANSFERS) as pool:
        return list(pool.map(function, items))


def _get_blob_path(digest: str) -> str:
    return f"{BLOBS}/{digest[:2]}/{digest}"


def _get_entry_path(signer: str, key: str) -> str:
    return f"{ENTRIES}/{signer.removeprefix(PUBLIC_KEY_PREFIX)}/{key[:2]}/{key}"


class RemoteStore:
    """Reads, verifies and writes the objects of a shared store. Any method may raise StoreUnavailableError."""

    def __init__(self, options: BuildOptions, may_create: bool = False, may_list: bool = False) -> None:
        self._transport = Transport(options, may_create)
        self._may_create = may_create
        self._may_list = may_list
        self._is_blob_valid: dict[str, bool] = {}  # by digest, for the blobs that this run has read or written
        self._generation: bytes | StoreUnavailableError | None = None
        self._generation_lock = threading.Lock()

    def get_generation(self) -> bytes:
        """Return a random identifier that changes whenever objects are deleted. A writer creates it if it is absent.

        It is read once. A failure is not retried, since all concurrent requests would repeat it in turn.
        """
        with self._generation_lock:
            if self._generation is None:
                try:
                    self._generation = self._read_generation()
                except StoreUnavailableError as error:
                    self._generation = error
        if isinstance(self._generation, StoreUnavailableError):
            raise self._generation
        return self._generation

    def read_entry(self, signer: str, key: str) -> CacheEntry | None:
        """Return the entry of ``signer`` for ``key``, or None if it is absent. Raises InvalidObjectError if invalid."""
        content = self._read_object(_get_entry_path(signer, key), MAX_ENTRY_BYTES)
        try:
            return None if content is None else verify_entry(content, key, signer)
        except ValueError as error:
            raise InvalidObjectError(f"entry {key[:12]} is rejected: {error}") from None

    def read_blob(self, blob: Blob) -> bytes:
        """Return the content of ``blob``. Raises InvalidObjectError if it is missing or corrupt.

        ``blob.size``, which comes from a signed entry, bounds both the download and the decompression.
        """
        max_compressed_size = blob.size + blob.size // 64 + 1024
        compressed = self._read_object(_get_blob_path(blob.digest), max_compressed_size, blob.size)
        content = None
        if compressed:
            with suppress(zstd.ZstdError):
                content = zstd.ZstdDecompressor().decompress(compressed, blob.size + 1)
        if content is None or compute_digest(content) != blob.digest:
            self._is_blob_valid[blob.digest] = False
            raise InvalidObjectError(f"blob {blob.digest[:12]} is {'missing' if compressed is None else 'corrupt'}")
        self._is_blob_valid[blob.digest] = True
        return content

    def write_blobs(self, blobs: Mapping[str, bytes]) -> None:
        """Upload ``blobs`` (contents by digest), except those that are known to be present."""

        def write_blob(digest: str) -> None:
            path, content = _get_blob_path(digest), blobs[digest]
            is_present = self._is_blob_valid.get(digest)
            if is_present is None and len(content) > EXISTENCE_CHECK_THRESHOLD_BYTES:
                is_present = self._transport.has_object(path)
            if not is_present:
                self._transport.put_object(path, zstd.compress(content))
            self._is_blob_valid[digest] = True

        map_concurrently(write_blob, blobs)

    def write_entry(self, signer: Signer, entry: CacheEntry) -> None:
        """Sign ``entry``, and upload it to the directory of ``signer``."""
        self._transport.put_object(_get_entry_path(signer.public_key, entry.key), signer.sign_entry(entry))

    def list_objects(self, directory: str) -> Iterator[ObjectInfo]:
        """Yield every object under the subdirectory ``directory``."""
        return self._transport.list_objects(directory)

    def read_entries(self, objects: Iterable[ObjectInfo]) -> Iterator[CacheEntry | None]:
        """Yield the entry in each of ``objects``, or None for one that is invalid or missing.

        Each signature is verified with the public key that names its directory, whether or not that key is trusted.
        """

        def read_listed_entry(info: ObjectInfo) -> CacheEntry | None:
            try:
                return self.read_entry(PUBLIC_KEY_PREFIX + info.path.split("/")[1], info.name)
            except InvalidObjectError:
                return None

        return iter(map_concurrently(read_listed_entry, objects))

    def find_corrupt_blobs(self, blobs: Iterable[Blob]) -> list[Blob]:
        """Return those ``blobs`` whose stored content is missing or does not match its digest."""

        def is_corrupt(blob: Blob) -> bool:
            try:
                self.read_blob(blob)
            except InvalidObjectError:
                return True
            return False

        blobs = list(blobs)
        return list(compress(blobs, map_concurrently(is_corrupt, blobs)))

    def delete_objects(self, objects: Iterable[ObjectInfo]) -> None:
        """Delete ``objects``, and start a new generation so that publishers upload their results again."""
        if paths := [info.path for info in objects]:
            self._start_generation()  # in case this process is killed
            map_concurrently(self._transport.delete_object, paths)
            self._start_generation()  # for the publishers that ran during the deletion

    def _read_generation(self) -> bytes:
        if self._may_create:
            with suppress(ForbiddenError):
                if generation := self._transport.get_object(GENERATION_PATH, MAX_ENTRY_BYTES):
                    return generation
            self._start_generation()
        try:
            return self._transport.get_object(GENERATION_PATH, MAX_ENTRY_BYTES) or b""
        except ForbiddenError as error:
            message = f"{error}: `credentials` grants no read access, or nothing is published yet"
            raise StoreUnavailableError(message) from None

    def _start_generation(self) -> None:
        self._transport.put_object(GENERATION_PATH, os.urandom(8).hex().encode())

    def _read_object(self, path: str, max_size: int, expected_size: int = 0) -> bytes | None:
        """Return the object at ``path``, or None. Status 403 is a miss if the generation object is readable."""
        try:
            return self._transport.get_object(path, max_size, expected_size)
        except ForbiddenError:
            if self._may_list:  # garbage collection would delete the unreadable entry as corrupt
                raise
            self.get_generation()
            return None
