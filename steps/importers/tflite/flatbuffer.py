"""Reads a .tflite file into dataclasses, with a bounds check on every index, size and quantization parameter."""

import math
import re
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
import tflite

from ...errors import Error
from ...ir.arrays import Array
from ..model_inputs import MAX_NODES, MAX_RANK
from .fields import find_unknown_fields, read_uint32

SCHEMA_VERSION = 3
EMPTY_TABLE = struct.pack("<HHi", 4, 4, 4), 4  # (buffer, position) of a table whose fields all have their defaults
DTYPES = ("float32", "float16", "int8", "uint8", "int32", "int64")
BUILTIN_CODE_INDEX = 3  # in OperatorCode
REDUNDANT_VECTOR_OPTIONS = ("NewShape", "SqueezeDims")  # the output's shape determines these


@dataclass(eq=False)
class Tensor:
    """A tensor of a TFLite model, with ``value = scale * (code - zero_point)`` if it is quantized."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    scales: Array
    zero_points: Array
    data: Array | None = None  # set only for a constant
    unsupported_reason: str = ""  # reported only if a live operator uses the tensor
    quantized_dimension: int = 0  # the axis that ``scales`` indexes

    @property
    def scale(self) -> np.float32:
        """Return the per-tensor scale. Raise Error unless there is exactly one."""
        if len(self.scales) != 1:
            raise Error(f"tensor {self.name!r} has {len(self.scales)} scales; expected 1. Convert the model again.")
        scale: np.float32 = np.float32(self.scales[0])
        return scale

    @property
    def zero_point(self) -> int:
        return int(self.zero_points[0]) if len(self.zero_points) else 0

    @property
    def constant_data(self) -> Array:
        """Return ``data``. Raise Error unless the tensor is a constant."""
        if self.data is None:
            raise Error(f"input {self.name!r} depends on the model's inputs, but this operand must be a constant.")
        return self.data


@dataclass
class Operator:
    """An operator of a TFLite model."""

    op_type: str
    inputs: list[Tensor | None]  # None for an omitted optional input
    outputs: list[Tensor]
    options: dict[str, Any]  # those that differ from their defaults, with names in snake case
    unknown_fields: list[str]  # fields that are set in the file and that the importer cannot interpret


@dataclass
class Subgraph:
    """A graph of a TFLite model, with its operators in execution order."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]


def _invert_enum(enum_class: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum_class).items() if not name.startswith("_")}


_TYPE_NAMES = _invert_enum(tflite.TensorType)
_OPERATOR_NAMES = _invert_enum(tflite.BuiltinOperator)
_OPTIONS_TABLE_NAMES = _invert_enum(tflite.BuiltinOptions)


def read_main_subgraph(content: bytes) -> Subgraph:
    """Return the first subgraph of the file ``content``. Only control flow, which is unsupported, uses the others."""
    try:
        return _parse_main_subgraph(content)
    except struct.error, IndexError, KeyError, TypeError, ValueError, AttributeError, OverflowError:
        raise Error("the TFLite model is truncated or corrupt. Convert it again.") from None


def _parse_main_subgraph(content: bytes) -> Subgraph:
    model = tflite.Model.GetRootAs(content)
    if model.Version() != SCHEMA_VERSION:
        raise Error(
            f"the TFLite schema version is {model.Version()}; expected {SCHEMA_VERSION}. Convert the model again."
        )
    subgraph = model.Subgraphs(0)
    if (operator_count := subgraph.OperatorsLength()) > MAX_NODES:
        raise Error(f"the model has {operator_count:,} operators; the limit is {MAX_NODES:,}.")
    tensors: dict[int, Tensor] = {}
    assigned_names: set[str] = set()

    def get_tensor(index: int) -> Tensor:
        if index not in tensors:
            tensor = tensors[index] = _read_tensor(content, model, _get_element(subgraph, "Tensors", index))
            while not tensor.name or tensor.name in assigned_names:
                tensor.name = f"{tensor.name or 'tensor'}_{index}"
            assigned_names.add(tensor.name)
        return tensors[index]

    inputs = [get_tensor(index) for index in _read_vector(subgraph, "Inputs").tolist()]
    outputs = [get_tensor(index) for index in _read_vector(subgraph, "Outputs").tolist()]
    operators = [
        Operator(
            _read_op_type(_get_element(model, "OperatorCodes", operator.OpcodeIndex())),
            [None if index == -1 else get_tensor(index) for index in _read_vector(operator, "Inputs").tolist()],
            [get_tensor(index) for index in _read_vector(operator, "Outputs").tolist()],
            *_read_options(operator),
        )
        for operator in map(subgraph.Operators, range(operator_count))
    ]
    return Subgraph(inputs, outputs, operators)


def _read_vector(table: Any, field: str) -> Array:
    """Return the numeric vector ``field`` of ``table``, which is empty if the field or the table is absent."""
    if table is None or not getattr(table, f"{field}Length")():
        return np.asarray([])
    return np.asarray(getattr(table, f"{field}AsNumpy")())


def _get_element(table: Any, field: str, index: int) -> Any:
    """Return element ``index`` of the vector ``field``, with the bounds check that the generated accessors lack."""
    if not 0 <= index < getattr(table, f"{field}Length")():
        raise IndexError(f"{field}[{index}]")
    return getattr(table, field)(index)


def _read_op_type(operator_code: Any) -> str:
    # TFLite uses the larger of the two fields; the package's accessor ignores a small `builtin_code`.
    builtin_code = max(operator_code.DeprecatedBuiltinCode(), read_uint32(operator_code, BUILTIN_CODE_INDEX))
    op_type = _OPERATOR_NAMES.get(builtin_code, f"operator {builtin_code}")
    return f"CUSTOM {operator_code.CustomCode().decode()}" if op_type == "CUSTOM" else op_type


def _read_tensor(content: bytes, model: Any, table: Any) -> Tensor:
    quantization = table.Quantization()
    tensor = Tensor(
        (table.Name() or b"").decode(),
        tuple(_read_vector(table, "Shape").tolist()),
        _TYPE_NAMES.get(table.Type(), "unknown").lower(),
        _read_vector(quantization, "Scale"),
        _read_vector(quantization, "ZeroPoint"),
        quantized_dimension=quantization.QuantizedDimension() if quantization else 0,
    )
    buffer = _get_element(model, "Buffers", table.Buffer())
    is_appended = buffer.Offset() > 1  # a converter may store the weights after the end of the flatbuffer
    data = content[buffer.Offset() :][: buffer.Size()] if is_appended else _read_vector(buffer, "Data").tobytes()
    tensor.unsupported_reason = _get_unsupported_reason(tensor, table, buffer)
    if not tensor.unsupported_reason and (data or is_appended):
        if len(data) != math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize:
            raise ValueError(f"a buffer of {len(data)} bytes does not match shape {tensor.shape}")
        tensor.data = np.frombuffer(data, tensor.dtype).reshape(tensor.shape)
    return tensor


def _get_unsupported_reason(tensor: Tensor, table: Any, buffer: Any) -> str:
    """Return the text that follows the name of ``tensor`` in an error message, or "" if the tensor is supported."""
    quantization, is_8_bit = table.Quantization(), tensor.dtype in ("int8", "uint8")
    unknown_fields = [name for part in (table, quantization, buffer) if part for name in find_unknown_fields(part)]
    if tensor.dtype not in DTYPES:
        return f"has type {tensor.dtype}. Convert the model to int8 or float32."
    if unknown_fields:
        return f"sets {unknown_fields[0]}, which is not supported. Convert the model without it."
    if quantization and quantization.DetailsType():
        return (
            "has custom, blockwise or multi-axis quantization `details`. Quantize the model per tensor or per channel."
        )
    if table.Sparsity() or table.IsVariable():
        return "is sparse or a variable. Convert the model with dense weights and no state."
    if len(tensor.shape) > MAX_RANK or min(tensor.shape, default=1) < 1:
        return f"has shape {list(tensor.shape[:MAX_RANK])}. Convert the model with at most {MAX_RANK} static axes."
    if is_8_bit and not ((tensor.scales > 0) & np.isfinite(tensor.scales)).all():
        return "has a scale that is not positive and finite. Check whether training diverged."
    limits = np.iinfo(tensor.dtype if is_8_bit else "int32")
    if ((tensor.zero_points < limits.min) | (tensor.zero_points > limits.max)).any():
        return f"has a zero point outside the range {limits.min} to {limits.max}. Convert the model again."
    return ""


def _read_options(operator: Any) -> tuple[dict[str, Any], list[str]]:
    """Return each option that differs from its default, named as a Python parameter, and the unknown fields."""
    unknown_fields = list(find_unknown_fields(operator))
    if operator.BuiltinOptions2Type():
        unknown_fields.append("builtin_options_2")
    if (table := operator.BuiltinOptions()) is None or not (options_type := operator.BuiltinOptionsType()):
        return {}, unknown_fields
    if options_type not in _OPTIONS_TABLE_NAMES:
        return {}, [*unknown_fields, f"builtin_options of type {options_type}"]
    options_class = getattr(tflite, _OPTIONS_TABLE_NAMES[options_type])
    actual, defaults = options_class(), options_class()
    actual.Init(table.Bytes, table.Pos)
    defaults.Init(*EMPTY_TABLE)
    options = {}
    for field, accessor in vars(options_class).items():
        name = re.sub(r"(?<!^)(?=[A-Z])", "_", field).lower()
        is_getter = hasattr(accessor, "__code__") and accessor.__code__.co_argcount == 1
        is_scalar = is_getter and not field.endswith(("AsNumpy", "Length", "IsNone"))
        is_vector = hasattr(options_class, f"{field}Length")
        if is_scalar and accessor(actual) != accessor(defaults):
            options[name] = accessor(actual)
        elif is_vector and field not in REDUNDANT_VECTOR_OPTIONS and getattr(actual, f"{field}Length")():
            unknown_fields.append(name)
    return options, [*unknown_fields, *find_unknown_fields(actual)]
