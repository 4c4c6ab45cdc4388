"""Test models that Keras and QKeras build, run and save. Usage: keras_models.py OUTPUT_DIRECTORY 2|3.

A ``build_*`` function takes ``L``, the namespace that ``import_layers`` returns, and the input tensors. It returns the
output tensors.
"""

import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

MODELS = {2: {}, 3: {}}  # by Keras major version and model name: the build function and the input shapes
DEFAULT_SAMPLE_COUNT = 24
VERTEX_COUNT_INPUT = "uint16"  # replaces an input shape: GarNet's input of one integer, and its dtype


def register_model(*input_shapes, versions=(2, 3), name=None):
    """Return a decorator that adds a build function to MODELS, by default under its name without ``build_``."""

    def register_function(function):
        for version in versions:
            MODELS[version][name or function.__name__.removeprefix("build_")] = function, input_shapes
        return function

    return register_function


register_qkeras_model = partial(register_model, versions=[2])


def apply_layers(x, *layers):
    """Return the result of applying ``layers`` to ``x`` in order."""
    for layer in layers:
        x = layer(x)
    return x


@register_model((6,))
def build_activations(L, x):
    """Return the concatenated outputs of each named activation and activation layer."""
    names = "relu sigmoid tanh softplus softsign elu selu mish softmax exponential linear hard_sigmoid swish gelu"
    if L.version == 3:
        names += " relu6 leaky_relu hard_silu log_softmax hard_tanh celu log_sigmoid"
    layers = [L.Activation(name) for name in names.split()]
    layers += [L.ReLU(0.7), L.ReLU(threshold=0.3), L.ReLU(2.0, 0.1), L.LeakyReLU(0.15), L.PReLU(), L.ELU(0.6)]
    layers += [L.Softmax(), L.Dense(6, L.LeakyReLU(0.4)), L.Dropout(0.5), L.GaussianNoise(1.0)]
    return L.Concatenate()([layer(x) for layer in layers])


@register_model((9, 8, 4))
def build_convolutions(L, x):
    """Return the outputs of 2D convolution, padding, resampling and global pooling layers."""
    channels_first = {"data_format": "channels_first"}
    return [
        L.Conv2D(3, (3, 2), strides=2, padding="same", activation="relu")(x),
        L.Conv2D(3, 3, dilation_rate=(2, 3), padding="same", use_bias=False)(x),
        L.Conv2D(6, 2, groups=2)(x),
        L.DepthwiseConv2D(4, strides=2, padding="same", depth_multiplier=2)(x),
        L.SeparableConv2D(5, 3, depth_multiplier=2, activation="tanh")(x),
        L.Conv2DTranspose(2, (3, 4), strides=(2, 3), padding="same")(x),
        L.Conv2DTranspose(2, (2, 3), strides=(3, 2))(x),
        L.Conv2DTranspose(2, (1, 2), strides=3, padding="same")(x),
        L.Conv2DTranspose(2, (3, 4), strides=2, padding="same", output_padding=1)(x),
        apply_layers(x, L.ZeroPadding2D(((1, 0), (2, 3))), L.Cropping2D(((0, 2), (1, 1))), L.UpSampling2D((2, 3))),
        L.UpSampling2D((3, 2), interpolation="bilinear")(x),
        apply_layers(
            x, L.ZeroPadding2D(1, **channels_first), L.Cropping2D((1, 2), **channels_first), L.Flatten(**channels_first)
        ),
        L.GlobalAveragePooling2D(**channels_first)(x),
        L.GlobalMaxPooling2D(keepdims=True)(x),
    ]


@register_model((11, 3))
def build_sequences(L, x):
    """Return the outputs of 1D convolution, reshaping, TimeDistributed and EinsumDense layers."""
    return [
        L.Conv1D(4, 3, padding="causal", dilation_rate=2)(x),
        L.Conv1D(4, 4, padding="same", strides=3)(x),
        L.DepthwiseConv1D(2, depth_multiplier=3)(x),
        L.SeparableConv1D(2, 3, padding="same")(x),
        L.Conv1DTranspose(2, 3, strides=2, padding="same")(x),
        apply_layers(x, L.ZeroPadding1D((2, 1)), L.Cropping1D((1, 3)), L.UpSampling1D(2), L.Permute((2, 1))),
        apply_layers(x, L.GlobalMaxPooling1D(), L.RepeatVector(2), L.Reshape((-1, 2))),
        apply_layers(x, L.TimeDistributed(L.Dense(4, "relu")), L.GlobalAveragePooling1D()),
        apply_layers(x, L.Reshape((11, 3, 1)), L.TimeDistributed(L.Conv1D(2, 2))),
        L.EinsumDense("abc,cde->abde", (None, 2, 3), bias_axes="de")(x),
        L.EinsumDense("...c,cd->...d", 5, "relu", bias_axes="d")(x),
    ]


@register_model((5, 4), (5, 4), (4,))
def build_merges_and_norms(L, x, y, z):
    """Return the outputs of merging, normalization and Dot layers."""
    merged = [merge_class()([x, y]) for merge_class in (L.Subtract, L.Multiply, L.Maximum, L.Minimum)]
    merged += [L.Add()([x, y, x]), L.Average()([x, y, y]), L.Multiply()([x, z])]
    norms = [L.BatchNormalization(), L.BatchNormalization(axis=1, center=False), L.BatchNormalization(scale=False)]
    norms += [L.LayerNormalization(), L.LayerNormalization(axis=[1, 2], center=False), L.GroupNormalization(2)]
    norms += [L.UnitNormalization(), L.Rescaling(0.5, 1), L.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1])]
    norms += [L.Normalization(), L.PReLU(shared_axes=[1])]
    if L.version == 3:
        norms.append(L.RMSNormalization())
    dots = [L.Dot(2)([x, y]), L.Dot(1, normalize=True)([x, y]), L.Dot((2, 1))([x, z]), L.Dot(1)([z, z])]
    return [L.Concatenate(axis=1)(merged + [norm(x) for norm in norms]), *dots]


@register_model((5, 4), (5, 4))
def build_operations(L, x, y):
    """Return the results of operations that are applied directly to tensors."""
    ops = L.ops
    reduce_mean, concatenate = (ops.mean, ops.concatenate) if L.version == 3 else (ops.reduce_mean, ops.concat)
    scaled = (2 - x) * y / 3 + ops.square(x) - ops.abs(y)
    return [
        concatenate([ops.tanh(scaled), ops.nn.relu(x), ops.nn.softmax(y)], axis=-1),
        reduce_mean(ops.matmul(x, ops.transpose(y, [0, 2, 1])), axis=1),
        ops.reshape(x[:, 1:5:2, ::-1], [-1, 8]),
        ops.expand_dims(y[:, -1], 1),
    ]


@register_model((4,), (4,))
def build_nested_and_shared(L, x, y):
    """Return the outputs of nested models and layers that are each called twice."""
    block_input = L.Input((4,))
    frozen = L.Dense(4, trainable=False)
    block = L.Model(
        block_input,
        [apply_layers(block_input, L.BatchNormalization(), frozen, L.Dense(4, "tanh")), L.Dense(2)(block_input)],
    )
    sequential = L.Sequential([L.Input((4,)), L.Dense(3), L.Sequential([L.BatchNormalization(), L.Dense(4)])])
    shared = L.Dense(4, "relu")
    (first, second), (third, _) = block(shared(x)), block(shared(y))
    return [sequential(first), second, sequential(third)]


@register_model((6, 3), (4,))
def build_recurrent(L, x, state):
    """Return the outputs of unidirectional and bidirectional recurrent layers."""
    return [
        L.SimpleRNN(4, return_sequences=True, go_backwards=True)(x),
        L.SimpleRNN(4, "relu", use_bias=False)(x, initial_state=state),
        *L.LSTM(4, return_state=True)(x, initial_state=[state, state]),
        L.LSTM(2, recurrent_activation="hard_sigmoid", return_sequences=True)(x),
        L.GRU(3)(x),
        L.GRU(3, reset_after=False, return_sequences=True)(x),
        L.Bidirectional(L.GRU(2, return_sequences=True))(x),
        L.Bidirectional(L.LSTM(2), merge_mode="ave")(x),
    ]


@register_model((5, 6), (7, 6))
def build_attention(L, x, memory):
    """Return the outputs of self-attention and cross-attention layers."""
    block = L.LayerNormalization()(L.Add()([x, L.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)]))
    cross_attention = L.MultiHeadAttention(3, 2, value_dim=5, output_shape=(4,), use_bias=False)(x, memory, memory)
    return [L.Dense(3)(block), cross_attention, L.Attention(use_scale=True)([x, memory])]


def build_same_padded_pools(rank, L, x):
    """Return max and average pools of ``rank`` with "same" padding, for several sizes and strides."""
    pool_classes = [getattr(L, f"{pool_type}Pooling{rank}D") for pool_type in ("Max", "Average")]
    windows = [(size, stride) for size in range(2, 6) for stride in (None, 1 + size % 2)]
    return [pool_class(size, stride, "same")(x) for pool_class in pool_classes for size, stride in windows]


register_model((11, 2), name="pools_1d")(partial(build_same_padded_pools, 1))
register_model((7, 6, 2), name="pools_2d")(partial(build_same_padded_pools, 2))


@register_qkeras_model((8,))
def build_qkeras_activations(L, x):
    """Return the outputs of each quantizer that is used as an activation."""
    specs = ["quantized_bits(6,2)", "quantized_bits(4,1,1)", "quantized_bits(3,0,keep_negative=False,alpha=0.5)"]
    specs += ["quantized_bits(1)", "quantized_relu(4,1)", "quantized_relu(4,2,1)", "quantized_relu(5,1,0,0.25)"]
    specs += ["quantized_tanh(4)", "quantized_tanh(3,symmetric=True,use_real_tanh=True)", "quantized_sigmoid(4,True)"]
    specs += ["binary(alpha=1)", "binary(use_01=True,alpha=1)", "ternary(alpha=1)", "ternary(1,0.5)", "binary_tanh"]
    specs += [
        "quantized_po2(4)",
        "quantized_relu_po2(3,2)",
        "quantized_relu_po2(3,4,0.5)",
        "quantized_hswish(6,2,1)",
    ]
    x = L.QActivation("quantized_bits(8,2)")(x)
    return [L.Concatenate()([L.QActivation(spec)(x) for spec in specs]), L.QActivation(L.quantized_relu(3, 1))(x)]


@register_qkeras_model((12,))
def build_qkeras_weights(L, x):
    """Return the concatenated outputs of one QDense layer for each kernel quantizer."""
    specs = ["quantized_bits(4,0,1)", "quantized_bits(6,1,alpha=1)", "quantized_bits(2)", "quantized_po2(4)"]
    specs += ["binary()", "binary(alpha=1)", "binary(use_01=True)", "ternary()", "ternary(alpha=1,threshold=0.4)"]
    specs += ["quantized_po2(4,1)", "quantized_bits(5,alpha='auto')", "binary(alpha='auto')", "ternary(alpha='auto')"]
    specs += ["stochastic_binary(alpha='auto_po2')", "stochastic_ternary()", "quantized_po2(8)"]
    x = L.QActivation("quantized_bits(6,2)")(x)
    # If the kernel's scale is not a power of two, QKeras's float32 error would break the ties of a quantized bias.
    bias_specs = [None if "'auto'" in spec else "quantized_bits(6)" for spec in specs]
    activation = L.quantized_bits(6, 3)
    outputs = [
        L.QDense(5, activation, kernel_quantizer=kernel_spec, bias_quantizer=bias_spec)(x)
        for kernel_spec, bias_spec in zip(specs, bias_specs, strict=True)
    ]
    return L.Concatenate()(outputs)


@register_qkeras_model((8, 7, 2))
def build_qkeras_cnn(L, x):
    """Return the outputs of quantized convolution, batch norm and pooling layers."""
    bits, relu = "quantized_bits(4,0,1)", "quantized_relu(4,1)"
    options = {"bias_quantizer": "quantized_bits(6)", "activation": relu, "padding": "same"}
    x = apply_layers(
        x,
        L.QActivation("quantized_bits(6,2)"),
        L.QConv2D(4, 3, kernel_quantizer=bits, **options),
        L.QDepthwiseConv2D(2, depth_multiplier=2, depthwise_quantizer=bits, **options),
        L.QBatchNormalization(),
        L.QActivation(relu),
        L.QSeparableConv2D(4, 2, depthwise_quantizer=bits, pointwise_quantizer=bits, **options),
        L.QConv2DBatchnorm(4, 2, kernel_quantizer=bits, **options),
        L.QDepthwiseConv2DBatchnorm(2, depthwise_quantizer=bits, **options),
    )
    pooled = L.QAveragePooling2D(2, average_quantizer="quantized_bits(8,0,1)", activation=relu)(x)
    sequence = apply_layers(
        x, L.MaxPooling2D(), L.Reshape((-1, 4)), L.QConv1D(3, 3, kernel_quantizer="ternary()", **options)
    )
    return [x, pooled, apply_layers(sequence, L.BatchNormalization(), L.QActivation(relu))]


@register_qkeras_model((4, 3))
def build_qkeras_recurrent(L, x):
    """Return the outputs of quantized recurrent layers."""
    options = dict.fromkeys(("kernel_quantizer", "recurrent_quantizer"), "quantized_bits(4,0,1)")
    options |= {"bias_quantizer": "quantized_bits(6)", "state_quantizer": "quantized_bits(6,1)"}
    options |= {"activation": "quantized_tanh(6)"}
    gated_options = options | {"recurrent_activation": "quantized_sigmoid(5)"}
    x = L.QActivation("quantized_bits(6,2)")(x)
    return [L.QSimpleRNN(3, **options)(x), L.QLSTM(3, **gated_options)(x), L.QGRU(3, **gated_options)(x)]


def build_garnet(is_stacked, L, x, vertex_count):
    """Return the output of a GarNetStack, or the outputs of two GarNet layers."""
    inputs = [x, vertex_count]
    options = {"simplified": True, "collapse": "mean", "output_activation": None, "quantize_transforms": None}
    if is_stacked:
        return L.GarNetStack([4, 4, 8], [4, 4, 8], [8, 8, 16], **options)(inputs)
    per_vertex_options = options | {"collapse": None, "output_activation": "relu", "mean_by_nvert": True}
    return [L.GarNet(8, 8, 16, **options)(inputs), L.GarNet(3, 4, 2, **per_vertex_options)(inputs)]


register_qkeras_model((16, 3), VERTEX_COUNT_INPUT, name="garnet")(partial(build_garnet, False))
register_qkeras_model((16, 3), VERTEX_COUNT_INPUT, name="garnet_stack")(partial(build_garnet, True))


def import_layers(version):
    """Return a namespace with the layers and ``ops`` of Keras ``version``, and for version 2 QKeras and GarNet."""
    os.environ |= {"TF_USE_LEGACY_KERAS": "1" if version == 2 else "0", "KERAS_BACKEND": "tensorflow"}
    np.issubdtype = partial(np.issubdtype)  # TensorFlow sets an attribute on it, and from numpy 2.6 it is a builtin
    import tensorflow as tf

    keras, symbols = tf.keras, {}
    if version == 2:
        import qkeras
        from hls4ml.contrib import garnet
        from tensorflow.python.util import nest

        nest.is_sequence = nest.is_nested  # QKeras still uses the old name
        symbols |= vars(qkeras) | {"ops": tf, "GarNet": garnet.GarNet, "GarNetStack": garnet.GarNetStack}
    else:
        symbols["ops"] = keras.ops
    keras.utils.set_random_seed(0)
    symbols |= {name: getattr(keras.layers, name) for name in dir(keras.layers)}
    return SimpleNamespace(**symbols | {"Model": keras.Model, "Sequential": keras.Sequential, "version": version})


def randomize_weights(model):
    """Assign random values to all float weights of ``model``, including those that are initialized to 0 or 1."""
    rng = np.random.default_rng(0)
    for variable in model.weights:
        if "float" in str(variable.dtype):
            values = rng.uniform(-1, 1, variable.shape) * 0.7
            variable.assign(np.float32(np.abs(values) + 0.5 if "variance" in variable.name else values))
    for layer in model.layers:
        if hasattr(layer, "adapt"):
            layer.finalize_state()


def save_model(stem, model, inputs):
    """Save ``model`` with random weights at ``stem`` in each Keras format, and ``inputs`` and its outputs as .npz."""
    randomize_weights(model)
    outputs = model.predict(inputs if len(inputs) > 1 else inputs[0], verbose=0, batch_size=len(inputs[0]))
    arrays = {f"x{index}": x for index, x in enumerate(inputs)}
    arrays |= {f"y{index}": y for index, y in enumerate(outputs if isinstance(outputs, list) else [outputs])}
    np.savez(stem, **arrays)
    Path(f"{stem}.json").write_text(model.to_json())
    model.save_weights(f"{stem}.weights.h5")
    for suffix in ("keras", "h5"):
        model.save(f"{stem}.{suffix}")


def generate_samples(rng, name, input_shapes):
    """Return one array of random samples for each of ``input_shapes`` of the model ``name``."""
    if VERTEX_COUNT_INPUT in input_shapes:
        sample_count = 1000
    elif "pools" in name:
        sample_count = 200
    else:
        sample_count = DEFAULT_SAMPLE_COUNT
    return [
        rng.integers(1, 17, (sample_count, 1), np.uint16)
        if shape == VERTEX_COUNT_INPUT
        else rng.standard_normal((sample_count, *shape), np.float32)
        for shape in input_shapes
    ]


def save_all_models(output_directory, version):
    """Save each model of ``MODELS[version]``, and the models "sequential" and "lambda", in ``output_directory``."""
    L, rng = import_layers(version), np.random.default_rng(1)
    for name, (build_outputs, shapes) in MODELS[version].items():
        inputs = [L.Input((1,), dtype=shape) if shape == VERTEX_COUNT_INPUT else L.Input(shape) for shape in shapes]
        model = L.Model(inputs, build_outputs(L, *inputs))
        save_model(output_directory / name, model, generate_samples(rng, name, shapes))

    samples = [rng.standard_normal((200, 4), np.float32)]
    layers = [L.Dense(8, "relu", name="fc1"), L.Dense(6, "tanh", name="fc2"), L.Dense(3, "softmax", name="out")]
    save_model(output_directory / "sequential", L.Sequential([L.Input((4,), name="x"), *layers]), samples)
    layers = [L.Dense(2, name="before"), L.Lambda(lambda x: x + 1, name="plus_one")]
    save_model(output_directory / "lambda", L.Sequential([L.Input((4,)), *layers]), samples)


if __name__ == "__main__":
    save_all_models(Path(sys.argv[1]), int(sys.argv[2]))
