"""The design's fixed-point settings, resolved against the names of the model's nodes."""

from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from ..config.settings import match_layer_names
from ..errors import error_context
from .formats import FixedPointFormat


@dataclass(frozen=True)
class Precision:
    """The fixed-point widths and formats for the source model's float computations. Later patterns take precedence."""

    default_bits: int
    widths: list[tuple[str, int]]  # by a pattern for node names or layer names
    weight_formats: dict[str, FixedPointFormat]  # by node name
    formats: list[tuple[str, FixedPointFormat]]  # by a pattern for layer names, which are assigned after lowering
    node_names: frozenset[str]

    @classmethod
    def from_settings(
        cls, default_bits: int, layer_settings: list[tuple[str, dict[str, Any]]], node_names: list[str]
    ) -> Precision:
        """Return the precision that the (pattern, settings) pairs in ``layer_settings`` specify."""
        precision = cls(default_bits, [], {}, [], frozenset(node_names))
        for pattern, settings in layer_settings:
            with error_context(f"layers: {pattern!r}"):
                formats = {key: FixedPointFormat.from_notation(text) for key, text in settings.items() if key != "bits"}
            if "bits" in settings:
                precision.widths.append((pattern, settings["bits"]))
            if "weight_format" in settings:
                matched_names = match_layer_names(pattern, node_names)
                precision.weight_formats.update(dict.fromkeys(matched_names, formats["weight_format"]))
            if "format" in settings:
                precision.formats.append((pattern, formats["format"]))
        return precision

    def get_bits(self, *names: str) -> int:
        """Return the width of the last pattern that matches any of ``names``, or else the default."""
        matches = (bits for pattern, bits in reversed(self.widths) if self.matches_pattern(pattern, names))
        return next(matches, self.default_bits)

    def matches_pattern(self, pattern: str, names: Collection[str]) -> bool:
        """Return whether ``pattern`` matches any of ``names``. A pattern that equals a node name is not a glob."""
        is_glob = pattern not in self.node_names
        return pattern in names or (is_glob and any(fnmatchcase(name, pattern) for name in names))

    @property
    def max_bits(self) -> int:
        """The largest width that the settings give to any activation tensor."""
        format_bits = (declared.type.bits for _, declared in self.formats)
        return max([self.default_bits, *(bits for _, bits in self.widths), *format_bits])
