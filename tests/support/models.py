"""Builds ONNX models node by node, and evaluates each node as it is added, with onnxruntime or qonnx."""

from typing import NamedTuple

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from qonnx.custom_op.general.bipolar_quant import binary_quant
from qonnx.custom_op.general.intquant import int_quant
from qonnx.custom_op.general.multithreshold import multithreshold
from qonnx.custom_op.general.trunc import trunc_v1, trunc_v2

import bitkiln

QONNX = "qonnx.custom_op.general"
ROUNDING_MODES = ("ROUND", "FLOOR", "CEIL", "UP", "DOWN", "HALF_UP", "HALF_DOWN")


def _evaluate_trunc(x, scale, zero_point, input_bits, *output_format, rounding_mode, signed=1, narrow=0):
    """Evaluate version 1, whose ``output_format`` is a bit width, or version 2, which also has a scale."""
    if len(output_format) == 1:
        return trunc_v1(x, scale, zero_point, input_bits, *output_format, rounding_mode)
    return trunc_v2(x, scale, zero_point, input_bits, narrow, signed, *output_format, rounding_mode)


def _evaluate_multi_threshold(x, thresholds, out_scale=None, out_bias=None, **_):
    return multithreshold(x, thresholds, out_scale, out_bias)


QONNX_FUNCTIONS = {
    "Quant": int_quant,
    "BipolarQuant": binary_quant,
    "Trunc": _evaluate_trunc,
    "MultiThreshold": _evaluate_multi_threshold,
}


class Tensor(NamedTuple):
    """A tensor of the graph, with its value on the builder's inputs."""

    name: str
    value: np.ndarray

    @property
    def shape(self):
        return self.value.shape


def _create_value_info(tensor, shape):
    return helper.make_tensor_value_info(tensor.name, helper.np_dtype_to_tensor_dtype(tensor.value.dtype), shape)


class ModelBuilder:
    """Accumulates an ONNX graph. ``seed`` initializes ``rng``, which the ``draw_*`` methods use."""

    def __init__(self, seed=0, opset=22):
        self.rng = np.random.default_rng(seed)
        self.opset = opset
        self.inputs, self.nodes, self.constants = [], [], []

    def add_input(self, value, name=None):
        """Add a graph input whose samples are ``value``, and return it. Floats become float32."""
        value = np.asarray(value)
        if value.dtype.kind == "f":
            value = value.astype(np.float32)
        self.inputs.append(Tensor(name or f"in{len(self.inputs)}", value))
        return self.inputs[-1]

    def draw_normal(self, *shape, scale=1.0):
        """Return a float32 array of ``shape`` from a normal distribution with the standard deviation ``scale``."""
        return (self.rng.standard_normal(shape) * scale).astype(np.float32)

    def add_constant(self, value):
        """Add an initializer and return it. A list of integers becomes int64; other Python numbers, float32."""
        if not isinstance(value, np.ndarray | np.generic):
            is_integer_list = isinstance(value, list) and np.array(value).dtype.kind == "i"
            value = np.array(value, np.int64 if is_integer_list else np.float32)
        value = np.asarray(value, np.float32 if value.dtype == np.float64 else None)
        self.constants.append(numpy_helper.from_array(value, f"constant{len(self.constants)}"))
        return Tensor(self.constants[-1].name, value)

    def add_node(self, op_type, *inputs, name=None, output_count=1, **attributes):
        """Add and evaluate a node, and return its output, or a list if ``output_count`` is above 1.

        Each of ``inputs`` is a Tensor, None for an omitted input, or the value of a new constant.
        """
        inputs = [x if x is None or isinstance(x, Tensor) else self.add_constant(x) for x in inputs]
        name = name or f"{op_type.lower()}{len(self.nodes)}"
        input_names = [x.name if x else "" for x in inputs]
        output_names = [f"{name}.{index}" for index in range(output_count)]
        domain = QONNX if op_type in QONNX_FUNCTIONS else None
        node = helper.make_node(op_type, input_names, output_names, name, domain=domain, **attributes)
        if domain:
            values = [QONNX_FUNCTIONS[op_type](*(x.value for x in inputs), **attributes).astype(np.float32)]
        else:
            values = self._evaluate_node(node, {x.name: x.value for x in inputs if x})
        self.nodes.append(node)
        results = list(map(Tensor, output_names, values, strict=True))
        return results if output_count > 1 else results[0]

    def _evaluate_node(self, node, feeds):
        inputs = [_create_value_info(Tensor(name, value), value.shape) for name, value in feeds.items()]
        graph = helper.make_graph([node], "node", inputs, list(map(helper.make_empty_tensor_value_info, node.output)))
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)

    def add_quant(self, x, scale, bits, signed=True, narrow=False, zero_point=0, mode="ROUND", name=None):
        """Add a QONNX Quant node on ``x``, with the rounding mode ``mode``, and return its output."""
        return self.add_node(
            "Quant", x, scale, zero_point, bits, signed=int(signed), narrow=int(narrow), rounding_mode=mode, name=name
        )

    def add_batch_norm(self, x, gain=None):
        """Add a BatchNormalization with random statistics at the scale of ``x``, and return its output."""
        channel_count, deviation = x.shape[1], float(x.value.std()) + 1e-3
        gain = self.draw_normal(channel_count) if gain is None else np.asarray(gain, np.float32)
        variance = (self.rng.uniform(0.5, 2, channel_count) * deviation**2).astype(np.float32)
        bias = self.draw_normal(channel_count, scale=0.3)
        mean = self.draw_normal(channel_count, scale=deviation / 2)
        return self.add_node("BatchNormalization", x, gain, bias, mean, variance)

    def to_model(self, *outputs, batch="batch"):
        """Return the model that computes ``outputs``. ``batch`` is the size or the symbolic name of axis 0."""
        input_infos = [_create_value_info(x, [batch, *x.shape[1:]]) for x in self.inputs]
        output_infos = [_create_value_info(y, [batch, *y.shape[1:]]) for y in outputs]
        graph = helper.make_graph(self.nodes, "test", input_infos, output_infos, self.constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(QONNX, 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    @property
    def input_values(self):
        return [tensor.value for tensor in self.inputs]

    def save_data(self, path="data.npz"):
        """Save the inputs' samples to ``path``, and return it for the `data` setting."""
        np.savez(path, **{f"x{index}": x for index, x in enumerate(self.input_values)})
        return str(path)

    def build_and_compare(
        self, *outputs, engines=("csim", "reference"), relative_tolerance=0.0, batch="batch", **settings
    ):
        """Build the model with ``settings``, assert that ``engines`` predict ``outputs``, and return the design.

        ``relative_tolerance`` is a fraction of each output's largest magnitude.
        """
        design = bitkiln.build(self.to_model(*outputs, batch=batch), **settings)
        for engine in engines:
            for actual, expected in zip(to_list(design.predict(self.input_values, engine)), outputs, strict=True):
                assert (actual.dtype, actual.shape) == (expected.value.dtype, expected.shape)
                tolerance = relative_tolerance * float(np.abs(expected.value).max())
                np.testing.assert_allclose(
                    actual, expected.value, rtol=0, atol=tolerance, err_msg=f"{engine}: {expected.name}"
                )
        return design


def to_list(outputs):
    """Return a result of ``predict`` as a list of arrays."""
    return outputs if isinstance(outputs, list) else [outputs]


def create_mlp(seeds=(0, 0, 0), sizes=(12, 8, 6, 4), row_count=16):
    """Return the builder and the output of a quantized MLP whose layers fc1, fc2, ... each use one of ``seeds``."""
    builder = ModelBuilder()
    x = builder.add_quant(builder.add_input(builder.draw_normal(row_count, sizes[0])), 0.25, 4, name="quantize")
    for index, seed in enumerate(seeds, 1):
        weights = np.random.default_rng([index, seed]).uniform(-1, 1, sizes[index - 1 : index + 1])
        x = builder.add_node("MatMul", x, builder.add_quant(weights, 0.25, 3, narrow=True), name=f"fc{index}")
        if index < len(seeds):
            x = builder.add_node("Add", x, np.full(sizes[index], 0.25 * (seed % 3)))
            x = builder.add_quant(builder.add_node("Relu", x), 0.5, 2, signed=False)
    return builder, x


def create_mlp_model(*arguments, **options):
    """Return the ONNX model of ``create_mlp`` with the same arguments."""
    builder, output = create_mlp(*arguments, **options)
    return builder.to_model(output)
