"""Typed declarations of the files that steps exchange. Planning imports them, so they must not need numpy."""

from collections.abc import Mapping
from typing import Generic, TypeVar, cast

import msgspec

T = TypeVar("T")


class Artifact(msgspec.Struct, Generic[T], frozen=True):
    """A file's name and the type of its content: ``bytes``, or a type that is stored as JSON."""

    name: str
    content_type: type[T]
    is_indented: bool = True  # False for large files that only programs read

    def decode(self, content: bytes) -> T:
        """Return the value that ``content`` stores, validated against the artifact's type."""
        if self.content_type is bytes:
            return cast("T", content)
        return msgspec.json.decode(content, type=self.content_type)

    def read(self, files: Mapping[str, bytes], prefix: str = "") -> T:
        """Return the value of the file ``prefix + name`` in ``files``."""
        return self.decode(files[prefix + self.name])

    def read_optional(self, files: Mapping[str, bytes], prefix: str = "") -> T | None:
        """Return the value of the file ``prefix + name``, or None if ``files`` has no such file."""
        return self.read(files, prefix) if prefix + self.name in files else None

    def read_all(self, files: Mapping[str, bytes]) -> dict[str, T]:
        """Return the value of each file ``DIRECTORY/name`` in ``files``, by DIRECTORY."""
        suffix = f"/{self.name}"
        return {path.removesuffix(suffix): self.decode(files[path]) for path in files if path.endswith(suffix)}

    def write(self, value: T, prefix: str = "") -> dict[str, bytes]:
        """Return ``{prefix + name: content}``, to be merged into a step's outputs."""
        if isinstance(value, bytes):
            return {prefix + self.name: value}
        content = msgspec.json.encode(value)
        return {prefix + self.name: msgspec.json.format(content, indent=1) + b"\n" if self.is_indented else content}


class ArrayArtifact(msgspec.Struct, Generic[T], frozen=True):
    """A structure that contains numpy arrays, stored as two files. ``ir.arrays`` reads and writes it."""

    stem: str

    @property
    def structure(self) -> Artifact[bytes]:
        """The JSON file, which does not depend on any array's values."""
        return Artifact(f"{self.stem}.json", bytes)

    @property
    def values(self) -> Artifact[bytes]:
        """The file with the arrays' bytes."""
        return Artifact(f"{self.stem}.bin", bytes)
