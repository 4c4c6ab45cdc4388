"""Finds and loads the design files in a project's configs/ directory."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from ..errors import Error, error_context, format_suggestion
from .document import parse_yaml, read_file
from .settings import DESIGN_SUFFIXES, FILE_SETTINGS, DesignSpec, read_design, sanitize_design_name
from .sweep import VARIANT_SEPARATOR, expand_sweep

type DesignFiles = Mapping[str, Path]  # by design name

_parse_yaml_cached = lru_cache(maxsize=1024)(parse_yaml)  # `bitkiln watch` polls the design files


def _list_design_paths(root: Path) -> list[Path]:
    """Return the design files of the project at ``root``, without hidden files and editors' temporary files."""
    return sorted(path for path in (root / "configs").glob("[!.~#]*") if path.suffix.lower() in DESIGN_SUFFIXES)


def find_design_files(root: Path) -> DesignFiles:
    """Return the design files of the project at ``root``, by design name."""
    files: dict[str, Path] = {}
    for path in _list_design_paths(root):
        name = sanitize_design_name(path.stem)
        if files.setdefault(name, path) != path:
            raise Error(f"configs/{files[name].name} and configs/{path.name} both define design {name!r}. Rename one.")
    return files


def find_parent_design(name: str, files: DesignFiles) -> str | None:
    """Return ``name`` if it has a design file, else the design whose sweep may have that variant, else None."""
    return next((candidate for candidate in (name, name.rpartition(VARIANT_SEPARATOR)[0]) if candidate in files), None)


def require_parent_design(name: str, files: DesignFiles) -> str:
    """Return the result of ``find_parent_design``, or raise Error if that is None."""
    if parent := find_parent_design(name, files):
        return parent
    raise Error(f"there is no design configs/{name}.yaml. {format_suggestion(name, files)}")


def load_variants(name: str, files: DesignFiles) -> list[DesignSpec]:
    """Return the variants of the sweep in the design file ``name``, or the design alone if it has no sweep."""
    path = files[name]
    design = read_design(path, name=name)
    with error_context(path.name):
        variants = expand_sweep(design, path.parent / "boards")
        if conflicts := [variant.name for variant in variants if variant.name != name and variant.name in files]:
            raise Error(f"sweep: variant {conflicts[0]!r} has the same name as another design. Rename that design.")
    return variants


def get_variant(name: str, variants: Sequence[DesignSpec]) -> DesignSpec:
    """Return the element of ``variants`` called ``name``, or raise Error."""
    by_name = {variant.name: variant for variant in variants}
    if name not in by_name:
        raise Error(f"{name!r} is neither a single design nor a sweep variant. {format_suggestion(name, by_name)}")
    return by_name[name]


def load_design_spec(name: str, files: DesignFiles) -> DesignSpec:
    """Return the single design or sweep variant called ``name``."""
    return get_variant(name, load_variants(require_parent_design(name, files), files))


def list_project_inputs(root: Path) -> list[Path]:
    """Return every file that the builds of the project at ``root`` read, without loading the designs."""
    paths = [*root.glob("dodo.py"), *root.glob("bitkiln.y*ml"), *(root / "configs/boards").glob("*.y*ml")]
    return paths + [path for design_path in _list_design_paths(root) for path in list_design_inputs(design_path)]


def list_design_inputs(design_path: Path) -> list[Path]:
    """Return ``design_path`` and the paths that the file refers to."""
    try:
        document = _parse_yaml_cached(read_file(design_path))
    except Error:  # the build reports it
        return [design_path]
    paths = [design_path.parent / Path(str(document[key])).expanduser() for key in FILE_SETTINGS if document.get(key)]
    # Exporters name a model's external data after it.
    return [design_path, *paths, *(Path(f"{path}.data") for path in paths[:1])]
