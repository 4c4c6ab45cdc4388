"""Compares each TFLite operator that the docs list with TFLite Micro, bit for bit in int8."""

import json
from pathlib import Path

import numpy as np
import pytest

import bitkiln
from bitkiln.importers.tflite.convert import OPERATORS
from support import tflite_models
from support.random_graphs import get_seeds
from support.tflite_models import (
    NONE,
    RELU,
    RELU6,
    RELU_N1_TO_1,
    SAME,
    VALID,
    TfliteModelBuilder,
    build_convolutions,
    build_dense_layers,
    build_depthwise_convolutions,
    build_small_network,
    schema,
)


def build_transposed_convolutions(model):
    """Return the outputs of transposed convolutions with SAME and VALID padding."""
    x = model.add_input(4, 3, 5)
    return [
        model.add_transpose_conv(x, (1, 8, 6, 3), (3, 3), (2, 2), SAME),
        model.add_transpose_conv(x, (1, 7, 9, 2), (4, 2), (2, 3), SAME),
        model.add_transpose_conv(x, (1, 9, 7, 4), (3, 2), (2, 2), VALID),
    ]


def build_pools(model):
    """Return the outputs of max and average pooling with various windows."""
    x = model.add_input(7, 8, 3)
    windows = ((2, 2), (2, 2)), ((3, 4), (2, 1), SAME), ((2, 3), (1, 3), SAME, RELU6), ((7, 8), (1, 1))
    return [model.add_pool(pool_type, x, *window) for pool_type in ("MAX", "AVERAGE") for window in windows]


def build_arithmetic(model):
    """Return the outputs of ADD, SUB and MUL with variable, broadcast and constant operands."""
    a, b, gate = model.add_input(4, 5, 6), model.add_input(4, 5, 6), model.add_input(1, 1, 6)
    cases = [
        (a, b, NONE),
        (gate, a, RELU),
        (a, model.add_random_constant(6), RELU_N1_TO_1),
        (model.add_random_constant(1, 4, 1, 1), b, RELU6),
        (a, model.add_random_constant(1), NONE),
        (a, a, NONE),
    ]
    return [model.add_binary(op_type, *case) for op_type in ("ADD", "SUB", "MUL") for case in cases]


def build_reductions(model):
    """Return the outputs of MEAN, SUM, REDUCE_MAX and ARG_MAX."""
    x = model.add_input(5, 7, 3)
    mean_cases = ([1, 2], False), ([-1], True), ([2], False)
    means = [model.add_reduction("MEAN", x, axes, keep_dims) for axes, keep_dims in mean_cases]
    axis, indices = model.add_int32(2), model.add_tensor((1, 5, 3), 0, dtype="int32")
    model.add_operator("ARG_MAX", [x, axis], indices, "ArgMax", outputType=2)
    return [*means, model.add_reduction("SUM", x, [1]), model.add_reduction("REDUCE_MAX", x, [1, 3]), indices]


def add_exhaustive_input(model, scale):
    """Return an input whose first sample contains every int8 code."""
    x = model.add_input(256, sample_count=2, scale=scale)
    model.samples[-1][0] = np.arange(-128, 128) / (1 if model.dtype == "int8" else 20)
    return x


def build_activations(model):
    """Return the outputs of each activation operator at three input scales."""
    outputs = []
    for scale in (0.007, 0.05, 0.31):
        x = add_exhaustive_input(model, scale * model.rng.uniform(0.8, 1.2))
        outputs += [
            model.add_operator("LOGISTIC", [x], model.add_tensor(x.shape, 1 / 256, -128)),
            model.add_operator("TANH", [x], model.add_tensor(x.shape, 1 / 128, 0)),
            model.add_operator("RELU", [x], model.add_tensor(x.shape, scale * 0.6, -128)),
            model.add_unary("RELU6", x),
            model.add_operator("LEAKY_RELU", [x], model.add_tensor(x.shape, scale * 0.7), "LeakyRelu", alpha=0.2),
            model.add_operator("HARD_SWISH", [x], model.add_tensor(x.shape, scale * 0.55, -100)),
        ]
    return outputs


def build_softmaxes(model):
    """Return the outputs of SOFTMAX with various shapes, input scales and betas."""
    cases = ((2,), 0.03, 1.0), ((3, 10), 0.2, 1.0), ((300,), 0.1, 0.7), ((40, 4), 1.1, 0.1)
    return [
        model.add_softmax(model.add_input(*shape, sample_count=40, scale=scale), beta) for shape, scale, beta in cases
    ]


def build_shape_operators(model):
    """Return the outputs of each operator that only selects or reorders elements."""
    x, add_int32 = model.add_input(4, 6, 8), model.add_int32
    other = model.add_input(4, 6, 8, scale=x.scale, zero_point=x.zero_point)
    paddings = add_int32([[0, 0], [1, 2], [3, 0], [0, 1]])
    pad_value = model.add_tensor((), x.scale, x.zero_point, data=7)
    slice_operands = [add_int32(values) for values in ([0, 3, 1, -1], [1, 0, 2, 2], [1, -1, 1, -2])]

    def add_operator(op_type, inputs, shape, options_name=None, **options):
        """Add an operator with an output of ``shape``, or with several outputs if that is a list of shapes."""
        if isinstance(shape, list):
            outputs = [model.add_tensor_like(x, output_shape) for output_shape in shape]
        else:
            outputs = model.add_tensor_like(x, shape)
        return model.add_operator(op_type, inputs, outputs, options_name, **options)

    def add_resize(size, **options):
        inputs = [x, add_int32(size)]
        return add_operator("RESIZE_NEAREST_NEIGHBOR", inputs, (1, *size, 8), "ResizeNearestNeighbor", **options)

    return [
        add_operator("CONCATENATION", [x, other, x], (1, 4, 18, 8), "Concatenation", axis=-2),
        add_operator("PACK", [x, other], (1, 4, 2, 6, 8), "Pack", axis=2, valuesCount=2),
        add_operator("PAD", [x, paddings], (1, 7, 9, 9)),
        add_operator("PADV2", [x, paddings, pad_value], (1, 7, 9, 9)),
        *(add_operator("MIRROR_PAD", [x, paddings], (1, 7, 9, 9), "MirrorPad", mode=mode) for mode in (0, 1)),
        add_operator("TRANSPOSE", [x, add_int32([0, 3, 1, 2])], (1, 8, 4, 6)),
        add_operator("SQUEEZE", [model.add_reshape(x, 1, 192)], (1, 192), "Squeeze", squeezeDims=[1]),
        add_operator("EXPAND_DIMS", [x, add_int32(2)], (1, 4, 1, 6, 8)),
        add_operator("SLICE", [x, add_int32([0, 1, 2, 0]), add_int32([1, 2, -1, 5])], (1, 2, 4, 5)),
        add_operator("STRIDED_SLICE", [x, *slice_operands], (1, 4, 3), "StridedSlice", endMask=2, shrinkAxisMask=4),
        *add_operator("SPLIT", [add_int32(3), x], [(1, 4, 6, 4)] * 2, "Split", numSplits=2),
        *add_operator(
            "SPLIT_V", [x, add_int32([1, 5]), add_int32(2)], [(1, 4, 1, 8), (1, 4, 5, 8)], "SplitV", numSplits=2
        ),
        add_operator("UNPACK", [x], [(1, 6, 8)] * 4, "Unpack", num=4, axis=1)[2],
        add_operator("DEPTH_TO_SPACE", [x], (1, 8, 12, 2), "DepthToSpace", blockSize=2),
        add_operator("SPACE_TO_DEPTH", [x], (1, 2, 3, 32), "SpaceToDepth", blockSize=2),
        add_resize((7, 5), alignCorners=True),
        add_resize((8, 9), halfPixelCenters=True),
    ]


def build_space_to_batch_convolution(model, uses_fused_padding=False):
    """Return the output of a dilated convolution that is expressed with SPACE_TO_BATCH_ND and its inverse.

    TFLite Micro's SPACE_TO_BATCH_ND leaves its padding uninitialized, so by default a separate PAD adds the padding.
    """
    x, block_shape, pads = model.add_input(7, 6, 2), model.add_int32([2, 3]), np.array([[2, 3], [3, 3]])
    separate_pads, fused_pads = (np.zeros_like(pads), pads) if uses_fused_padding else (pads, np.zeros_like(pads))
    padded = model.add_tensor_like(x, (1, *(x.shape[1:3] + separate_pads.sum(1)).tolist(), 2))
    model.add_operator("PAD", [x, model.add_int32(np.pad(separate_pads, ((1, 1), (0, 0))))], padded)
    inputs = [padded, block_shape, model.add_int32(fused_pads)]
    batched = model.add_operator("SPACE_TO_BATCH_ND", inputs, model.add_tensor_like(x, (6, 6, 4, 2)))
    y = model.add_conv(batched, 3, (3, 3), padding=VALID)
    inputs = [y, block_shape, model.add_int32([[0, 1], [0, 0]])]
    return [model.add_operator("BATCH_TO_SPACE_ND", inputs, model.add_tensor_like(y, (1, 7, 6, 3)))]


def build_float_and_uint8_ports(model):
    """Return the outputs of an int8 network that converts from and to float32 and uint8."""
    float_input, uint8_input = model.add_input(30, dtype="float32"), model.add_input(30, dtype="uint8", zero_point=120)
    model.samples[0][0] = (np.arange(30) - 15.5) / 16  # rounding ties
    model.samples[0][1, :2] = np.nextafter(np.float32([1 / 32, -1 / 32]), np.float32(0))
    quantized = model.add_operator("QUANTIZE", [float_input], model.add_tensor(float_input.shape, 1 / 16))
    requantized = model.add_operator("QUANTIZE", [uint8_input], model.add_tensor(uint8_input.shape))
    y = model.add_dense(model.add_binary("ADD", quantized, requantized), 9)
    return [
        quantized,
        model.add_operator("DEQUANTIZE", [y], model.add_tensor(y.shape, dtype="float32")),
        model.add_operator("QUANTIZE", [y], model.add_tensor(y.shape, y.scale, y.zero_point + 128, "uint8")),
        model.add_operator("QUANTIZE", [y], model.add_tensor(y.shape)),
    ]


def build_float_only_operators(model):
    """Return the outputs of the operators that are supported only in float32."""
    a, b = model.add_input(3, 4), model.add_input(3, 4)
    positive = model.add_unary("EXP", b)
    return [
        *(model.add_unary(op_type, a) for op_type in ("ABS", "ELU", "NEG")),
        *(model.add_unary(op_type, positive) for op_type in ("LOG", "SQRT")),
        *(model.add_operator(op_type, [a, b], model.add_tensor_like(a)) for op_type in ("MAXIMUM", "MINIMUM")),
        model.add_operator("PRELU", [a, model.add_random_constant(4)], model.add_tensor_like(a)),
        model.add_binary("DIV", a, positive, RELU),
    ]


INT8_AND_FLOAT_CASES = [
    build_convolutions,
    build_depthwise_convolutions,
    build_transposed_convolutions,
    build_dense_layers,
    build_pools,
    build_arithmetic,
    build_reductions,
    build_activations,
    build_softmaxes,
    build_shape_operators,
    build_space_to_batch_convolution,
]
CASES = [(build_outputs, dtype) for build_outputs in INT8_AND_FLOAT_CASES for dtype in ("int8", "float32")]
CASES += [(build_float_and_uint8_ports, "int8"), (build_float_only_operators, "float32")]


@pytest.mark.parametrize("seed", get_seeds(1))
@pytest.mark.parametrize(("build_outputs", "dtype"), CASES)
def test_operators_match_tflite_micro(build_outputs, dtype, seed):
    model = TfliteModelBuilder(seed, dtype)
    design = bitkiln.build(model.save_model(*build_outputs(model)), board="mps2-an386")
    model.assert_predictions_match(design, ["csim", "reference", "firmware"])
    assert design.report()["csim"]["checked_against"].startswith("the imported graph")
    assert not design.report()["csim"]["rounding_steps"] or dtype == "float32"


def test_every_registered_operator_has_a_test_case():
    source = Path(__file__).read_text() + Path(tflite_models.__file__).read_text()
    assert [op_type for op_type in OPERATORS if f'"{op_type.removesuffix("_POOL_2D")}"' not in source] == []


@pytest.mark.parametrize("board", ["mps3-an547", "nucleo-g0b1re", "virt-rv32"])
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_firmware_matches_on_other_cpus(board, dtype, find_executable):
    if board == "mps3-an547":
        find_executable("qemu-system-arm")
    for build_outputs in (
        build_convolutions,
        build_depthwise_convolutions,
        build_dense_layers,
        lambda model: [build_small_network(model)],
    ):
        model = TfliteModelBuilder(1, dtype)
        outputs = build_outputs(model)
        model.samples = [x[:2] for x in model.samples]
        model.assert_predictions_match(bitkiln.build(model.save_model(*outputs), board=board), ["firmware"])


@pytest.mark.slow
@pytest.mark.parametrize("io", ["stream", "parallel"])
def test_rtl_matches_tflite_micro(io):
    model = TfliteModelBuilder(2)
    if io == "stream":
        outputs = [build_small_network(model)]
    else:
        x = model.add_dense(model.add_input(4), 3)
        outputs = [model.add_binary(op_type, x, model.add_dense(x, 3)) for op_type in ("SUB", "MUL")]
    model.assert_predictions_match(bitkiln.build(model.save_model(*outputs), board="ulx3s-85f", io=io), ["rtl"])


def test_space_to_batch_pads_with_the_zero_point():
    fused, reference = TfliteModelBuilder(), TfliteModelBuilder()
    reference.save_model(*build_space_to_batch_convolution(reference))
    path = fused.save_model(*build_space_to_batch_convolution(fused, uses_fused_padding=True))
    reference.assert_predictions_match(bitkiln.build(path))


def test_fixed_batch_size_requires_independent_samples():
    model = TfliteModelBuilder(3, batch_size=2)
    model.assert_predictions_match(bitkiln.build(model.save_model(build_small_network(model))))
    model = TfliteModelBuilder(batch_size=2)
    path = model.save_model(model.add_reduction("MEAN", model.add_input(2, 3), [0]))
    with pytest.raises(bitkiln.Error, match="operator 'MEAN_0': the operator computes across axis 0"):
        bitkiln.build(path)


def test_dead_channels_match_tflite_micro():
    """TFLite's converter gives a dead channel a bias of 2^30, and a scale whose multiplier may underflow to 0."""
    model = TfliteModelBuilder(4)
    y = model.add_conv(model.add_input(3, 3, 8), 8, (1, 1), activation=NONE)
    x, _, weights, bias = model.graph.tensors
    unit_ratio_scale = float(y.scale / x.quantization.scale[0])
    weights.quantization.scale[:6] = [unit_ratio_scale * 2.0**-shift for shift in (26, 29, 31, 31, 33, 40)]
    biases = model.buffers[bias.buffer].data.view(np.int32).copy()
    biases[:6] = np.array([1, -1, 1, -1, 1, -1]) * 2**30 + 128
    model.buffers[bias.buffer].data = biases.view(np.uint8)
    model.assert_predictions_match(bitkiln.build(model.save_model(y), board="mps2-an386"), ["csim", "firmware"])


def test_float16_weights_match_float32_weights():
    def save_dense_model(model, weights, path):
        inputs = [model.add_input(6), weights]
        y = model.add_operator("FULLY_CONNECTED", inputs, model.add_tensor((1, 4)), "FullyConnected")
        return model.save_model(y, path=path)

    model, reference = TfliteModelBuilder(5, "float32"), TfliteModelBuilder(5, "float32")
    values = reference.generate_values((4, 6), "float16")
    save_dense_model(reference, reference.add_tensor((4, 6), 1, 0, data=values), "float32.tflite")
    float16_weights = model.add_tensor((4, 6), 1, 0, "float16", values)
    weights = model.add_operator("DEQUANTIZE", [float16_weights], model.add_tensor((4, 6), 1, 0))
    reference.assert_predictions_match(bitkiln.build(save_dense_model(model, weights, "float16.tflite")))


def test_retraining_runs_no_compiler():
    for seed in (6, 7):
        model = TfliteModelBuilder(seed)
        x = model.add_conv(model.add_input(6, 6, 4, zero_point=-3 * seed), 4, (3, 3), activation=NONE)
        y = model.add_softmax(model.add_dense(model.add_reshape(model.add_binary("ADD", x, x), 144), 5))
        design = bitkiln.build(model.save_model(y), board="mps2-an386")
        build_steps = design.steps
        design.make("firmware")
    rerun_steps = {record["step"] for record in build_steps + design.steps if record["status"] != "up-to-date"}
    assert "thresholds:net:CONV_2D_0" in rerun_steps
    assert not [name for name in rerun_steps if ":layers/" in name or name.endswith(":main")]


def test_int8_softmax_must_be_the_last_layer_on_an_fpga():
    model = TfliteModelBuilder()
    logits = model.add_dense(model.add_input(6), 4)
    probabilities = model.add_softmax(logits)
    bitkiln.build(model.save_model(probabilities), board="ulx3s-85f").make("codegen")
    (port,) = json.loads(Path("artifacts/net/codegen/folding/ports.json").read_text())["outputs"]
    assert port["postprocessing"] == "softmax" and port["scale"] == pytest.approx(logits.scale, rel=1e-4)
    with pytest.raises(bitkiln.Error, match="int8 softmax with further layers after it"):
        bitkiln.build(model.save_model(model.add_dense(probabilities, 3)), board="ulx3s-85f").make("codegen")


def test_unsupported_operator_is_reported_by_name():
    model = TfliteModelBuilder()
    x = model.add_dense(model.add_input(8), 8)
    path = model.save_model(model.add_unary("L2_NORMALIZATION", x))
    with pytest.raises(bitkiln.Error, match=r"net.tflite: operator 'L2_NORMALIZATION_1': L2_NORMALIZATION is not supp"):
        bitkiln.build(path)
    model.save_model(x, path="supported.tflite")
    model.assert_predictions_match(bitkiln.build(path, outputs=[f"t{x.index}"]))


def test_int16_tensors_are_rejected():
    model = TfliteModelBuilder(dtype="int16")
    with pytest.raises(bitkiln.Error, match="tensor 't0' has type int16"):
        bitkiln.build(model.save_model(model.add_dense(model.add_input(8), 8)))


def test_int8_weights_in_a_float_operator_are_rejected():
    model = TfliteModelBuilder(dtype="float32")
    inputs = [model.add_input(2), model.add_tensor((1, 2), dtype="int8", data=[[1, 2]])]
    y = model.add_operator("FULLY_CONNECTED", inputs, model.add_tensor((1, 1)))
    with pytest.raises(bitkiln.Error, match="tensor 't1' is int8, but the operator computes in float32"):
        bitkiln.build(model.save_model(y))


def test_omitted_required_input_is_rejected():
    model = TfliteModelBuilder(dtype="float32")
    x = model.add_input(3)
    y = model.add_operator("MAXIMUM", [x, None], model.add_tensor_like(x))
    with pytest.raises(bitkiln.Error, match=r"operator 'MAXIMUM_0': .* a required input is omitted"):
        bitkiln.build(model.save_model(y))


def test_unsupported_option_is_rejected():
    model = TfliteModelBuilder()
    y = model.add_dense(model.add_input(8), 8)
    model.graph.operators[0].builtinOptions.weightsFormat = 1
    with pytest.raises(bitkiln.Error, match="weights_format=1 is not supported"):
        bitkiln.build(model.save_model(y))


@pytest.mark.parametrize(
    ("add_layer", "axis"),
    [
        (lambda model, x: model.add_dense(x, 3), 1),
        (lambda model, x: model.add_conv(x, 3, (3, 3)), 3),
        (lambda model, x: model.add_conv(x, 3, (3, 3), groups=0), 1),
        (lambda model, x: model.add_transpose_conv(x, (1, 4, 4, 3), (3, 3), (1, 1), SAME), 3),
    ],
)
def test_scales_along_another_axis_are_rejected(add_layer, axis):
    """``axis`` has the same size as the output channel axis, so only quantized_dimension distinguishes them."""
    model = TfliteModelBuilder()
    y = add_layer(model, model.add_input(4, 4, 3))
    model.graph.tensors[2].quantization.quantizedDimension = axis
    with pytest.raises(bitkiln.Error, match=f"weights 't2' have quantized_dimension={axis}"):
        bitkiln.build(model.save_model(y))


@pytest.mark.parametrize(
    ("table_name", "fields", "message"),
    [
        ("weights", {"externalBuffer": 1}, "tensor 't2' sets external_buffer"),
        ("quantization", {"detailsType": 2, "details": schema.BlockwiseQuantizationT()}, "'t2' has .* `details`"),
        ("options", {"quantSpec": [1]}, "'FULLY_CONNECTED_0': the operator sets quant_spec"),
        ("operator", {"builtinOptionsType": 250}, "the operator sets builtin_options of type 250"),
        ("operator", {"builtinOptions2Type": 1}, "the operator sets builtin_options_2"),
    ],
)
def test_unsupported_schema_fields_are_reported_by_name(table_name, fields, message):
    model = TfliteModelBuilder()
    y = model.add_dense(model.add_input(4), 4)
    weights, operator = model.graph.tensors[2], model.graph.operators[0]
    tables = {
        "weights": weights,
        "quantization": weights.quantization,
        "operator": operator,
        "options": operator.builtinOptions,
    }
    vars(tables[table_name]).update(fields)
    with pytest.raises(bitkiln.Error, match=message):
        bitkiln.build(model.save_model(y))


def test_field_of_a_future_schema_is_rejected():
    def pack_options(builder):
        builder.StartObject(8)
        builder.PrependInt32Slot(7, 1, 0)
        return builder.EndObject()

    model = TfliteModelBuilder()
    y = model.add_dense(model.add_input(4), 4)
    model.graph.operators[0].builtinOptions.Pack = pack_options
    with pytest.raises(bitkiln.Error, match="the operator sets field 7 of FullyConnectedOptions"):
        bitkiln.build(model.save_model(y))


def test_fields_without_effect_are_accepted():
    model = TfliteModelBuilder()
    y = model.add_dense(model.add_input(4), 4)
    model.graph.operators[0].builtinOptions.quantSpec = []
    model.graph.tensors[3].quantization.quantizedDimension = 3  # old converters wrote this for a bias
    model.operator_codes[0].deprecatedBuiltinCode = 0  # means ADD, but builtinCode takes precedence
    model.assert_predictions_match(bitkiln.build(model.save_model(y)))


def test_uint8_concatenation_with_different_scales_is_rejected():
    model = TfliteModelBuilder()
    inputs = [model.add_input(2, dtype="uint8", scale=scale, zero_point=0) for scale in (0.5, 0.25)]
    y = model.add_operator("CONCATENATION", inputs, model.add_tensor((1, 4), 0.5, 0, "uint8"), "Concatenation", axis=1)
    with pytest.raises(bitkiln.Error, match="'t1' and the output differ in scale"):
        bitkiln.build(model.save_model(y))


@pytest.mark.parametrize("seed", get_seeds(2))
def test_corrupt_files_raise_user_errors(seed):
    model, rng = TfliteModelBuilder(), np.random.default_rng(seed)
    model.save_model(build_small_network(model))
    for length in rng.integers(0, len(model.content) - 64, 20):
        Path("truncated.tflite").write_bytes(model.content[:length])
        # A file that ends before its 8-byte header is not detected as TFLite, and has the generic message.
        message = "the TFLite model is truncated or corrupt" if length >= 8 else ".*ONNX, TFLite or Keras"
        with pytest.raises(bitkiln.Error, match=rf"truncated\.tflite: {message}"):
            bitkiln.build("truncated.tflite")
    rejected_count = 0
    for _ in range(60):
        content = bytearray(model.content)
        for offset in rng.integers(0, len(content), rng.integers(1, 4)):
            content[offset] = rng.choice([0, 1, 2, 0x7F, 0x80, 0xFF, rng.integers(256)])
        Path("mutated.tflite").write_bytes(content)
        try:
            bitkiln.build("mutated.tflite")
        except bitkiln.Error as error:
            assert "internal error" not in str(error).lower()
            rejected_count += 1
    assert rejected_count > 10
