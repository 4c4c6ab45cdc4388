"""Reads constant tensors, and evaluates nodes whose inputs are all constant."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..errors import Error
from ..ir.types import MAX_CONSTANT_ELEMENTS
from .values import Constant, Operand, require_size

# Only operators whose output size is bounded in advance are folded, so that folding cannot exhaust the memory.
# The output of these is no larger than the broadcast of their inputs.
_BROADCASTING_NAMES = (
    "Abs Add And Ceil Cos Div Equal Erf Exp Floor Greater GreaterOrEqual Less LessOrEqual Log Max Min Mod Mul Neg Not "
    "Or Pow Reciprocal Relu Round Sigmoid Sign Sin Sqrt Sub Sum Tanh Where Xor"
)
# The output of these is no larger than their largest input.
_NON_EXPANDING_NAMES = (
    "ArgMax ArgMin BatchNormalization Clip CumSum GatherElements ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin "
    "ReduceProd ReduceSum ScatterElements ScatterND Softmax Softplus Trilu"
)
BROADCASTING_OPERATORS = frozenset(_BROADCASTING_NAMES.split())
FOLDABLE_OPERATORS = BROADCASTING_OPERATORS | frozenset(_NON_EXPANDING_NAMES.split())
# Exporters decompose a batch normalization into these operators, so they have a fast path for float32.
FLOAT32_UFUNCS: dict[str, np.ufunc] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Sqrt": np.sqrt,
}
SUB_BYTE_DTYPES = ("int2", "uint2", "int4", "uint4")  # extension types, whose ``dtype.kind`` is not "i" or "u"


def read_tensor(tensor: onnx.TensorProto) -> Constant:
    """Return ``tensor`` as a constant. Raises Error if it is corrupt, too large or of an unsupported type."""
    try:
        require_size(tensor.dims, MAX_CONSTANT_ELEMENTS)
        array = numpy_helper.to_array(tensor)
    except (Error, ValueError, TypeError, KeyError) as error:
        raise Error(f"constant {tensor.name!r} cannot be read: {error}") from None
    if array.dtype.kind not in "biuf" and array.dtype.name not in SUB_BYTE_DTYPES:
        raise Error(f"constant {tensor.name!r} has the unsupported type {array.dtype}. Export the model in float32.")
    return Constant(array)


def fold_constants(node: onnx.NodeProto, inputs: Sequence[Operand | None], opset: int) -> list[Constant] | None:
    """Return the outputs of ``node`` for constant ``inputs`` as ONNX defines them, or None if it is not foldable."""
    if node.domain or node.op_type not in FOLDABLE_OPERATORS:
        return None
    arrays = {name: x.array for name, x in zip(node.input, inputs, strict=True) if isinstance(x, Constant)}
    if node.op_type in BROADCASTING_OPERATORS:
        require_size(np.broadcast_shapes(*(array.shape for array in arrays.values())), MAX_CONSTANT_ELEMENTS)
    operands, ufunc = [arrays[name] for name in node.input if name], FLOAT32_UFUNCS.get(node.op_type)
    if ufunc and [array.dtype for array in operands] == [np.float32] * ufunc.nin:
        return [Constant(np.asarray(ufunc(*operands)))]
    from onnx.reference import ReferenceEvaluator  # slow to import, and few models need it

    graph_inputs = [onnx.ValueInfoProto(name=name) for name in arrays]
    graph_outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
    try:
        graph = helper.make_graph([node], "constant_folding", graph_inputs, graph_outputs)
        results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, arrays)
        return [Constant(np.asarray(result)) for result in results]
    except Exception as error:  # the evaluator raises many exception types for a malformed node
        raise Error(f"constant folding failed: {error}") from None
