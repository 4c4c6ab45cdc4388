"""Cache entries: the digests of a step's outputs, which a store indexes by the step's action key."""

from typing import Annotated, Final, Literal, NamedTuple

import msgspec

from .files import Files, compute_digest

STORE_FORMAT: Final = "v1"  # also a store's subdirectory, so that releases with different formats can share a store
Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class Blob(NamedTuple):
    """The SHA-256 and the size in bytes of a file's content."""

    digest: Digest
    size: Annotated[int, msgspec.Meta(ge=0)]


OutputDigests = dict[str, Blob]  # by file name


class CacheEntry(msgspec.Struct, frozen=True):
    """The result of the step with the action key ``key``. The field names are part of the store's format."""

    format: Literal["v1"]
    key: Digest
    outputs: OutputDigests
    signer: str | None = None  # a public key, or None for a result that was built on this machine

    def __post_init__(self) -> None:
        for name in self.outputs:
            if not is_safe_relative_path(name):
                raise ValueError(f"output path {name[:200]!r} is not inside the output directory")


def is_safe_relative_path(name: str) -> bool:
    """Return whether ``name`` is a normalized relative path, which cannot escape the directory it is joined to."""
    return "\0" not in name and {"", ".", ".."}.isdisjoint(name.split("/"))


def hash_files(files: Files) -> OutputDigests:
    """Return the digest and size of each of ``files``, sorted by name."""
    return {name: Blob(compute_digest(files[name]), len(files[name])) for name in sorted(files)}


def create_local_entry(key: str, outputs: OutputDigests) -> CacheEntry:
    """Return the unsigned entry for ``outputs`` that were built on this machine."""
    return CacheEntry(STORE_FORMAT, key, outputs)


def decode_entry(body: bytes, key: str) -> CacheEntry:
    """Return the entry in the JSON ``body``. Raises ValueError if it is invalid or its key is not ``key``."""
    try:
        entry = msgspec.json.decode(body, type=CacheEntry)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None
    if entry.key != key:
        raise ValueError(f"key mismatch: expected {key[:12]}, but the entry has {entry.key[:12]}")
    return entry
