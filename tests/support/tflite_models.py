"""Builds .tflite files with random weights, and computes their expected outputs with TFLite Micro."""

import os
from pathlib import Path
from typing import NamedTuple

import flatbuffers
import numpy as np
import pytest

if not os.environ.get("CI"):
    pytest.importorskip("tflite_micro", reason="TFLite Micro has no wheel for this machine")

from tflite_micro.python.tflite_micro import runtime
from tflite_micro.tensorflow.lite.micro.python import schema_py_generated as schema

SAME, VALID = 0, 1
NONE, RELU, RELU_N1_TO_1, RELU6 = range(4)


class Tensor(NamedTuple):
    """A handle to a tensor of the model being built."""

    index: int
    shape: tuple
    scale: float
    zero_point: int


class TfliteModelBuilder:
    """Builds one model, and random ``samples`` for its inputs. Each ``add_*`` method returns the new tensor.

    The random scales make outputs cover much of their range and occasionally saturate.
    """

    def __init__(self, seed=0, dtype="int8", batch_size=1):
        self.rng, self.dtype, self.batch_size = np.random.default_rng(seed), dtype, batch_size
        self.graph = schema.SubGraphT()
        self.graph.tensors, self.graph.operators, self.graph.inputs = [], [], []
        self.buffers, self.operator_codes, self.samples = [schema.BufferT()], [], []

    def add_tensor(self, shape, scale=None, zero_point=None, dtype=None, data=None, scale_axis=0):
        """Add a tensor. ``scale`` and ``zero_point`` default to random values; a ``scale`` of 0 omits both."""
        dtype = dtype or self.dtype
        scale = np.float32(self.rng.uniform(0.02, 0.06) if scale is None else scale)
        zero_point = int(self.rng.integers(-40, 40)) if zero_point is None else zero_point
        table = schema.TensorT()
        table.shape, table.type = list(shape), getattr(schema.TensorType, dtype.upper())
        table.name = f"t{len(self.graph.tensors)}"
        if "float" not in dtype and scale.all():
            table.quantization = quantization = schema.QuantizationParametersT()
            quantization.scale, quantization.zeroPoint = scale.ravel().tolist(), [zero_point] * scale.size
            quantization.quantizedDimension = scale_axis
        if data is not None:
            table.buffer = len(self.buffers)
            self.buffers.append(schema.BufferT())
            self.buffers[-1].data = np.frombuffer(np.asarray(data, dtype).tobytes(), np.uint8)
        self.graph.tensors.append(table)
        return Tensor(len(self.graph.tensors) - 1, tuple(shape), scale, zero_point)

    def generate_values(self, shape, dtype):
        """Return standard normal floats, or integers that are uniform over the range of ``dtype``."""
        if "float" in dtype:
            return self.rng.normal(0, 1, shape).astype(dtype)
        return self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape, dtype)

    def add_input(self, *shape, sample_count=12, scale=None, zero_point=None, dtype=None):
        """Add a model input with ``shape`` per sample, and ``sample_count`` random samples for it."""
        x = self.add_tensor((self.batch_size, *shape), scale, zero_point, dtype)
        self.graph.inputs.append(x.index)
        self.samples.append(self.generate_values((sample_count, *shape), dtype or self.dtype))
        return x

    def add_random_constant(self, *shape):
        """Add a constant of ``shape`` with random values."""
        return self.add_tensor(shape, data=self.generate_values(shape, self.dtype))

    def add_int32(self, values):
        """Add the int32 constant ``values``, such as a shape or a list of axes."""
        return self.add_tensor(np.shape(values), 0, dtype="int32", data=values)

    def add_tensor_like(self, x, shape=None):
        """Add a tensor with the scale and zero point of ``x``, and by default its shape."""
        return self.add_tensor(x.shape if shape is None else shape, x.scale, x.zero_point)

    def add_operator(self, op_type, inputs, outputs, options_name=None, **options):
        """Add an operator and return ``outputs``, a tensor or a list. ``options_name`` omits the suffix "Options"."""
        builtin_code = getattr(schema.BuiltinOperator, op_type)
        operator_code = schema.OperatorCodeT()
        operator_code.builtinCode, operator_code.deprecatedBuiltinCode = builtin_code, min(builtin_code, 127)
        self.operator_codes.append(operator_code)
        operator = schema.OperatorT()
        operator.opcodeIndex = len(self.operator_codes) - 1
        operator.inputs = [-1 if x is None else x.index for x in inputs]
        operator.outputs = [y.index for y in (outputs if isinstance(outputs, list) else [outputs])]
        if options_name:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options_name}Options")
            operator.builtinOptions = getattr(schema, f"{options_name}OptionsT")()
            assert set(options) <= set(vars(operator.builtinOptions))
            vars(operator.builtinOptions).update(options)
        self.graph.operators.append(operator)
        return outputs

    def add_unary(self, op_type, x):
        """Add an operator without options whose output has the shape and quantization of ``x``."""
        return self.add_operator(op_type, [x], self.add_tensor_like(x))

    def _add_layer_tensors(
        self, x, shape, output_axis, output_shape, activation, per_channel=True, bias=True, gain=1, min_weight=-127
    ):
        """Return new weights of ``shape``, a bias or None, and an output. ``gain`` multiplies the weight scales."""
        channel_count, reduction_size = shape[output_axis], np.prod(shape) // shape[output_axis]
        y = self.add_tensor(output_shape, zero_point=-128 if activation == RELU and self.rng.random() < 0.7 else None)
        if self.dtype == "float32":
            weights = self.add_tensor(shape, data=self.generate_values(shape, "float32") / reduction_size**0.5)
            return weights, self.add_random_constant(channel_count) if bias else None, y
        ratios = self.rng.uniform(0.5, 1.5, channel_count if per_channel else 1) * gain / (130 * reduction_size**0.5)
        scales, codes = ratios * y.scale / x.scale, self.rng.integers(min_weight, 128, shape)
        weights = self.add_tensor(shape, scales, 0, data=codes, scale_axis=output_axis)
        bias_codes = self.rng.normal(0, 20 / ratios, channel_count)
        if not bias:
            return weights, None, y
        return weights, self.add_tensor([channel_count], weights.scale * x.scale, 0, "int32", bias_codes), y

    def add_conv(
        self,
        x,
        channel_count,
        kernel_shape,
        strides=(1, 1),
        padding=SAME,
        dilations=(1, 1),
        activation=RELU,
        groups=1,
        **weight_options,
    ):
        """Add a CONV_2D with ``channel_count`` output channels, or a DEPTHWISE_CONV_2D if ``groups`` is 0."""
        output_shape = _compute_output_shape(x, channel_count, kernel_shape, strides, padding, dilations)
        options = _create_window_options(strides, padding, activation)
        options |= {"dilationHFactor": dilations[0], "dilationWFactor": dilations[1]}
        if groups:
            shape = channel_count, *kernel_shape, x.shape[3] // groups
            weights, bias, y = self._add_layer_tensors(x, shape, 0, output_shape, activation, **weight_options)
            inputs = [x, weights] if bias is None else [x, weights, bias]
            return self.add_operator("CONV_2D", inputs, y, "Conv2D", **options)
        shape = 1, *kernel_shape, channel_count
        weights, bias, y = self._add_layer_tensors(x, shape, 3, output_shape, activation, **weight_options)
        options["depthMultiplier"] = channel_count // x.shape[3]
        return self.add_operator("DEPTHWISE_CONV_2D", [x, weights, bias], y, "DepthwiseConv2D", **options)

    def add_transpose_conv(self, x, output_shape, kernel_shape, strides, padding):
        """Add a TRANSPOSE_CONV from ``x`` to ``output_shape``."""
        shape = output_shape[3], *kernel_shape, x.shape[3]
        weights, bias, y = self._add_layer_tensors(x, shape, 0, output_shape, NONE)
        inputs, options = [self.add_int32(output_shape), weights, x, bias], _create_window_options(strides, padding)
        return self.add_operator("TRANSPOSE_CONV", inputs, y, "TransposeConv", **options)

    def add_dense(self, x, channel_count, activation=NONE, **weight_options):
        """Add a FULLY_CONNECTED with ``channel_count`` output features."""
        shape, output_shape = (channel_count, x.shape[-1]), (*x.shape[:-1], channel_count)
        weights, bias, y = self._add_layer_tensors(x, shape, 0, output_shape, activation, **weight_options)
        options = {"fusedActivationFunction": activation, "keepNumDims": len(x.shape) > 2}
        return self.add_operator("FULLY_CONNECTED", [x, weights, bias], y, "FullyConnected", **options)

    def add_pool(self, pool_type, x, kernel_shape, strides, padding=VALID, activation=NONE):
        """Add a 2D pooling operator; ``pool_type`` is "MAX" or "AVERAGE"."""
        y = self.add_tensor_like(x, _compute_output_shape(x, x.shape[3], kernel_shape, strides, padding))
        options = _create_window_options(strides, padding, activation)
        options |= {"filterHeight": kernel_shape[0], "filterWidth": kernel_shape[1]}
        return self.add_operator(f"{pool_type}_POOL_2D", [x], y, "Pool2D", **options)

    def add_binary(self, op_type, left, right, activation=NONE):
        """Add an arithmetic operator that broadcasts ``left`` and ``right``."""
        y = self.add_tensor(np.broadcast_shapes(left.shape, right.shape))
        return self.add_operator(op_type, [left, right], y, op_type.title(), fusedActivationFunction=activation)

    def add_reduction(self, op_type, x, axes, keep_dims=False):
        """Add a MEAN, SUM or REDUCE_MAX over ``axes``."""
        shape = np.empty(x.shape).sum(tuple(axes), keepdims=keep_dims).shape
        if op_type == "REDUCE_MAX":
            y = self.add_tensor_like(x, shape)
        else:
            y = self.add_tensor(shape, x.scale * (0.37 if op_type == "MEAN" else 3))
        return self.add_operator(op_type, [x, self.add_int32(axes)], y, "Reducer", keepDims=keep_dims)

    def add_reshape(self, x, *sample_shape):
        """Add a RESHAPE of each sample to ``sample_shape``."""
        shape = x.shape[0], *sample_shape
        return self.add_operator("RESHAPE", [x, self.add_int32(shape)], self.add_tensor_like(x, shape))

    def add_softmax(self, x, beta=1.0):
        """Add a SOFTMAX with the output quantization that TFLite requires."""
        return self.add_operator("SOFTMAX", [x], self.add_tensor(x.shape, 1 / 256, -128), "Softmax", beta=beta)

    def save_model(self, *outputs, path="net.tflite"):
        """Serialize the model with ``outputs`` into ``self.content`` and to ``path``, and return ``path``."""
        self.graph.outputs = [y.index for y in outputs]
        model = schema.ModelT()
        model.version, model.subgraphs = 3, [self.graph]
        model.buffers, model.operatorCodes = self.buffers, self.operator_codes
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        self.content = bytes(builder.Output())
        Path(path).write_bytes(self.content)
        return path

    def compute_expected_outputs(self):
        """Return TFLite Micro's outputs of the saved model for ``samples``."""
        interpreter, batches = runtime.Interpreter.from_bytes(self.content, arena_size=2**22), []
        for start in range(0, len(self.samples[0]), self.batch_size):
            for index, x in enumerate(self.samples):
                interpreter.set_input(x[start : start + self.batch_size], index)
            interpreter.invoke()
            batches.append([interpreter.get_output(index).copy() for index in range(len(self.graph.outputs))])
        return [np.concatenate(output_batches) for output_batches in zip(*batches, strict=True)]

    def assert_predictions_match(self, design, engines=("csim", "reference")):
        """Assert that ``design`` matches TFLite Micro on each of ``engines``, exactly unless the model is float32."""
        expected_outputs = self.compute_expected_outputs()
        assert np.median([len(np.unique(y)) for y in expected_outputs]) > 2
        for engine in engines:
            outputs = design.predict(self.samples, engine)
            outputs = outputs if isinstance(outputs, list) else [outputs]
            for actual, expected in zip(outputs, expected_outputs, strict=True):
                if self.dtype == "float32":
                    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, err_msg=engine)
                else:
                    np.testing.assert_array_equal(actual, expected, err_msg=engine, strict=True)


def _compute_output_shape(x, channel_count, kernel_shape, strides, padding, dilations=(1, 1)):
    position_counts = np.array(x.shape[1:3])  # at a stride of 1
    if padding == VALID:
        position_counts -= (np.array(kernel_shape) - 1) * dilations
    return x.shape[0], *(-(-position_counts // strides)).tolist(), channel_count


def _create_window_options(strides, padding, activation=NONE):
    return {"padding": padding, "strideH": strides[0], "strideW": strides[1], "fusedActivationFunction": activation}


def build_small_network(model):
    """Add one of each layer that is common in microcontroller networks to ``model``, and return the output."""
    x = model.add_conv(model.add_input(9, 8, 3, sample_count=4), 8, (3, 3), (2, 1))
    branch = model.add_conv(model.add_conv(x, 8, (3, 3), groups=0), 8, (1, 1), activation=NONE)
    x = model.add_pool("MAX", model.add_binary("ADD", x, branch, RELU), (2, 2), (1, 2))
    mean = model.add_reduction("MEAN", x, [1, 2], keep_dims=True)
    gate = model.add_operator("LOGISTIC", [mean], model.add_tensor(mean.shape, 1 / 256, -128))
    x = model.add_pool("AVERAGE", model.add_binary("MUL", x, gate), (2, 2), (2, 2))
    return model.add_softmax(model.add_dense(model.add_reshape(x, 32), 5))


def build_convolutions(model):
    """Add convolutions with various windows, groups and activations to ``model``, and return their outputs."""
    x = model.add_input(9, 10, 6)
    return [
        model.add_conv(x, 5, (3, 3)),
        model.add_conv(x, 7, (4, 2), (2, 3), activation=NONE),
        model.add_conv(x, 3, (3, 2), dilations=(2, 3), activation=RELU6, min_weight=-128),
        model.add_conv(x, 4, (2, 3), (1, 2), VALID, (3, 1), RELU_N1_TO_1, per_channel=False),
        model.add_conv(x, 6, (1, 3), groups=2, activation=NONE),
        model.add_conv(x, 9, (1, 1), (2, 2), bias=False),
    ]


def build_depthwise_convolutions(model):
    """Add depthwise convolutions with various windows and multipliers to ``model``, and return their outputs."""
    x = model.add_input(8, 11, 5)
    return [
        model.add_conv(x, 5, (3, 3), groups=0),
        model.add_conv(x, 5, (4, 5), (2, 2), groups=0, activation=NONE),
        model.add_conv(x, 5, (3, 2), dilations=(2, 3), groups=0, activation=RELU6),
        model.add_conv(x, 15, (2, 2), (1, 3), VALID, groups=0),
    ]


def build_dense_layers(model):
    """Add dense layers with per-channel and per-tensor scales to ``model``, and return their outputs."""
    vector, matrix = model.add_input(1100), model.add_input(7, 2)
    return [
        model.add_dense(vector, 70, RELU),
        model.add_dense(vector, 3, per_channel=False, bias=False),
        model.add_dense(matrix, 5, RELU6, per_channel=False),
        model.add_dense(model.add_dense(matrix, 1, gain=0.05), 6, gain=150),  # a ratio above 1 requires a left shift
    ]
