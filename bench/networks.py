"""Generates networks with random weights, in shapes that no kernel was tuned for."""

from itertools import pairwise

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class SequentialBuilder:
    """Builds an ONNX model in which each node reads the previous one. The ``add_*`` methods return the builder."""

    def __init__(self, *input_shape):
        self.input_shape, self.output_name = input_shape, "x"
        self._nodes, self._constants = [], []
        self._rng = np.random.default_rng(0)

    def add_node(self, op_type, *constant_shapes, extra_inputs=(), **attributes):
        """Append a node that reads the current output, ``extra_inputs``, and random constants."""
        names = [f"w{len(self._constants) + index}" for index in range(len(constant_shapes))]
        for name, shape in zip(names, constant_shapes, strict=True):
            fan_in = np.prod(shape[1:]) if len(shape) > 1 else 50  # 50 gives biases a standard deviation of 0.2
            values = self._rng.standard_normal(shape, np.float32) * np.float32((2 / fan_in) ** 0.5)
            self._constants.append(numpy_helper.from_array(values, name))
        inputs = [self.output_name, *extra_inputs, *names]
        self.output_name = f"t{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, inputs, [self.output_name], **attributes))
        return self

    def add_conv(self, input_channels, output_channels, *kernel_shape, group=1, **attributes):
        """Append a convolution with a bias, and a ReLU."""
        weight_shape = output_channels, input_channels // group, *kernel_shape
        return self.add_node("Conv", weight_shape, (output_channels,), group=group, **attributes).add_node("Relu")

    def add_dense_layers(self, *sizes):
        """Append a dense layer and a ReLU for each consecutive pair of ``sizes``."""
        for input_size, output_size in pairwise(sizes):
            self.add_node("Gemm", (output_size, input_size), (output_size,), transB=1).add_node("Relu")
        return self

    def generate_inputs(self, row_count):
        """Return ``row_count`` input samples from a standard normal distribution."""
        return self._rng.standard_normal((row_count, *self.input_shape), np.float32)

    def to_model(self):
        """Return the network as an ONNX model."""
        inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *self.input_shape])]
        outputs = [helper.make_tensor_value_info(self.output_name, TensorProto.FLOAT, None)]
        graph = helper.make_graph(self._nodes, "bench", inputs, outputs, self._constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def create_odd_channels():
    """Return a CNN with odd channel counts and image sizes."""
    network = SequentialBuilder(3, 31, 29).add_conv(3, 13, 3, 3, pads=[1] * 4).add_conv(13, 27, 3, 3, strides=[2, 2])
    network.add_node("MaxPool", kernel_shape=[2, 2], strides=[2, 2]).add_conv(27, 45, 3, 3)
    return network.add_node("Flatten").add_dense_layers(1125, 37, 7)


def create_mobile():
    """Return a MobileNet-style CNN of depthwise separable convolutions."""
    network = SequentialBuilder(3, 48, 48).add_conv(3, 12, 3, 3, strides=[2, 2], pads=[1] * 4)
    for (input_channels, output_channels), stride in zip(pairwise((12, 20, 36, 36, 72)), (1, 2, 1, 2), strict=True):
        network.add_conv(input_channels, input_channels, 3, 3, group=input_channels, pads=[1] * 4, strides=[stride] * 2)
        network.add_conv(input_channels, output_channels, 1, 1)
    return network.add_node("GlobalAveragePool").add_node("Flatten").add_dense_layers(72, 5)


def create_residual_1d():
    """Return a residual network of dilated 1D convolutions."""
    network = SequentialBuilder(5, 250).add_conv(5, 22, 7)
    for dilation in (1, 2, 4):
        shortcut = network.output_name
        network.add_conv(22, 22, 3, dilations=[dilation], pads=[dilation] * 2).add_node("Add", extra_inputs=[shortcut])
    return network.add_node("GlobalMaxPool").add_node("Flatten").add_dense_layers(22, 3)


def create_wide_dense():
    """Return a multilayer perceptron with hundreds of neurons per hidden layer."""
    return SequentialBuilder(301).add_dense_layers(301, 517, 259, 11)


def create_small_dense():
    """Return a multilayer perceptron with 800 weights."""
    return SequentialBuilder(19).add_dense_layers(19, 23, 13, 5)


def create_deep_residual():
    """Return a residual CNN with 11 million weights, the size of ResNet-18."""
    network = SequentialBuilder(3, 96, 96).add_conv(3, 60, 5, 5, strides=[2, 2], pads=[2] * 4)
    for input_channels, channels in pairwise((60, 60, 120, 240, 440)):
        stride = 2 if input_channels < channels else 1
        network.add_conv(input_channels, channels, 3, 3, strides=[stride] * 2, pads=[1] * 4)
        for _ in range(2):
            shortcut = network.output_name
            network.add_conv(channels, channels, 3, 3, pads=[1] * 4).add_conv(channels, channels, 3, 3, pads=[1] * 4)
            network.add_node("Add", extra_inputs=[shortcut])
    return network.add_node("GlobalAveragePool").add_node("Flatten").add_dense_layers(440, 100)


def quantize_to_int8(model, x):
    """Return ``model`` quantized by onnxruntime, calibrated on ``x[:32]``. Writes files in the working directory."""
    from onnxruntime import quantization

    class CalibrationReader(quantization.CalibrationDataReader):
        batches = iter([{"x": x[:32]}])

        def get_next(self):
            return next(self.batches, None)

    onnx.save(model, "float.onnx")
    quantization.quantize_static(
        "float.onnx", "int8.onnx", CalibrationReader(), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )
    return onnx.load("int8.onnx")


UNTUNED_NETWORKS = {
    "odd_channels": create_odd_channels,
    "mobile": create_mobile,
    "residual_1d": create_residual_1d,
    "wide_dense": create_wide_dense,
}
