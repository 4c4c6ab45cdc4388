"""Generates seeded random networks, with random shapes, attributes, bit widths and branches."""

import os
from pathlib import Path

import numpy as np
import yaml

import bitkiln
from support.models import ROUNDING_MODES, ModelBuilder
from support.projects import CHECKOUT

# At their asymptotes, some of these lie on a threshold of the directed rounding modes, where the output bit of each
# library's result would decide the output. They are therefore only rounded to the nearest integer.
ROUND_ONLY_ACTIVATIONS = ("Sigmoid", "Tanh", "Elu", "Selu", "Gelu", "HardSwish", "HardSigmoid", "Abs", "Softplus")
ACTIVATIONS = ("Relu", "LeakyRelu", *ROUND_ONLY_ACTIVATIONS)


def get_seeds(default_count):
    """Return the seeds to test: as many as BITKILN_TEST_SEEDS says, or else ``default_count``."""
    return range(int(os.environ.get("BITKILN_TEST_SEEDS", default_count)))


class RandomGraph(ModelBuilder):
    """A random network of ``block_count`` blocks, on ``row_count`` samples with spatial sizes of up to ``max_size``.

    With ``quantized``, every scale is a power of two, so the source model's float32 sums are exact and ties are common.
    """

    def __init__(self, seed, quantized, row_count=9, block_count=4, max_size=9):
        super().__init__(seed)
        self.quantized, self.max_channels = quantized, 40 if max_size > 4 else 3
        sizes = [self.draw_integer(3, max_size) for _ in range(self.draw_choice(0, 1, 2, 2))]
        shape = row_count, self.draw_channel_count(1, 2, 3, 4, 5, 8) * (1 if sizes else 5), *sizes
        self.tensors = [self.add_varying_epilogue(self.add_input(np.rint(self.draw_normal(*shape) * 32) / 32))]
        self.tensors.append(self.add_varying_epilogue(self.add_linear(self.tensors[0])))
        for _ in range(block_count - 1):
            add_block = self.draw_choice(
                self.add_linear,
                self.add_linear,
                self.add_pool,
                self.add_join,
                self.add_join,
                self.add_rearrangement,
                self.add_product,
            )
            self.tensors.append(self.add_varying_epilogue(add_block(self.tensors[-1])))
        output = self.draw_choice(self.add_dense, self.add_reduction, self.add_activation)(self.tensors[-1])
        self.outputs = [output, *self.tensors[1:-1][: self.draw_choice(0, 0, 1)]]

    def draw_choice(self, *choices):
        """Return one of ``choices``, with equal probabilities."""
        return choices[self.rng.integers(len(choices))]

    def draw_channel_count(self, *choices):
        """Return one of ``choices``, limited to ``max_channels``."""
        return min(self.draw_choice(*choices), self.max_channels)

    def draw_integer(self, minimum, maximum):
        """Return an integer from ``minimum`` to ``maximum``, inclusive."""
        return int(self.rng.integers(minimum, maximum + 1))

    def draw_weights(self, *shape, axis=0):
        """Return weights of ``shape`` with output channels on ``axis``, quantized if the graph is."""
        values = self.draw_normal(*shape, scale=(np.prod(shape) / shape[axis]) ** -0.5)
        if not self.quantized:
            return values
        bits = self.draw_choice(1, 2, 3, 4, 8)
        per_channel_shape = [size if index == axis else 1 for index, size in enumerate(shape)]
        scale = self.choose_scale(values, bits) * 2.0 ** self.rng.integers(
            0, 2, self.draw_choice(per_channel_shape, ())
        )
        return self.add_quant(values, np.asarray(scale), bits, narrow=self.draw_choice(False, True))

    @staticmethod
    def choose_scale(values, bits):
        """Return a power-of-two scale with which ``bits`` bits roughly cover ``values``."""
        return float(2.0 ** np.ceil(np.log2(np.abs(values).max() + 2**-6) - max(bits - 0.5, 1)))

    def add_activation(self, x):
        """Add a random activation function on ``x``."""
        return self.add_node(self.draw_choice(*ACTIVATIONS), x)

    def add_varying_epilogue(self, x):
        """Add an epilogue whose output varies across samples, since a constant one would mask earlier errors."""
        candidates = (self.add_epilogue(x) for _ in range(9))
        return next((y for y in candidates if (y.value != y.value[0]).any(0).mean() > 0.4), x)

    def add_epilogue(self, x):
        """Add an optional batch norm, an optional activation and, if the graph is quantized, a quantizer."""
        if self.draw_choice(False, False, True):
            x = self.add_batch_norm(x)
        x = self.draw_choice(lambda x: x, lambda x: self.add_node("Relu", x), self.add_activation)(x)
        if not self.quantized:
            return x
        bits, signed = self.draw_choice(1, 2, 3, 4, 6, 8), bool(x.value.min() < 0)
        zero_point = self.draw_choice(0, 0, 1) if bits > 2 else 0
        allows_any_mode = self.nodes and self.nodes[-1].op_type not in ROUND_ONLY_ACTIVATIONS
        mode = self.draw_choice(*ROUNDING_MODES) if allows_any_mode else "ROUND"
        narrow = self.draw_choice(False, bits > 1)
        return self.add_quant(x, self.choose_scale(x.value, bits), bits, signed, narrow, zero_point, mode)

    def draw_window(self, x):
        """Return random window attributes for a convolution or a pool over ``x``."""
        sizes = x.shape[2:]
        dilations = [self.draw_choice(1, 1, 2) if size > 4 else 1 for size in sizes]
        kernel = [
            self.draw_integer(1, min(3, (size - 1) // dilation + 1))
            for size, dilation in zip(sizes, dilations, strict=True)
        ]
        strides = [self.draw_choice(1, 1, 2, 3) for _ in sizes]
        attributes = {"kernel_shape": kernel, "strides": strides}
        allows_auto_pad = max(dilations) == 1 and np.less_equal(strides, kernel).all()
        if allows_auto_pad and self.draw_choice(False, True):
            return attributes | {"auto_pad": self.draw_choice("SAME_UPPER", "SAME_LOWER", "VALID")}
        return attributes | {"dilations": dilations, "pads": [self.draw_integer(0, size - 1) for size in kernel * 2]}

    def draw_bias(self, count):
        """Return ``count`` multiples of 1/16, which float32 adds exactly."""
        return np.rint(self.draw_normal(count) * 8) / 16

    def add_dense(self, x):
        """Add a dense layer on the flattened ``x``."""
        output_channels, vector = self.draw_channel_count(1, 3, 8, 17, 40), self.add_node("Flatten", x)
        weights = self.draw_weights(output_channels, vector.shape[1])
        return self.add_node("Gemm", vector, weights, self.draw_bias(output_channels), transB=1)

    def add_linear(self, x):
        """Add a convolution or a transposed convolution, or a dense layer if ``x`` is a vector."""
        if x.value.ndim == 2:
            return self.add_dense(x)
        input_channels, window = x.shape[1], self.draw_window(x)
        group_count = self.draw_choice(1, 1, input_channels, *(n for n in (2, 3) if input_channels % n == 0))
        group_outputs = self.draw_choice(1, 1, 2, 3) if group_count > 1 else self.draw_channel_count(1, 3, 4, 8, 19)
        output_channels = group_count * group_outputs
        if self.draw_choice(False, False, False, True) and max(x.shape[2:]) < 6:
            weights = self.draw_weights(input_channels, group_outputs, *window["kernel_shape"], axis=1)
            return self.add_node("ConvTranspose", x, weights, group=group_count, strides=window["strides"])
        weights = self.draw_weights(output_channels, input_channels // group_count, *window["kernel_shape"])
        return self.add_node("Conv", x, weights, self.draw_bias(output_channels), group=group_count, **window)

    def add_pool(self, x):
        """Add an average or max pool, or a dense layer if ``x`` is a vector."""
        if x.value.ndim == 2:
            return self.add_dense(x)
        window = self.draw_window(x)
        if "auto_pad" not in window:
            window["ceil_mode"] = self.draw_choice(0, 1)
        if self.draw_choice(False, True):
            return self.add_node("AveragePool", x, count_include_pad=self.draw_choice(0, 1), **window)
        return self.add_node("MaxPool", self.add_batch_norm(x) if self.draw_choice(False, True) else x, **window)

    def add_reduction(self, x):
        """Add a sum, maximum, minimum or mean over random axes of ``x``."""
        axes = [axis for axis in range(1, x.value.ndim) if self.draw_choice(False, True)] or [1]
        return self.add_node(self.draw_choice("ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean"), x, axes)

    def add_join(self, x):
        """Combine ``x`` with an earlier tensor or a new branch, elementwise or by concatenation."""
        same_shape_tensors = [tensor for tensor in self.tensors if tensor.shape == x.shape and tensor is not x]
        if same_shape_tensors and self.draw_choice(False, True):
            other = self.draw_choice(*same_shape_tensors)
        elif x.value.ndim > 2 and self.draw_choice(False, True, True):
            kernel = [3] * (x.value.ndim - 2)
            weights = self.draw_weights(x.shape[1], x.shape[1], *kernel)
            other = self.add_varying_epilogue(self.add_node("Conv", x, weights, pads=[1] * 2 * len(kernel)))
        else:
            other = self.add_varying_epilogue(self.add_reduction(x))
        if other.shape == x.shape and self.draw_choice(False, False, True):
            return self.add_node("Concat", x, other, axis=self.draw_integer(1, x.value.ndim - 1))
        op_type = self.draw_choice("Add", "Add", "Sub", "Mul", "Max", "Min")
        return self.add_node(op_type, *self.draw_choice((x, other), (other, x)))

    def add_product(self, x):
        """Add the product of ``x`` with its transpose, or a pool if that would be large."""
        matrix = self.add_node("Reshape", x, [0, x.shape[1], -1])
        if max(matrix.shape[1:]) > 20:
            return self.add_pool(x)
        return self.add_node("MatMul", matrix, self.add_node("Transpose", matrix, perm=[0, 2, 1]))

    def add_rearrangement(self, x):
        """Add a random operator that only copies elements of ``x``."""
        rank, axis = x.value.ndim, self.draw_integer(1, x.value.ndim - 1)
        match self.draw_choice("transpose", "slice", "pad", "gather", "resize"):
            case "transpose":
                return self.add_node("Transpose", x, perm=[0, *(1 + self.rng.permutation(rank - 1)).tolist()])
            case "slice":
                start, stop, step = self.draw_choice((0, 99, 2), (-1, -99, -1), (x.shape[axis] // 2, 99, 1))
                return self.add_node("Slice", x, [start], [stop], [axis], [step])
            case "pad":
                mode = self.draw_choice("constant", "edge", "reflect" if x.shape[axis] > 2 else "edge")
                pads = [self.draw_integer(0, 2), self.draw_integer(0, 2)]
                return self.add_node("Pad", x, pads, None, [axis], mode=mode)
            case "gather":
                return self.add_node("Gather", x, self.rng.integers(-x.shape[axis], x.shape[axis], 4), axis=axis)
            case "resize":
                scales = np.array([2.0 if index == axis else 1.0 for index in range(rank)])
                return self.add_node("Resize", x, None, scales, mode="nearest")


def build_random_design(seed, base_board="ulx3s-85f", **settings):
    """Return a random design for an enlarged ``base_board``, folded for a random feasible throughput target."""
    graph = RandomGraph(seed, quantized=seed % 3 != 0, row_count=40, block_count=3, max_size=3 if settings else 9)
    model, data = graph.to_model(*graph.outputs), graph.save_data()
    settings |= {
        "board": "huge",
        "bits": graph.draw_choice(8, 12, 10 if settings else 16),
        "tolerance": 1,
        "saturate": True,
        "data": data,
        "dsps": seed % 4 > 0,
    }
    Path("configs/boards").mkdir(parents=True, exist_ok=True)
    board = yaml.safe_load((CHECKOUT / f"configs/boards/{base_board}.yaml").read_text())
    board |= {"clock_mhz": 25, "resources": board["resources"] | {"brams": 900, "dsps": 900}}
    Path("configs/boards/huge.yaml").write_text(yaml.safe_dump(board))
    for cycles in [25, 100, 300, 1000, 3000, 10**5][graph.draw_integer(0, 3) :]:
        design = bitkiln.build(model, target={"fps": 25e6 / cycles}, **settings)
        try:
            design.make("codegen")
            return design
        except bitkiln.Error as error:
            assert "takes at least" in str(error) or "needs about" in str(error)
    raise AssertionError(f"no `target` of up to 100,000 cycles per sample can be met for seed {seed}")
