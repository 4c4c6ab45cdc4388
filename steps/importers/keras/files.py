"""Reads Keras's file formats: a model's architecture, and each layer's weights in order of creation."""

import io
import json
import math
import re
import zipfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from ...config.settings import MAX_FILE_BYTES
from ...errors import Error
from ...ir.arrays import Array
from ...ir.types import MAX_CONSTANT_ELEMENTS
from .. import HDF5_MAGIC, ZIP_MAGIC

type SerializedLayer = dict[str, Any]  # the class_name and config of a layer or a model

# The attributes in which a layer stores its sublayers, in the order of their weights.
SUBLAYER_ATTRIBUTES = (
    *("forward_layer", "backward_layer", "cell", "batchnorm"),
    *("query_dense", "key_dense", "value_dense", "output_dense"),
)


class WeightGroup(ABC):
    """The stored weights of a model or a layer."""

    @abstractmethod
    def read_arrays(self) -> list[Array]:
        """Return this layer's weight arrays in order of creation."""

    @abstractmethod
    def split_by_layer(self, layers: Sequence[SerializedLayer]) -> list[WeightGroup]:
        """Return the weight group of each of this model's ``layers``."""

    def get_wrapped_layer(self) -> WeightGroup:
        """Return the weight group of the layer that this TimeDistributed layer wraps."""
        return self


class SavedModel(NamedTuple):
    """The contents of a Keras model's files."""

    architecture: SerializedLayer
    weights: WeightGroup
    keras_version: tuple[int, ...]


def read_saved_model(content: bytes, weights: bytes | None) -> SavedModel:
    """Return the model in ``content``, a .keras, .h5 or JSON file. The HDF5 file ``weights`` overrides its weights."""
    version = None
    if content.startswith(ZIP_MAGIC):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if "config.json" not in archive.namelist():
                raise Error(
                    "the zip file has no config.json, so it is not a .keras model. "
                    "If it is a PyTorch model, export it to ONNX."
                )
            if (size := sum(member.file_size for member in archive.infolist())) > MAX_FILE_BYTES:
                raise Error(f"the archive has {size:,} bytes uncompressed; the limit is {MAX_FILE_BYTES >> 20} MiB.")
            config_json = archive.read("config.json")
            version = json.loads(archive.read("metadata.json"))["keras_version"]
            weights = weights or archive.read("model.weights.h5")
    elif content.startswith(HDF5_MAGIC):
        attributes = _open_hdf5(content).attrs
        if "model_config" not in attributes:
            raise Error(
                "the file contains only weights. Set `weights` to this file, and `model` to the JSON of `to_json()`."
            )
        config_json, version = attributes["model_config"], attributes.get("keras_version")
        weights = weights or content
    else:
        config_json = content
    architecture = json.loads(config_json, object_hook=_unwrap_builtin_type)
    if "class_name" not in architecture:
        raise Error("the JSON has no `class_name`, so it is not a Keras model.")
    if weights is None or not weights.startswith(HDF5_MAGIC):
        raise Error("the file contains only the architecture. Set `weights` to the .h5 file that `save_weights` wrote.")
    root = _open_hdf5(weights)
    root = _find_member(root, "model_weights") or root
    weight_group = _WeightsByName(root) if _read_name_list(root, "layer_names") else _WeightsByClass(root)
    version = version or architecture.get("keras_version", "3")  # only Keras 2 writes its version into the JSON
    return SavedModel(architecture, weight_group, tuple(map(int, re.findall(r"\d+", _decode_text(version)))))


def _unwrap_builtin_type(value: dict[str, Any]) -> Any:
    """Return the tuple, array, slice or ellipsis that Keras serialized as ``value``, or else ``value`` itself."""
    class_name, config = value.get("class_name"), value.get("config", value.get("items"))
    if class_name in ("__tuple__", "__numpy__", "__tensor__"):
        return config["value"] if isinstance(config, dict) else config
    if class_name == "__slice__":
        return slice(*(value["config"][key] for key in ("start", "stop", "step")))
    return ... if class_name == "__ellipsis__" else value


def _open_hdf5(content: bytes) -> h5py.File:
    return h5py.File(io.BytesIO(content), "r")


def _decode_text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _find_member(group: Any, path: str) -> Any:
    """Return the group or dataset at ``path``, or None. Links are rejected, since they can refer to other files."""
    for name in path.split("/"):
        if group is None or (link := group.get(name, getlink=True)) is None:
            return None
        if not isinstance(link, h5py.HardLink):
            raise Error(
                f"HDF5 path {path!r} is a link (soft or external), which is not followed. Save the model again."
            )
        group = group[name]
    return group


def _read_dataset(dataset: h5py.Dataset) -> Array:
    if dataset.external or dataset.is_virtual:
        raise Error(f"dataset {dataset.name!r} is stored in another file. Save the model again.")
    if math.prod(dataset.shape) > MAX_CONSTANT_ELEMENTS or dataset.dtype.kind not in "fiu":
        raise Error(
            f"dataset {dataset.name!r} has dtype {dataset.dtype} and shape {dataset.shape}; weights must be numeric "
            f"and have at most {MAX_CONSTANT_ELEMENTS:,} elements."
        )
    return np.asarray(dataset[()])


def _read_name_list(group: h5py.Group, key: str) -> list[str]:
    """Return the names in the attribute ``key``. Keras splits a long list into ``key0``, ``key1`` and so on."""
    chunk_keys = [name for name in group.attrs if re.fullmatch(rf"{key}\d*", name)]
    chunk_keys.sort(key=lambda name: (len(name), name))
    return [_decode_text(name) for chunk_key in chunk_keys for name in group.attrs[chunk_key]]


class _WeightsByName(WeightGroup):
    """The .h5 format: each layer of the top-level model has a group that lists the paths of its weights."""

    def __init__(self, group: h5py.Group | None, paths: list[str] | None = None) -> None:
        self._group = group
        self._paths = paths  # None for the top-level model

    def read_arrays(self) -> list[Array]:
        return [_read_dataset(_find_member(self._group, path)) for path in self._paths or []]

    def split_by_layer(self, layers: Sequence[SerializedLayer]) -> list[WeightGroup]:
        return [self._select_layer(layer["config"]) for layer in layers]

    def _select_layer(self, config: dict[str, Any]) -> WeightGroup:
        name = config.get("name", "")
        if self._paths is None:
            group = _find_member(self._group, name)
            return _WeightsByName(group, [] if group is None else _read_name_list(group, "weight_names"))
        paths = [path for path in self._paths if f"/{name}/" in f"/{path}"]
        if not paths and "layers" in config:  # the paths do not always include the name of a nested model
            paths = self._paths
        return _WeightsByName(self._group, paths)


class _WeightsByClass(WeightGroup):
    """The .keras and .weights.h5 format: a tree in which a model's layers are numbered within their class."""

    def __init__(self, group: h5py.Group | None) -> None:
        self._group = group

    def read_arrays(self) -> list[Array]:
        variables = _find_member(self._group, "vars") or ()
        arrays = [_read_dataset(_find_member(variables, str(index))) for index in range(len(variables))]
        for name in SUBLAYER_ATTRIBUTES:
            sublayer = _find_member(self._group, name) or _find_member(self._group, f"_{name}")
            if sublayer is not None:
                arrays += _WeightsByClass(sublayer).read_arrays()
        return arrays

    def split_by_layer(self, layers: Sequence[SerializedLayer]) -> list[WeightGroup]:
        # Keras 2.12 and 2.13 use another name for the parent group, and count each layer with weights twice.
        legacy_parent = _find_member(self._group, "_layer_checkpoint_dependencies")
        parent = legacy_parent or _find_member(self._group, "layers")
        index_step = 2 if legacy_parent else 1
        next_indices: Counter[str] = Counter()
        groups: list[WeightGroup] = []
        for layer in layers:
            stem = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", layer["class_name"]).lower()
            name = f"{stem}_{next_indices[stem]}" if next_indices[stem] else stem
            next_indices[stem] += index_step
            groups.append(_WeightsByClass(_find_member(parent, name)))
        return groups

    def get_wrapped_layer(self) -> WeightGroup:
        return _WeightsByClass(_find_member(self._group, "layer"))
