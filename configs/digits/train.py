"""Trains the example: a 64-48-32-10 digit classifier with 3-bit weights and 2-bit activations.

    pip install scikit-learn && python configs/digits/train.py

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository,
CC BY 4.0), as distributed with scikit-learn. samples.npz contains 100 rows of the held-out test set.
"""

from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_digits

LAYER_SIZES = (64, 48, 32, 10)
WEIGHT_BITS, WEIGHT_SCALE = 3, 1 / 8
ACTIVATION_BITS, ACTIVATION_SCALE = 2, 1 / 2
PIXEL_BITS = 4
EPOCH_COUNT, BATCH_SIZE, LEARNING_RATE = 150, 64, 3e-3


def quantize_values(x, scale, min_code, max_code):
    """Return ``x`` quantized, and the straight-through estimator's gradient mask, which is false where it clamps."""
    mask = (min_code - 0.5 <= x / scale) & (x / scale <= max_code + 0.5)
    return np.clip(np.rint(x / scale), min_code, max_code) * scale, mask


def run_forward_pass(parameters, images):
    """Return the logits for ``images``, and each layer's intermediate values for backpropagation."""
    x, _ = quantize_values(images / 16, 2**-PIXEL_BITS, 0, 2**PIXEL_BITS - 1)
    max_weight_code = 2 ** (WEIGHT_BITS - 1) - 1
    tape = []
    for index, (weights, bias) in enumerate(parameters):
        quantized_weights, weight_mask = quantize_values(weights, WEIGHT_SCALE, -max_weight_code, max_weight_code)
        y, activation_mask = x @ quantized_weights + bias, np.ones(len(bias), bool)
        if index < len(parameters) - 1:
            y, activation_mask = quantize_values(y, ACTIVATION_SCALE, 0, 2**ACTIVATION_BITS - 1)
        tape.append((x, quantized_weights, weight_mask, activation_mask))
        x = y
    return x, tape


def compute_gradients(parameters, images, labels):
    """Return the gradients of the cross-entropy loss as a flat list: each layer's weights, then its bias."""
    logits, tape = run_forward_pass(parameters, images)
    exponentials = np.exp(logits - logits.max(1, keepdims=True))
    output_gradient = (exponentials / exponentials.sum(1, keepdims=True) - np.eye(10)[labels]) / len(labels)
    gradients = []
    for x, quantized_weights, weight_mask, activation_mask in reversed(tape):
        sum_gradient = output_gradient * activation_mask
        gradients[:0] = [x.T @ sum_gradient * weight_mask, sum_gradient.sum(0)]
        output_gradient = sum_gradient @ quantized_weights.T
    return gradients


def train_network(images, labels, rng):
    """Return each layer's (weights, bias), trained on noisy ``images`` by Adam without bias correction."""
    parameters = [(rng.normal(0, shape[0] ** -0.5, shape), np.zeros(shape[1])) for shape in pairwise(LAYER_SIZES)]
    arrays = [array for pair in parameters for array in pair]
    first_moments, second_moments = ([np.zeros_like(array) for array in arrays] for _ in range(2))
    for epoch in range(EPOCH_COUNT):
        for rows in np.array_split(rng.permutation(len(labels)), len(labels) // BATCH_SIZE):
            noisy_images = images[rows] + rng.normal(0, 1.5, images[rows].shape)
            gradients = compute_gradients(parameters, noisy_images, labels[rows])
            for array, first_moment, second_moment, gradient in zip(
                arrays, first_moments, second_moments, gradients, strict=True
            ):
                first_moment += 0.1 * (gradient - first_moment)
                second_moment += 0.01 * (gradient**2 - second_moment)
                array -= LEARNING_RATE * (1 - epoch / EPOCH_COUNT) * first_moment / (np.sqrt(second_moment) + 1e-8)
    return parameters


def export_model(parameters):
    """Return the network with the trained ``parameters`` as a QONNX model."""
    nodes, constants = [], []

    def add_node(op_type, name, *inputs, **attributes):
        input_names = [value if isinstance(value, str) else f"{name}.{index}" for index, value in enumerate(inputs)]
        constants.extend(
            numpy_helper.from_array(np.array(value, np.float32), input_name)
            for input_name, value in zip(input_names, inputs, strict=True)
            if not isinstance(value, str)
        )
        domain = "qonnx.custom_op.general" if op_type == "Quant" else None
        nodes.append(helper.make_node(op_type, input_names, [name], name, domain=domain, **attributes))
        return name

    x = add_node("Div", "scaled", "image", 16)
    x = add_node("Quant", "pixels", x, 2**-PIXEL_BITS, 0, PIXEL_BITS, signed=0, narrow=0)
    for index, (weights, bias) in enumerate(parameters, 1):
        weights_name = add_node("Quant", f"weights_{index}", weights, WEIGHT_SCALE, 0, WEIGHT_BITS, signed=1, narrow=1)
        x = add_node("Gemm", f"dense_{index}", x, weights_name, bias)
        if index < len(parameters):
            x = add_node("Relu", f"relu_{index}", x)
            x = add_node("Quant", f"codes_{index}", x, ACTIVATION_SCALE, 0, ACTIVATION_BITS, signed=0, narrow=0)
    add_node("Softmax", "probabilities", x)
    inputs = [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 64])]
    outputs = [helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", 10])]
    graph = helper.make_graph(nodes, "digits", inputs, outputs, constants)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("qonnx.custom_op.general", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def main():
    rng = np.random.default_rng(0)
    images, labels = load_digits(return_X_y=True)
    test_rows, training_rows = np.split(rng.permutation(len(labels)), [360])
    parameters = train_network(images[training_rows], labels[training_rows], rng)
    logits, _ = run_forward_pass(parameters, images[test_rows])
    print(f"test accuracy {np.mean(logits.argmax(1) == labels[test_rows]):.1%}")
    onnx.save(export_model(parameters), Path(__file__).with_name("digits.onnx"))
    sample_rows = test_rows[:100]
    np.savez_compressed(
        Path(__file__).with_name("samples.npz"), image=images[sample_rows].astype(np.uint8), labels=labels[sample_rows]
    )


if __name__ == "__main__":
    main()
