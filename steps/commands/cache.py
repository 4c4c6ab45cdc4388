"""`bitkiln cache`: statistics, verification and garbage collection of the local or the shared store, and keygen."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

from ..engine.garbage_collection import BLOBS, ENTRIES, ObjectInfo, ObjectStore, collect_garbage
from ..engine.options import OPTIONS_FILE, TIME_UNITS, BuildOptions, parse_duration, parse_size
from ..engine.remote import SIGNING_KEY_VARIABLE, require_extra
from ..engine.store import LocalStore, get_store_directory
from ..errors import Error, error_context


class CacheCommands:
    """The subcommands that operate on the shared store if ``shared``, else on the local one. Each yields its output."""

    def __init__(self, options: BuildOptions, shared: bool) -> None:
        self._options = options
        self._is_shared = shared
        self._store: ObjectStore = _open_shared_store(options) if shared else LocalStore(get_store_directory())
        self.location = str(options.shared if shared else get_store_directory())

    def format_statistics(self) -> Iterator[str]:
        """Yield the store's object counts and size, and the age of its oldest entry."""
        entries, blobs = list(self._store.list_objects(ENTRIES)), list(self._store.list_objects(BLOBS))
        size, limit = _format_total_size(entries + blobs), "" if self._is_shared else f" of {self._options.cache_size}"
        yield f"{self.location}: {len(entries):,} entries and {len(blobs):,} blobs, {size}{limit}"
        if entries:
            days = (time.time() - min(entry.modification_time for entry in entries)) / TIME_UNITS["d"]
            yield f"The oldest entry was {'published' if self._is_shared else 'used'} {days:.1f} days ago."

    def verify_store(self, delete: bool) -> Iterator[str]:
        """Yield a line for each corrupt object. Delete those objects if ``delete``, else raise Error if any exist."""
        entry_objects = list(self._store.list_objects(ENTRIES))
        entries = dict(zip(entry_objects, self._store.read_entries(entry_objects), strict=True))
        blob_objects = {info.name: info for info in self._store.list_objects(BLOBS)}
        referenced_blobs = {blob for entry in entries.values() if entry for blob in entry.outputs.values()}
        present_blobs = [blob for blob in referenced_blobs if blob.digest in blob_objects]
        corrupt_digests = {blob.digest for blob in self._store.find_corrupt_blobs(present_blobs)}
        errors = {blob_objects[digest]: "is corrupt" for digest in corrupt_digests}
        for info, entry in entries.items():
            if entry is None:
                errors[info] = "is corrupt or has an invalid signature"
                continue
            digests = {blob.digest for blob in entry.outputs.values()}
            # The local store holds a signed entry without its blobs if no build has needed to download them.
            requires_blobs = self._is_shared or not entry.signer
            if digests & corrupt_digests:
                errors[info] = "references a corrupt blob"
            elif requires_blobs and not digests <= blob_objects.keys():
                errors[info] = "references a missing blob"
        yield from (f"{info.path} {message}" for info, message in sorted(errors.items()))
        if errors and not delete:
            raise Error(f"{len(errors):,} objects are corrupt. Builds ignore them; pass --delete to remove them.")
        self._store.delete_objects(errors)
        summary = f"{len(entries):,} entries and {len(referenced_blobs):,} blobs checked"
        yield f"{summary}, {len(errors):,} deleted" if delete else summary

    def collect_garbage(self, max_size: str | None, max_age: str | None) -> Iterator[str]:
        """Evict the entries beyond ``max_size`` and ``max_age``. By default the local store shrinks to `cache_size`."""
        if not max_size and not max_age:
            if self._is_shared:
                raise Error("`cache gc --shared` requires --max-size or --max-age.")
            max_size = self._options.cache_size
        max_bytes = parse_size(max_size) if max_size else math.inf
        deleted = collect_garbage(self._store, max_bytes, parse_duration(max_age) if max_age else math.inf)
        yield f"Deleted {len(deleted):,} objects, {_format_total_size(deleted)}."
        yield from self.format_statistics()


def generate_signing_key(path: Path) -> Iterator[str]:
    """Write a new secret key to ``path``, and yield the instructions for using it."""
    require_extra("shared")
    from ..engine.remote.signing import write_new_key

    if path.exists():
        raise Error(f"{path} already exists, and an overwritten key cannot be recovered. Specify a different path.")
    public_key = write_new_key(path)
    yield f"Wrote the secret key to {path}. Keep it out of version control. To publish with it:"
    yield f"    set {SIGNING_KEY_VARIABLE} to that path, or in CI to the file's content"
    yield f"To use the results that it signs, add to {OPTIONS_FILE}:"
    yield f"    trust: [{public_key}]"


def _open_shared_store(options: BuildOptions) -> ObjectStore:
    if not options.shared or options.shared.startswith("http"):
        raise Error(
            f"--shared requires a listable store, which a web server is not: set `shared` in {OPTIONS_FILE} "
            "to a directory or an S3 bucket."
        )
    require_extra("shared")
    from ..engine.remote.objects import RemoteStore

    with error_context(options.shared):
        return RemoteStore(options, may_list=True)


def _format_total_size(objects: list[ObjectInfo]) -> str:
    return f"{sum(info.size for info in objects) / 1e6:,.1f} MB"
