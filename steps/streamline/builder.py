"""Materializes lazy values as layers, as late as possible."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..errors import Error
from ..ir.arrays import Array
from ..ir.functions import CLAMP_FUNCTIONS, FUNCTIONS
from ..ir.layers import Map, Primitive, Rearrange, infer_accumulator_type
from ..ir.source_map import SourceTensorMapping
from ..ir.strided_copy import infer_strided_copy
from ..ir.types import FLOAT, MAX_CONSTANT_ELEMENTS, ElementType, Integer, Tensor
from .mutable_network import MutableLayer, MutableNetwork
from .precision import Precision
from .values import AnyOperand, Constant, PendingOp, SourceTensor, Value, broadcast_operand, create_index, require_size

FLOAT32_SIGNIFICAND_BITS = 24
FLOAT32_EPSILON = 2.0**-FLOAT32_SIGNIFICAND_BITS  # the relative error of one rounding


class AffineQuantization(NamedTuple):
    """The representation of a value as ``integers * scale + offset``, with integers of ``type``."""

    type: Integer
    scale: Array
    offset: Array

    @property
    def is_per_tensor(self) -> bool:
        """Whether all elements have the same scale and the same offset."""
        return is_uniform(self.scale) and is_uniform(self.offset)


class Builder:
    """The network under construction, and the context of the node that is being lowered."""

    def __init__(self, opset: int, is_batched: bool, precision: Precision | None) -> None:
        self.network = MutableNetwork()
        self.opset = opset
        self.is_batched = is_batched  # the source model accepts any batch size, although it is lowered for one sample
        self.precision = precision  # None keeps float32
        self.node_name = ""
        self.is_final_node = False  # only postprocessing operators read the node's outputs
        self.is_output_used: list[bool] = []  # for each output of the node
        self._error_bounds: dict[int, float] = {}  # by tensor
        self._quantized_tensors: set[int] = set()
        self._materialized_values: dict[tuple[Value, ElementType], Value] = {}
        self._gathers: dict[int, list[tuple[Array, int]]] = {}  # (index, output tensor), by input tensor

    def get_type(self, x: Value) -> ElementType:
        """Return the element type of the tensor that ``x`` views."""
        return self.network.tensors[x.tensor].type

    def get_error_bound(self, tensor: int) -> float:
        """Return the bound on the source model's float32 rounding error in ``tensor``, in units of its integers."""
        return self._error_bounds.get(tensor, 0.0)

    def emit_layer(self, primitive: Primitive, inputs: Sequence[int], size: int, error_bound: float = 0.0) -> int:
        """Append a layer without an activation, and return its output tensor of ``size`` elements."""
        require_size([size])
        output_type = infer_accumulator_type(primitive, tuple(self.network.tensors[tensor] for tensor in inputs))
        output = self.network.add_tensor(Tensor(size, output_type))
        self._error_bounds[output] = error_bound
        layer = MutableLayer(self.node_name, primitive, list(inputs), output, error_bound=error_bound)
        self.network.layers.append(layer)
        return output

    def apply_op(self, x: AnyOperand, function: str, operand: Array | float | None = None) -> AnyOperand:
        """Return ``function(x, operand)``, which is evaluated for a constant ``x`` and left pending for a value."""
        if operand is not None:
            operand = np.asarray(operand)
            _validate_operand(function, operand)
            x = broadcast_operand(x, np.broadcast_shapes(x.shape, operand.shape))
        if isinstance(x, Constant):
            arguments = [np.asarray(array, np.float32) for array in (x.array, operand) if array is not None]
            return Constant(np.asarray(FUNCTIONS[function].implementation(*arguments)))
        return self.append_pending_ops(x, PendingOp.from_operand(function, operand))

    def apply_ops(self, x: AnyOperand, *ops: str | tuple[str, Array | float]) -> AnyOperand:
        """Return ``x`` after each of ``ops``, which is a function name or a (function name, operand) pair."""
        for op in ops:
            x = self.apply_op(x, op) if isinstance(op, str) else self.apply_op(x, *op)
        return x

    def append_pending_ops(self, x: Value, *ops: PendingOp) -> Value:
        """Return ``x`` with ``ops`` appended to its pending ops, without validating their operands."""
        return replace(x, pending_ops=(*x.pending_ops, *ops), origin_node=self.node_name, source=None)

    def create_scaled_value(self, tensor: int, index: Array, scale: Array | float, offset: Array | float) -> Value:
        """Return the value ``tensor[index] * scale + offset``."""
        ops = [PendingOp.from_operand("mul", scale)]
        if np.any(offset):
            ops.append(PendingOp.from_operand("add", offset))
        return self.append_pending_ops(Value(tensor, index), *ops)

    def quantize_operand(self, x: AnyOperand, code_type: Integer) -> AnyOperand:
        """Return ``x``, whose elements are already rounded to integers, clamped to and stored as ``code_type``."""
        if isinstance(x, Constant):
            require_size(x.shape, MAX_CONSTANT_ELEMENTS)
            if np.isnan(x.array).any():
                raise Error(f"the constant of shape {x.shape} to be quantized contains NaN. Did training diverge?")
            array = x.array.astype(np.float64) if code_type.bits > FLOAT32_SIGNIFICAND_BITS else x.array
            return Constant(np.asarray(np.clip(array, code_type.lo, code_type.hi)).astype(code_type.dtype))
        codes = self.materialize_value(x, code_type)
        self._quantized_tensors.add(codes.tensor)
        return codes

    def enable_saturation_check(self, scale: float = 1.0) -> None:
        """Make the last layer, a quantizer with step ``scale``, report values outside its type when it clamps them."""
        quantizer = self.network.layers[-1]
        quantizer.is_calibrated, quantizer.output_scale = True, scale

    def is_quantized(self, x: Value) -> bool:
        """Return whether the tensor of ``x`` holds a quantizer's codes, as opposed to accumulator values."""
        return x.tensor in self._quantized_tensors

    def propagate_quantized(self, tensor: int, x: Value) -> None:
        """Mark ``tensor``, which has the same code type as ``x``, as quantized if ``x`` is."""
        if self.is_quantized(x):
            self._quantized_tensors.add(tensor)

    def get_affine_quantization(self, x: Value) -> AffineQuantization | None:
        """Return the representation of ``x`` as scaled integers, or None if ``x`` is to be computed in floats."""
        element_type = self.get_type(x)
        if not isinstance(element_type, Integer) or x.affine_map is None:
            return None
        is_wide = self.precision and element_type.bits > max(self.precision.max_bits, FLOAT32_SIGNIFICAND_BITS)
        if is_wide and not self.is_quantized(x):
            return None  # narrowing an accumulator to fixed point is far cheaper than propagating its full width
        return AffineQuantization(element_type, *x.affine_map)

    def materialize_value(self, x: Value, element_type: ElementType = FLOAT) -> Value:
        """Return a value that equals ``x``, has no pending ops, and views a tensor of ``element_type``."""
        if not x.pending_ops and self.get_type(x) == element_type:
            return x
        # Materializing the entire source tensor lets all of its views share one layer.
        source_name, base = x.source if x.source and self._is_permutation(x.source.value) else (None, x)
        key = base, element_type
        if key not in self._materialized_values:
            self._materialized_values[key] = self._emit_map(base, element_type)
            if source_name is not None:
                self._record_source_mapping(self._materialized_values[key], source_name)
        result = self._materialized_values[key]
        return replace(result, index=x.index if source_name else result.index, dtype=x.dtype)

    def _emit_map(self, x: Value, element_type: ElementType) -> Value:
        """Append a Map layer that computes the pending ops of ``x``, and return its output."""
        if any(op.function == "add" and op.table is not None and np.isinf(op.table).any() for op in x.pending_ops):
            raise Error(
                f"node {x.origin_node!r} adds -inf, which is supported only as a mask directly before a softmax, "
                "with at least one unmasked element in each row."
            )
        element_order = None
        if not x.has_only_per_tensor_ops or x.index.size < self.network.tensors[x.tensor].size:
            if not self._is_permutation(x):
                axis_order = x.get_memory_order()
                x = replace(x, tensor=self.materialize_layout(x, axis_order), index=create_index(x.shape, axis_order))
            element_order = _invert_permutation(x.index)
        ops = tuple(op.to_op(x.shape, element_order) for op in x.pending_ops)
        output = self.network.add_tensor_like(x.tensor, element_type)
        name, error_bound = x.origin_node or self.node_name, self.get_error_bound(x.tensor)
        self.network.layers.append(MutableLayer(name, Map(), [x.tensor], output, ops, error_bound))
        return Value(output, x.index, dtype=x.dtype)

    def materialize_layout(self, x: Value, axis_order: Sequence[int] | None = None) -> int:
        """Return a tensor that stores the elements of ``x`` in ``axis_order``, before its pending ops."""
        index = x.index if axis_order is None else x.index.transpose(axis_order)
        return self._emit_gather(x.tensor, index.ravel())

    def _emit_gather(self, tensor: int, index: Array) -> int:
        """Return a tensor that equals ``tensor[index]``, appending a Rearrange layer only if none exists yet."""
        if len(index) == self.network.tensors[tensor].size and np.array_equal(index, create_index(index.shape)):
            return tensor
        gathers = self._gathers.setdefault(tensor, [])
        for cached_index, output in gathers:
            if np.array_equal(cached_index, index):
                return output
        primitive = Rearrange((infer_strided_copy(0, index, create_index(index.shape)),))
        output = self.emit_layer(primitive, [tensor], len(index), self.get_error_bound(tensor))
        gathers.append((index, output))
        return output

    def share_operand(self, x: AnyOperand) -> AnyOperand:
        """Return ``x`` prepared for several readers, by materializing the pending ops of a float tensor.

        Otherwise each reader would recompute those ops, and they could not be fused into the producer.
        """
        return self.materialize_value(x) if isinstance(x, Value) and self.get_type(x) == FLOAT else x

    def bind_source_tensor(self, x: Value, name: str, reader_count: int) -> Value:
        """Return ``x`` associated with the source model's tensor ``name``, so that verification can compare them."""
        if not x.pending_ops or self.is_quantized(x):
            self._record_source_mapping(x, name)
        if x.source is None:
            x = replace(x, source=SourceTensor(name, x))
        return self.share_operand(x) if reader_count > 1 else x

    def _record_source_mapping(self, x: Value, name: str) -> None:
        mappings = self.network.source_mappings
        if x.tensor not in mappings and (mapping := self.create_source_mapping(x, name)):
            mappings[x.tensor] = mapping

    def create_source_mapping(self, x: Value, name: str) -> SourceTensorMapping | None:
        """Return the mapping from the tensor of ``x`` to the source tensor ``name``, or None if it has no inverse."""
        affine_map = x.affine_map
        if affine_map is None or not affine_map.scale.all() or not self._is_permutation(x):
            return None
        element_order = _invert_permutation(x.index) if affine_map.scale.size * affine_map.offset.size > 1 else None
        scale, offset = (to_periodic_operand(values, x.shape, element_order) for values in affine_map)
        period = np.lcm(len(scale), len(offset))
        permutation = infer_strided_copy(0, x.index.ravel(), create_index([x.index.size]))
        scale, offset = np.resize(scale, period), np.resize(offset, period)
        return SourceTensorMapping(x.tensor, name, x.shape, permutation, scale, offset)

    def _is_permutation(self, x: Value) -> bool:
        """Return whether ``x`` indexes each element of its tensor exactly once."""
        if x.index.size != self.network.tensors[x.tensor].size:
            return False
        is_indexed = np.zeros(x.index.size, bool)
        is_indexed[x.index.ravel("K")] = True
        return bool(is_indexed.all())


def _validate_operand(function: str, operand: Array) -> None:
    is_invalid = np.isnan(operand)
    if function == "add":
        is_invalid |= np.isposinf(operand)  # a softmax mask adds -inf
    elif function not in CLAMP_FUNCTIONS:
        is_invalid |= np.isinf(operand)
    if is_invalid.any():
        raise Error(
            f"the constant operand of {function!r} contains {operand[is_invalid].flat[0]}, but must not be NaN or "
            "infinite. Did training diverge?"
        )
    if function == "div" and not operand.all():
        raise Error(f"the constant divisor of shape {operand.shape} contains zero.")


def _invert_permutation(index: Array) -> Array:
    inverse = np.empty(index.size, np.int32)
    inverse[index.ravel()] = create_index([index.size])
    return inverse


def to_periodic_operand(values: Array, shape: tuple[int, ...], element_order: Array | None) -> Array:
    """Return one period of ``values``, after broadcasting them to ``shape`` and flattening in ``element_order``."""
    operand = PendingOp.from_operand("mul", values).to_op(shape, element_order).operand
    assert operand is not None
    return operand


def is_uniform(array: Array) -> bool:
    """Return whether all elements of ``array`` are equal."""
    return bool((array == array.flat[0]).all())


def quantize_exactly(values: Array | float, quantization: AffineQuantization) -> Array | None:
    """Return the integers that represent ``values`` exactly in a per-tensor ``quantization``, or else None."""
    code_type, scale, offset = quantization
    if not quantization.is_per_tensor or not scale.flat[0]:
        return None
    unrounded = (np.asarray(values, np.float64) - offset.flat[0]) / scale.flat[0]
    codes = np.rint(unrounded)
    is_in_range = (min(code_type.lo, 0) <= codes) & (codes <= max(code_type.hi, 0))
    is_exact = (np.abs(unrounded - codes) < 1e-9) & is_in_range
    return np.asarray(codes, np.int64) if is_exact.all() else None


def bound_rounding_error(scale: Array, offset: Array | float, magnitude: float, term_count: int) -> float:
    """Return an error bound, in units of ``scale``, for a float32 sum of ``term_count`` scaled integers.

    ``magnitude`` bounds the integer sum. The bound is 0 if float32 represents every partial sum exactly.
    """
    with np.errstate(all="ignore"):
        is_representable = (np.abs(np.frexp(scale)[0]) == 0.5).all() and (offset / scale % 1 == 0).all()
    if is_representable and magnitude < 2**FLOAT32_SIGNIFICAND_BITS:
        return 0.0
    return float(FLOAT32_EPSILON * (4 + term_count**0.5) * magnitude)
