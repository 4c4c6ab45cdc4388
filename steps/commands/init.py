"""`bitkiln init`: adds a design to a project. It writes nothing until the model is imported, and overwrites nothing."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml

from ..config.board import AmdFpga
from ..config.document import convert_document, parse_yaml, read_file
from ..config.settings import (
    DESIGN_SUFFIXES,
    FILE_SETTINGS,
    DesignSpec,
    Settings,
    create_design_spec,
    sanitize_design_name,
)
from ..engine import resources
from ..engine.files import Files
from ..engine.step import Resource
from ..errors import Error, error_context
from ..importers.artifacts import EXTERNAL_FILES, EXTERNAL_PREFIX, MODEL_FILE, WEIGHTS_FILE
from ..importers.model import import_model, list_external_files
from ..tools.jinja import render_template
from .migrate import finn, hls4ml
from .migrate.translation import Translation

CONFIGS_DIRECTORY = Path("configs")
BOARDS_DIRECTORY = CONFIGS_DIRECTORY / "boards"
PROJECT_TEMPLATES = {"dodo.py": "dodo.py.txt", ".gitignore": "gitignore.txt"}  # by the file that each becomes

type _ConfigFormat = Literal["hls4ml", "finn_build", "finn_folding"]


class _ForeignConfig(NamedTuple):
    path: Path
    document: dict[str, Any]


def _detect_config_format(document: dict[str, Any]) -> _ConfigFormat | None:
    if "class_name" in document:  # a Keras model
        return None
    if hls4ml.is_project_config(document):
        return "hls4ml"
    if finn.is_build_config(document):
        return "finn_build"
    return "finn_folding" if finn.is_folding_config(document) else None


class _SourceFiles:
    """The files on the command line, classified by their content, and the files that they refer to."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths: dict[str, Path] = {}  # by setting: model, weights and data
        self.configs: dict[_ConfigFormat, _ForeignConfig] = {}
        for path in paths:
            self._add_file(path)
        if config := self.configs.get("hls4ml"):
            references = hls4ml.get_referenced_files(config.document)
            for key in ["data"] if "model" in self.paths else FILE_SETTINGS:
                if key in references:
                    self.paths[key] = _resolve_reference(config.path, references[key])
        elif config := self.configs.get("finn_build"):
            if "finn_folding" not in self.configs and (folding_file := config.document.get("folding_config_file")):
                self._add_file(_resolve_reference(config.path, str(folding_file)))
            self.paths.setdefault("model", config.path.with_name("model.onnx"))
        if "model" not in self.paths:
            raise Error(f"{', '.join(map(str, paths))}: no model is specified. Add an ONNX, Keras or TFLite file.")

    def get_document(self, config_format: _ConfigFormat) -> dict[str, Any]:
        """Return the configuration of ``config_format``, or an empty one if there is none."""
        return self.configs[config_format].document if config_format in self.configs else {}

    def _add_file(self, path: Path) -> None:
        suffix, document = path.suffix.lower(), {}
        if suffix in (*DESIGN_SUFFIXES, ".json"):
            with error_context(path.name):
                document = parse_yaml(read_file(path), is_foreign=True)
        if config_format := _detect_config_format(document):
            self.configs[config_format] = _ForeignConfig(path, document)
        elif suffix in DESIGN_SUFFIXES:
            raise Error(f"{path} is not an hls4ml configuration. If it is a design file, move it to configs/.")
        elif "weights" in self.paths:
            raise Error(f"{path} is a third model file. Pass one model, and for a Keras JSON model also its weights.")
        else:
            self.paths["weights" if "model" in self.paths else "model"] = path


def _resolve_reference(config_path: Path, reference: str) -> Path:
    """Return the path that ``reference`` in another tool's configuration means.

    It is relative to that tool's working directory, which may be the file's, the current one, or one that is gone.
    """
    candidates = config_path.parent / reference, Path(reference), config_path.with_name(Path(reference).name)
    return next(filter(Path.exists, candidates), candidates[0])


def add_design(paths: Sequence[Path], name: str | None, board: str | None, data: Path | None) -> None:
    """Write configs/NAME.yaml for the model and configurations in ``paths``, and any missing project files."""
    sources = _SourceFiles(paths)
    files = sources.paths | ({"data": data} if data else {})
    board_setting = {"board": board} if board else {}
    document = {key: str(path) for key, path in files.items()} | board_setting
    spec = create_design_spec(name or sanitize_design_name(files["model"].stem), document, Path(), BOARDS_DIRECTORY)
    with error_context(files["model"].name):
        imported_model = _import_source_model(spec)
    design_path = CONFIGS_DIRECTORY / f"{spec.name}.yaml"
    if any(design_path.with_suffix(suffix).exists() for suffix in DESIGN_SUFFIXES):
        raise Error(f"{design_path} already exists. Choose another name with --name.")
    if Path("dodo.py").exists() and b"bitkiln" not in Path("dodo.py").read_bytes():
        raise Error("./dodo.py exists and does not use bitkiln. Run `bitkiln init` in another directory.")
    translation = Translation(imported_model, "data" in files)
    if sources.configs:
        _translate_configs(sources, translation)
    translation.restrict_to_board(spec.board)

    # The files are referenced and not copied, so that exporting the model again is all that a rebuild needs.
    settings = {key: _format_file_setting(files[key]) for key in FILE_SETTINGS if key in files}
    settings |= translation.settings | board_setting
    convert_document(settings, Settings)
    CONFIGS_DIRECTORY.mkdir(exist_ok=True)
    if translation.board_document and not board:
        _write_board_file(BOARDS_DIRECTORY / f"{settings['board']}.yaml", translation.board_document)
    notes = [" ".join(note.split()) for note in translation.notes]
    template = resources.read_resource(Resource("templates", "project/design.yaml.j2"))
    design_path.write_bytes(render_template(template, settings=settings, yaml_text=_to_yaml(settings), notes=notes))
    for file_name, template_name in PROJECT_TEMPLATES.items():
        if not Path(file_name).exists():
            shutil.copyfile(resources.get_package_directory("templates") / "project" / template_name, file_name)
    if notes:
        print("Not translated:", *(f"  {note}" for note in notes), sep="\n")
    print(f"Wrote {design_path}. Build it with: doit")


def _import_source_model(spec: DesignSpec) -> Files:
    """Return the outputs of the import stage, without a build."""
    inputs = MODEL_FILE.write(spec.model)
    if spec.weights is not None:
        inputs |= WEIGHTS_FILE.write(spec.weights)
    external_paths = EXTERNAL_FILES.read(list_external_files(inputs))
    return import_model(inputs | {EXTERNAL_PREFIX + path: spec.read_external_data(path) for path in external_paths}, [])


def _translate_configs(sources: _SourceFiles, translation: Translation) -> None:
    with error_context(", ".join(config.path.name for config in sources.configs.values())):
        try:
            if "hls4ml" in sources.configs:
                hls4ml.translate_config(sources.get_document("hls4ml"), translation)
            else:
                build_config, folding_config = sources.get_document("finn_build"), sources.get_document("finn_folding")
                finn.translate_configs(build_config, folding_config, translation)
        except (ValueError, TypeError, AttributeError) as error:
            raise Error(f"a value has the wrong type: {error}") from None
        if translation.board_document:
            convert_document(translation.board_document, AmdFpga)


def _write_board_file(path: Path, document: dict[str, Any]) -> None:
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.write_text(_to_yaml(document))
        print(f"Wrote {path}.")


def _to_yaml(document: dict[str, Any]) -> str:
    """Return ``document`` with one line for each key, and for each layer."""
    is_flat = not any(isinstance(value, dict) for value in document.values())
    style = False if is_flat else None
    return yaml.safe_dump(document, default_flow_style=style, sort_keys=False, allow_unicode=True, width=200)


def _format_file_setting(path: Path) -> str:
    """Return ``path`` relative to configs/ if it is in the project, else absolute, so that the project can be moved."""
    path = Path(os.path.abspath(path.expanduser()))  # noqa: PTH100 - resolve() would follow symbolic links
    return os.path.relpath(path, CONFIGS_DIRECTORY) if path.is_relative_to(Path.cwd()) else str(path)
