"""Reads samples from a .npz, .npy or .csv file, and matches them to a model's inputs."""

import io
import math
import re
import zipfile
import zlib
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from tokenize import TokenError

import numpy as np
from msgspec import structs

from ..engine.files import Files
from ..errors import Error
from ..ir.arrays import Array, write_arrays
from ..ir.artifacts import DATASET, MODEL_INPUTS
from ..ir.dataset import Dataset
from ..ir.network import Port
from ..runtime.columns import count_elements, is_default_header, match_columns
from .artifacts import DATA_FILE
from .csv_reader import LABEL_NAMES, CsvReader

_INDEX_COLUMN = re.compile(r"Unnamed: 0[.\d]*")  # the name that pandas gives to an index that it reads back
_ONE_HOT_COLUMN = re.compile(r"labels?[\W_]*(\d+)(?:\.0)?\W*", re.IGNORECASE)
_NUMPY_LOAD_ERRORS = ValueError, EOFError, OSError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error, MemoryError


def import_data(files: Files, suffix: str) -> Files:
    """Return the dataset in a file with ``suffix``, and the model's input ports with their column names."""
    dataset, ports = _read_dataset(DATA_FILE.read(files), suffix, MODEL_INPUTS.read(files))
    return write_arrays(DATASET, dataset) | MODEL_INPUTS.write(ports)


def read_samples(content: bytes, suffix: str, ports: Sequence[Port]) -> Dataset:
    """Return the samples for ``ports`` in ``content``, the bytes of a file with ``suffix``."""
    return _read_dataset(content, suffix, ports)[0]


def _read_dataset(content: bytes, suffix: str, ports: Sequence[Port]) -> tuple[Dataset, list[Port]]:
    """Return the samples, and the ports with the names of their columns if the file has any."""
    if suffix in (".csv", ".tsv", ".txt", ".dat"):
        inputs, labels, ports = _read_csv_samples(CsvReader(content), ports)
    elif suffix in (".npy", ".npz"):
        inputs, labels = _read_numpy_samples(content, ports)
    else:
        raise Error(f"the file's suffix is {suffix!r}, but samples must be in a .npz, .npy or .csv file.")
    inputs = [_reshape_samples(port, array) for port, array in zip(ports, inputs, strict=True)]
    sample_counts = {len(array) for array in inputs}
    if len(sample_counts) > 1 or 0 in sample_counts:
        raise Error(f"the inputs have {sorted(sample_counts)} samples; each must have the same number, at least 1.")
    return Dataset(inputs, None if labels is None else _to_class_numbers(labels, len(inputs[0]))), list(ports)


def _read_numpy_samples(content: bytes, ports: Sequence[Port]) -> tuple[list[Array], Array | None]:
    """Return an array for each of ``ports``, and the labels if there are any."""
    try:
        loaded = np.load(io.BytesIO(content), allow_pickle=False)
        arrays = {"x0": loaded} if isinstance(loaded, np.ndarray) else {key: np.asarray(loaded[key]) for key in loaded}
    except _NUMPY_LOAD_ERRORS as error:
        raise Error(
            f"the file is not a valid NumPy file of numeric arrays ({error}). Save it again with numpy."
        ) from None

    def find_key(*names: str) -> str | None:
        """Return the first of ``names`` that is a key, or else the first key that matches one ignoring case."""
        caseless_matches = (key for name in names for key in arrays if key.casefold() == name.casefold())
        return next((name for name in names if name in arrays), None) or next(caseless_matches, None)

    label_key = find_key(*LABEL_NAMES)
    feature_keys = [key for key in arrays if key != label_key]
    default_key = feature_keys[0] if len(ports) == len(feature_keys) == 1 else None
    inputs = []
    for index, port in enumerate(ports):
        if (key := find_key(port.name, f"x{index}") or default_key) is None:
            raise Error(f"no array for input {port.name!r}. Name it that or 'x{index}'; the keys are {list(arrays)}.")
        inputs.append(arrays[key])
    return inputs, None if label_key is None else arrays[label_key]


def _read_csv_samples(reader: CsvReader, ports: Sequence[Port]) -> tuple[list[Array], Array | None, Sequence[Port]]:
    """Return an array for each of ``ports``, the labels if there are any, and the ports with their column names."""
    header = reader.header or [str(index) for index in range(reader.column_count)]
    label_columns = _find_label_columns(header)
    features = _find_feature_columns(header, label_columns, count_elements(ports))
    features = [features[index] for index in match_columns([header[column] for column in features], ports)]
    slices = [slice(*bounds) for bounds in pairwise(accumulate((math.prod(port.shape) for port in ports), initial=0))]

    buffers = [_RowBuffer(reader.max_row_count, math.prod(port.shape), port.dtype) for port in ports]
    class_numbers, label_chunks = np.array(list(label_columns.values())), []
    for chunk in reader.read_chunks([*features, *label_columns]):
        for buffer, columns in zip(buffers, slices, strict=True):
            buffer.append_rows(chunk[:, columns])
        if label_columns:
            labels = chunk[:, len(features) :]
            label_chunks.append(_decode_one_hot(labels, class_numbers) if len(label_columns) > 1 else labels.flatten())

    names = [header[column] for column in features]
    if all(names) and len(set(names)) == len(names) and not is_default_header(names):
        ports = [structs.replace(port, columns=tuple(names[part])) for port, part in zip(ports, slices, strict=True)]
    return [buffer.get_rows() for buffer in buffers], np.concatenate(label_chunks) if label_chunks else None, ports


def _find_label_columns(header: list[str]) -> dict[int, int]:
    """Return the column `label`, or the one-hot columns `label_0`, `label_1`, ..., each with its class number."""
    if columns := [column for column, name in enumerate(header) if name.casefold() in LABEL_NAMES]:
        if len(columns) > 1:
            raise Error(f"columns {columns[0] + 1} and {columns[1] + 1} are both named `label`. Remove one of them.")
        return {columns[0]: 0}
    matches = map(_ONE_HOT_COLUMN.fullmatch, header)
    one_hot = {column: int(match[1]) for column, match in enumerate(matches) if match}
    return one_hot if len(one_hot) > 1 else {}


def _find_feature_columns(header: list[str], label_columns: Collection[int], element_count: int) -> list[int]:
    """Return the columns that are neither labels nor an index."""
    columns = [column for column in range(len(header)) if column not in label_columns]
    columns = [column for column in columns if (column or header[0]) and not _INDEX_COLUMN.fullmatch(header[column])]
    if len(columns) > element_count:  # otherwise these names may be those of features
        return [column for column in columns if header[column].casefold() not in ("index", "id")]
    return columns


class _RowBuffer:
    """Stores rows in the narrowest dtype that represents them exactly, since a pixel is 2 to 4 bytes of text."""

    def __init__(self, max_row_count: int, column_count: int, port_dtype: str) -> None:
        self._wider_dtypes = ["int16", "float32" if port_dtype == "float32" else "float64"]
        self._array: Array = np.empty((max_row_count, column_count), np.uint8)  # unwritten pages take no memory
        self._row_count = 0

    def append_rows(self, rows: Array) -> None:
        """Append ``rows``, first widening the buffer if their values require it."""
        with np.errstate(all="ignore"):
            while self._wider_dtypes and not np.array_equal(rows.astype(self._array.dtype), rows):
                stored_rows, self._array = self.get_rows(), np.empty(self._array.shape, self._wider_dtypes.pop(0))
                self._array[: self._row_count] = stored_rows
            self._array[self._row_count : self._row_count + len(rows)] = rows
        self._row_count += len(rows)

    def get_rows(self) -> Array:
        """Return a view of the rows appended so far."""
        return self._array[: self._row_count]


def _reshape_samples(port: Port, array: Array) -> Array:
    """Return ``array`` as finite samples of the shape of ``port``.

    Rows may be flat, or differ in axes of size 1. Any other shape is rejected, since it may be a different layout.
    """
    if array.dtype.kind not in "biuf":
        raise Error(f"the samples of input {port.name!r} are {array.dtype} values, not real numbers.")
    squeezed_shape = [size for size in array.shape[1:] if size != 1]
    if array.ndim == 0 or squeezed_shape not in ([size for size in port.shape if size != 1], [math.prod(port.shape)]):
        expected = ", ".join(["samples", *map(str, port.shape)])
        raise Error(f"the samples of input {port.name!r} have shape {array.shape}, but the model takes ({expected}).")
    array = array.reshape(len(array), *port.shape)
    if not np.isfinite(array).all():
        row = np.isfinite(array).reshape(len(array), -1).all(axis=1).argmin()
        raise Error(f"sample {row} of input {port.name!r} holds NaN, infinity or a value beyond float32's range.")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _decode_one_hot(rows: Array, class_numbers: Array) -> Array:
    """Return each row's class number, or -1 for a row that is not one-hot."""
    is_one_hot = np.isin(rows, (0, 1)).all(axis=1) & (rows.sum(axis=1) == 1)
    return np.where(is_one_hot, class_numbers[rows.argmax(axis=1)], -1)


def _to_class_numbers(labels: Array, sample_count: int) -> Array:
    """Return ``labels``, which are class numbers or one-hot rows, as one int64 per sample."""
    is_numeric = labels.dtype.kind in "biuf"
    if is_numeric and labels.ndim == 2 and len(labels) == sample_count and labels.shape[1] > 1:
        labels = _decode_one_hot(labels, np.arange(labels.shape[1]))
    requirement = f"`labels` must hold a class number from 0, or a one-hot row, for each of the {sample_count} samples"
    if not is_numeric or labels.size != sample_count:
        raise Error(f"{requirement}, but has {labels.dtype} values of shape {labels.shape}.")
    with np.errstate(invalid="ignore"):
        classes = labels.astype(np.int64).ravel()
    if (is_invalid := (classes < 0) | (classes != labels.ravel())).any():
        raise Error(f"{requirement}, but has neither for sample {is_invalid.argmax()}.")
    return classes
