"""Registers lowering functions, and binds a node's inputs and attributes to the parameters of its function."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any, get_args

import numpy as np
import onnx
from onnx import helper

from ...errors import Error, require
from ..builder import Builder
from ..constant_folding import read_tensor
from ..values import Constant, Operand, Value

QONNX_DOMAIN = "qonnx"

ConstantPredicate = Callable[[Sequence[Constant]], bool]


@dataclass(frozen=True)
class Operator:
    """The lowering function of an operator, and its metadata."""

    function: Callable[..., Any]
    parameters: list[inspect.Parameter]  # without the builder
    note: str  # the operator's limitations, for the table in docs/operators.md
    # Selects the constant inputs for which generic constant folding would discard their quantized form.
    skip_folding_if: ConstantPredicate | None

    def should_skip_folding(self, inputs: Sequence[Operand | None]) -> bool:
        """Return whether a node with the constant ``inputs`` must be lowered by ``function`` instead of folded."""
        constants = [x for x in inputs if isinstance(x, Constant)]
        return self.skip_folding_if is not None and self.skip_folding_if(constants)


OPERATORS: dict[tuple[str, str], Operator] = {}  # by domain and op type


def register_operator[F: Callable[..., Any]](
    *op_types: str, domain: str = "", note: str = "", skip_folding_if: ConstantPredicate | None = None
) -> Callable[[F], F]:
    """Return a decorator that registers a function as the lowering of ``op_types`` in ``domain``.

    The function takes the builder, and then the node's inputs and attributes. A parameter annotated with ``Value``,
    ``Constant`` or ``Operand`` receives an operand; any other receives a constant, converted to the annotated type.
    """

    def register_function(function: F) -> F:
        parameters = list(inspect.signature(function).parameters.values())[1:]
        for op_type in op_types:
            OPERATORS[domain, op_type] = Operator(function, parameters, note, skip_folding_if)
        return function

    return register_function


def call_operator(
    operator: Operator, builder: Builder, node: onnx.NodeProto, inputs: Sequence[Operand | None]
) -> Sequence[Operand | None]:
    """Call the function of ``operator`` for ``node``, and return the node's outputs.

    ``inputs`` bind by position and attributes by name, so one parameter serves an argument that is an input in some
    opsets and an attribute in others.
    """
    positional = [p for p in operator.parameters if p.kind is not p.KEYWORD_ONLY]
    parameters = {p.name: p for p in operator.parameters if p.kind is not p.VAR_POSITIONAL}
    args: list[object] = []
    kwargs: dict[str, object] = {}
    for index, operand in enumerate(inputs):
        if positional and positional[-1].kind is inspect.Parameter.VAR_POSITIONAL:
            args.append(_convert_input(positional[-1], operand, node.input[index]))
        elif index >= len(positional):
            raise Error(f"the node has {len(inputs)} inputs, but at most {len(positional)} are supported.")
        elif operand is not None:
            kwargs[positional[index].name] = _convert_input(positional[index], operand, node.input[index])
    for attribute in node.attribute:
        name, value = attribute.name, _read_attribute(attribute)
        require(name in parameters and not _accepts_operand(parameters[name]) and name not in kwargs, name, value)
        kwargs[name] = _convert_constant(parameters[name], value)
    for name, parameter in parameters.items():
        if name not in kwargs and parameter.default is parameter.empty:
            raise Error(f"the required input or attribute {name!r} is missing.")
    result = operator.function(builder, *args, **kwargs)
    return result if isinstance(result, tuple | list) else [result]


def _get_annotated_types(parameter: inspect.Parameter) -> tuple[object, ...]:
    annotation = parameter.annotation
    return get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)


def _accepts_operand(parameter: inspect.Parameter) -> bool:
    types = _get_annotated_types(parameter)
    return Value in types or Constant in types


def _convert_input(parameter: inspect.Parameter, operand: Operand | None, input_name: str) -> object:
    types = _get_annotated_types(parameter)
    if type(operand) in types:
        return operand
    if not isinstance(operand, Constant):
        raise Error(f"input {input_name!r} depends on the model's inputs, but `{parameter.name}` must be a constant.")
    if Value in types:
        raise Error(
            f"input {input_name!r} is a constant, but `{parameter.name}` must depend on the model's inputs. "
            "Export the model with constant folding enabled."
        )
    return _convert_constant(parameter, operand.array)


def _convert_constant(parameter: inspect.Parameter, value: Any) -> object:
    """Return ``value`` converted to the first type in the annotation of ``parameter``."""
    expected_type = _get_annotated_types(parameter)[0]
    if expected_type is str:
        require(isinstance(value, str), parameter.name, value, "It must be a string.")
        return value
    if expected_type == list[str]:
        require(all(isinstance(item, bytes) for item in value), parameter.name, value, "It must be a list of strings.")
        return [item.decode() for item in value]
    array = np.asarray(value)
    require(array.dtype.kind not in "OSU", parameter.name, value, "It must be numeric.")
    if expected_type is int or expected_type is float:
        return expected_type(array.item())
    if expected_type == list[int]:
        return [int(item) for item in array.ravel().tolist()]
    return array


def _read_attribute(attribute: onnx.AttributeProto) -> object:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return read_tensor(value).array
    return value.decode() if isinstance(value, bytes) else value


def normalize_axis(axis: int, rank: int) -> int:
    """Return ``axis`` as a non-negative index. Raises Error if a tensor of ``rank`` has no such axis."""
    require(-rank <= axis < rank, "axis", axis, f"The tensor has rank {rank}.")
    return axis % rank
