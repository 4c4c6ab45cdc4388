"""Expands a design's ``sweep`` into one design for each combination of values."""

import math
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from msgspec import structs

from ..errors import Error, error_context
from .applicability import split_by_applicability
from .board import load_board
from .document import convert_document
from .settings import (
    DesignSpec,
    Settings,
    Target,
    get_changed_values,
    require_applicable_settings,
    validate_design_name,
)

MAX_VARIANTS = 1000
VARIANT_SEPARATOR = "@"


def expand_sweep(design: DesignSpec, boards_directory: Path) -> list[DesignSpec]:
    """Return the variants of ``design``, or ``[design]`` if it has no sweep.

    A variant omits the settings that have no effect on its board.
    """
    settings = design.settings
    axes = {key: values for key, values in structs.asdict(settings.sweep).items() if values} if settings.sweep else {}
    if not axes:
        return [design]
    if (variant_count := math.prod(map(len, axes.values()))) > MAX_VARIANTS:
        raise Error(f"sweep: {variant_count:,} variants are more than the limit of {MAX_VARIANTS:,}.")
    with error_context("sweep"):
        board_names = axes.get("board", [settings.board])
        boards = {name: load_board(name, boards_directory) if name else None for name in board_names}
    require_applicable_settings(settings, boards.values())
    variants = {}  # combinations that differ only in omitted settings have the same name
    for values in product(*axes.values()):
        overrides = dict(zip(axes, values, strict=True))
        board = boards[overrides.get("board", settings.board)]
        overrides = split_by_applicability(overrides, [board])[0]
        labels = ",".join(_format_label(key, value) for key, value in overrides.items())
        name = validate_design_name(design.name + VARIANT_SEPARATOR + labels)
        if target := overrides.get("target"):
            base = settings.target
            overrides["target"] = Target(target.fps or base.fps, target.clock_mhz or base.clock_mhz)
        document = get_changed_values(structs.replace(settings, sweep=None, **overrides))
        variant_settings = convert_document(split_by_applicability(document, [board])[0], Settings)
        variants[name] = replace(design, name=name, settings=variant_settings, board=board)
    return list(variants.values())


def _format_label(key: str, value: Any) -> str:
    """Return the part of a variant's name that represents ``value`` of the sweep axis ``key``."""
    match key:
        case "board":
            return str(value or "host")
        case "target":
            quantities = ((value.fps, "fps"), (value.clock_mhz, "mhz"))
            return "+".join(f"{number:.12g}{unit}" for number, unit in quantities if number) or "no-target"
        case "bits":
            return f"{value}bits" if value else "default-bits"
        case "io":
            return str(value)
        case "dsps":
            return "dsps" if value else "no-dsps"
        case "seed":
            return f"seed{value}"
    raise AssertionError(f"internal error: sweep axis {key!r} has no label")
