"""Converts a caller's samples to a network's tensors, and back. All engines share these conversions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import Error, error_context, format_suggestion
from ..ir.arrays import Array
from ..ir.network import Network, Port
from ..ir.types import Integer, Tensor
from .columns import count_elements, match_columns


def to_tensors(network: Network, samples: Any) -> list[Array]:
    """Return ``samples`` as one contiguous [sample_count, size] array per input, in the dtype of the input's tensor.

    ``samples`` is an array, a DataFrame, a list with an array per input, or a mapping from input names to arrays.
    """
    arrays = [
        _to_tensor(port, network.tensors[port.tensor], port_samples)
        for port, port_samples in zip(network.inputs, _split_by_input(network.inputs, samples), strict=True)
    ]
    if len({len(array) for array in arrays}) > 1:
        counts = ", ".join(f"{port.name!r} has {len(x)}" for port, x in zip(network.inputs, arrays, strict=True))
        raise Error(f"the inputs differ in their number of samples: {counts}.")
    return arrays


def from_tensors(network: Network, arrays: Sequence[Array]) -> Array | list[Array]:
    """Return the output tensors ``arrays`` in the model's shapes and dtypes, as a list if there are several."""
    outputs = [
        array.reshape(len(array), *port.shape).astype(port.dtype, copy=False)
        for port, array in zip(network.outputs, arrays, strict=True)
    ]
    return outputs if len(outputs) > 1 else outputs[0]


def require_finite(network: Network, arrays: Sequence[Array]) -> None:
    """Raise Error if one of the input tensors ``arrays`` contains NaN or infinity."""
    for port, array in zip(network.inputs, arrays, strict=True):
        if array.dtype.kind == "f" and not (is_finite := np.isfinite(array).all(axis=1)).all():
            raise Error(
                f"input {port.name!r}: sample {is_finite.argmin()} contains NaN or a value beyond float32's range."
            )


def _split_by_input(ports: Sequence[Port], samples: Any) -> Sequence[Any]:
    """Return the part of ``samples`` that belongs to each of ``ports``."""
    names = [port.name for port in ports]
    if isinstance(samples, Mapping):
        for name in samples:
            if name not in names:
                raise Error(f"the model has no input {name!r}. {format_suggestion(str(name), names)}")
        if missing_names := [name for name in names if name not in samples]:
            raise Error(f"input {missing_names[0]!r} is missing. The model's inputs are: {', '.join(names)}.")
        return [samples[name] for name in names]
    if _is_data_frame(samples) and len(ports) > 1:
        return _split_data_frame(ports, samples)
    is_list = isinstance(samples, list | tuple)
    if len(ports) == 1:  # a list then contains either the single input's batch, or its samples
        wraps_batch = is_list and len(samples) == 1 and _to_array(ports[0], samples[0]).ndim > len(ports[0].shape)
        return samples if wraps_batch else [samples]
    if not is_list or len(samples) != len(ports):
        raise Error(f"the model has {len(ports)} inputs ({', '.join(names)}). Pass a list or a dict of arrays.")
    return list(samples)


def _is_data_frame(samples: Any) -> bool:
    return hasattr(samples, "columns") and hasattr(samples, "to_numpy")


def _split_data_frame(ports: Sequence[Port], frame: Any) -> list[Array]:
    """Return the samples of each of ``ports`` from ``frame``, which has one column per input element."""
    labels = list(frame.columns)
    with error_context("the DataFrame"):
        order = match_columns([str(label).strip() for label in labels], ports)
    if order != list(range(len(labels))):
        frame = frame[[labels[index] for index in order]]
    parts = np.split(frame.to_numpy(), [count_elements(ports[:end]) for end in range(1, len(ports))], axis=1)
    return [part.reshape(len(part), *port.shape) for port, part in zip(ports, parts, strict=True)]


def _to_array(port: Port, samples: Any) -> Array:
    try:
        array = _split_data_frame([port], samples)[0] if _is_data_frame(samples) else np.asarray(samples)
        if array.dtype == object:  # pandas' common type for bool and float columns, and for nullable ones
            array = np.array(array.tolist()).reshape(array.shape)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Error(f"input {port.name!r} is not an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise Error(f"input {port.name!r} contains {array.dtype} values, not real numbers.")
    return array


def _to_tensor(port: Port, tensor: Tensor, samples: Any) -> Array:
    array = _to_array(port, samples)
    if array.ndim == 0 or array.shape[1:] != port.shape:
        expected_shape = ", ".join(["samples", *map(str, port.shape)])
        hint = " For one sample, add the first axis: x[None]." if array.shape == port.shape else ""
        raise Error(f"input {port.name!r} has shape {array.shape}, but the model takes ({expected_shape}).{hint}")
    with np.errstate(all="ignore"):
        x = np.ascontiguousarray(array, tensor.type.dtype).reshape(len(array), tensor.size)
    if isinstance(tensor.type, Integer) and array.size:
        lo, hi, is_bipolar = tensor.type.lo, tensor.type.hi, tensor.type.bipolar
        is_exact = array.dtype == x.dtype or np.array_equal(x.reshape(array.shape), array)
        if not is_exact or x.min() < lo or x.max() > hi or (is_bipolar and not x.all()):
            valid_values = "-1 or 1" if is_bipolar else f"integers from {lo} to {hi}"
            raise Error(
                f"input {port.name!r} takes {valid_values}, but contains other values, "
                f"in the range {array.min()} to {array.max()}."
            )
    return x if x.flags.aligned else x.copy()
