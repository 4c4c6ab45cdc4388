"""A design's settings, and the contents of the files that they refer to. docs/settings.md describes each key."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, structs, to_builtins

from ..errors import Error, error_context, format_suggestion
from .applicability import require_applicable_keys
from .board import Board, Megahertz, load_board
from .document import ConfigStruct, convert_document, parse_yaml, read_file

DESIGN_SUFFIXES = (".yaml", ".yml")
FILE_SETTINGS = ("model", "weights", "data")
MAX_FILE_BYTES = 2**31 - 1  # protobuf's limit on a message
Bits = Annotated[int, Meta(ge=4, le=32)]
PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeFloat = Annotated[float, Meta(ge=0)]
Seed = Annotated[int, Meta(ge=1, le=10**9)]
IoMode = Literal["stream", "parallel"]


class LayerSettings(ConfigStruct, frozen=True):
    """The overrides for the layers that one key of ``layers`` matches."""

    pe: PositiveInt | None = None
    simd: PositiveInt | None = None
    bits: Bits | None = None
    format: str | None = None
    weight_format: str | None = None


class Target(ConfigStruct, frozen=True):
    """The throughput and clock frequency that an FPGA design is folded for."""

    fps: Annotated[float, Meta(gt=0, le=1e10)] | None = None
    clock_mhz: Megahertz | None = None


class Budget(ConfigStruct, frozen=True):
    """The limits on a design's metrics. The stage table in pipeline.py says which stage measures each."""

    agreement: Annotated[float, Meta(ge=0, le=1)] | None = None
    accuracy: Annotated[float, Meta(ge=0, le=1)] | None = None
    luts: NonNegativeFloat | None = None
    brams: NonNegativeFloat | None = None
    dsps: NonNegativeFloat | None = None
    latency_cycles: NonNegativeFloat | None = None
    interval_cycles: NonNegativeFloat | None = None
    fmax_mhz: Megahertz | None = None
    ram_bytes: NonNegativeFloat | None = None
    flash_bytes: NonNegativeFloat | None = None
    instructions: NonNegativeFloat | None = None


class Sweep(ConfigStruct, frozen=True):
    """The values of each swept setting. Every combination is one variant."""

    board: Annotated[list[str | None], Meta(min_length=1)] | None = None
    bits: Annotated[list[Bits | None], Meta(min_length=1)] | None = None
    target: Annotated[list[Target], Meta(min_length=1)] | None = None
    io: Annotated[list[IoMode], Meta(min_length=1)] | None = None
    dsps: Annotated[list[bool], Meta(min_length=1)] | None = None
    seed: Annotated[list[Seed], Meta(min_length=1)] | None = None


class Settings(ConfigStruct, frozen=True):
    """The top-level keys of a design file."""

    model: str
    weights: str | None = None
    data: str | None = None
    board: str | None = None
    bits: Bits | None = None
    tolerance: Annotated[float, Meta(gt=0, le=1)] = 0.01
    saturate: bool = False
    inputs: dict[str, str] | None = None
    outputs: Annotated[list[str | int], Meta(min_length=1)] | None = None
    target: Target = Target()
    io: IoMode = "stream"
    flow: Literal["verilog", "hls"] = "verilog"
    dsps: bool = True
    isa: Literal["portable", "avx2", "avx512vnni", "avx512vbmi", "neon"] | None = None
    layers: dict[str, LayerSettings] | None = None
    seed: Seed | None = None
    budget: Budget = Budget()
    sweep: Sweep | None = None

    def select_layer_settings(self, *fields: str) -> list[tuple[str, dict[str, Any]]]:
        """Return each ``layers`` pattern that sets any of ``fields``, with those values, in file order.

        A step's key then covers only the fields that the step reads.
        """
        selected = [
            (pattern, {name: value for name, value in structs.asdict(layer).items() if name in fields and value})
            for pattern, layer in (self.layers or {}).items()
        ]
        return [(pattern, values) for pattern, values in selected if values]


def get_changed_values(section: ConfigStruct) -> dict[str, Any]:
    """Return the fields of ``section`` that differ from their defaults, as a design file would state them."""

    def convert_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: convert_value(item) for key, item in value.items()}
        return get_changed_values(value) if isinstance(value, ConfigStruct) else to_builtins(value)

    values = ((field, getattr(section, field.name)) for field in structs.fields(section))
    return {field.name: convert_value(value) for field, value in values if value != field.default}


def require_applicable_settings(settings: Settings, boards: Collection[object]) -> None:
    """Raise Error if a setting or a budget would have no effect on any of ``boards``."""
    require_applicable_keys(get_changed_values(settings), boards)


def match_layer_names(pattern: str, names: Iterable[str]) -> list[str]:
    """Return ``[pattern]`` if it is in ``names``, else the names that match it as a glob. Raise Error if none does."""
    names = list(names)
    matches = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
    if not matches:
        raise Error(f"layers: {pattern!r} matches no layer. {format_suggestion(pattern, names)}")
    return matches


@dataclass(frozen=True)
class DesignSpec:
    """All inputs of a design's build. Each file is read once, so later edits to it have no effect."""

    name: str
    settings: Settings
    model: bytes
    read_external_data: Callable[[str], bytes]  # takes a path relative to the model file
    weights: bytes | None
    data: bytes | None
    board: Board | None


def sanitize_design_name(stem: str) -> str:
    """Return ``stem`` with the characters replaced that are unsafe in a directory name or a doit task name."""
    return re.sub(r"^\W|[^\w .+@,()-]", "_", stem[:100]) or "model"


def validate_design_name(name: str) -> str:
    """Return ``name``, or raise Error if it is not a valid design name."""
    if not isinstance(name, str) or name != sanitize_design_name(name) or name in ("last-run.json", "index.html"):
        raise Error(f"{name!r} is not a valid design name. Use letters, digits, spaces, '_', '.' and '-'.")
    return name


def read_design(path: Path, overrides: Mapping[str, Any] = {}, name: str | None = None) -> DesignSpec:
    """Return the design in the file ``path``, with ``overrides`` applied. ``name`` defaults to the file's stem."""
    content = read_file(path)
    with error_context(path.name):
        document = parse_yaml(content) | dict(overrides)
        return create_design_spec(name or path.stem, document, path.parent, path.parent / "boards")


def _find_external_data(model_path: Path, location: str) -> Path:
    """Return the path of a model's external data, which is beside the model file or a symbolic link to it.

    In Hugging Face's cache, git-annex and DVC, the model and its data are both links into a content-addressed store.
    """
    links = [model_path]
    while links[-1].is_symlink():  # the model has been read, so its links have no cycle
        links.append(links[-1].parent / links[-1].readlink())
    relative_path = Path(os.path.normpath(location))
    # The file beside the link's target was exported with it; one beside the link may be an outdated copy.
    candidates = (link.parent / relative_path for link in reversed(links))
    path = next(filter(Path.exists, candidates), model_path.parent / relative_path)
    is_confined = len(links) > 1 or path.resolve().is_relative_to(model_path.parent.resolve())
    if relative_path.is_absolute() or ".." in relative_path.parts or not is_confined:
        raise Error(f"external data {location!r} is outside the model's directory. Move the file into that directory.")
    return path


def create_design_spec(
    name: str, document: dict[str, Any], base_directory: Path, boards_directory: Path, model: bytes | None = None
) -> DesignSpec:
    """Validate ``document``, and read the files that it refers to, relative to ``base_directory``.

    ``model`` is the content of an in-memory model, which replaces the model file.
    """
    settings = convert_document(document, Settings)
    model_path = (base_directory / Path(settings.model).expanduser()).absolute()

    @cache
    def read_external_data(location: str) -> bytes:
        if model is not None:
            raise Error(
                f"the model refers to external data {location!r}. Pass the model's path, or load the data into it."
            )
        with error_context(settings.model):
            return read_file(_find_external_data(model_path, location), MAX_FILE_BYTES)

    def read_optional_file(path: str | None) -> bytes | None:
        return None if path is None else read_file(base_directory / Path(path).expanduser(), MAX_FILE_BYTES)

    board = None if settings.board is None else load_board(settings.board, boards_directory)
    if not (settings.sweep and settings.sweep.board):
        require_applicable_settings(structs.replace(settings, sweep=None), [board])  # `expand_sweep` checks the sweep
    return DesignSpec(
        validate_design_name(name),
        settings,
        read_file(model_path, MAX_FILE_BYTES) if model is None else model,
        read_external_data,
        read_optional_file(settings.weights),
        read_optional_file(settings.data),
        board,
    )
