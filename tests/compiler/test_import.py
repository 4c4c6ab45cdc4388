"""Imports the ONNX variants that exporters write, and rejects unsupported or corrupt models."""

import os
import random
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import bitkiln
from bitkiln.importers.model import MAX_NODES, import_model
from bitkiln.streamline.stage import streamline_model
from support.models import ModelBuilder, create_mlp, create_mlp_model
from support.random_graphs import RandomGraph, get_seeds


@pytest.mark.parametrize("domain", ["finn", "onnx.brevitas", "finn.custom_op.general"])
def test_unsorted_unnamed_and_dead_nodes_are_canonicalized(domain):
    builder, output = create_mlp()
    model = builder.to_model(output, batch=1)
    nodes = list(model.graph.node)
    for node in nodes:
        node.name, node.domain = "", domain if node.domain else ""
    del model.graph.node[:], model.opset_import[1:]
    model.graph.node.extend([*reversed(nodes), helper.make_node("UnknownOp", ["in0"], ["unused"])])
    model.graph.input.extend(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims) for tensor in model.graph.initializer
    )
    design = bitkiln.build(model)
    np.testing.assert_array_equal(design.predict(builder.input_values), output.value)
    assert design.network.nodes[-1].name == "MatMul_0"


@pytest.mark.parametrize("opset", [7, 9, 11, 13, 18, onnx.defs.onnx_opset_version()])
def test_supported_opsets_are_imported(opset):
    builder = ModelBuilder(opset=min(opset, 22))
    x = builder.add_node(
        "Conv", builder.add_input(builder.draw_normal(3, 2, 5)), builder.draw_normal(4, 2, 3), pads=[2, 0]
    )
    x = builder.add_node("Clip", x, -1.0, 2.0) if opset >= 11 else builder.add_node("Clip", x, min=-1.0, max=2.0)
    x = builder.add_node("Softmax", builder.add_batch_norm(x), axis=1)  # over two axes before opset 13
    builder.opset = opset
    builder.build_and_compare(x, relative_tolerance=1e-5)


@pytest.mark.parametrize("batch", [6, 789444])
def test_fixed_batch_size_in_reshape_becomes_dynamic(batch):
    builder = ModelBuilder()
    y = builder.add_node(
        "MatMul",
        builder.add_node("Reshape", builder.add_input(builder.draw_normal(6, 2, 3)), [6, 6]),
        builder.draw_normal(6, 2),
    )
    model = builder.to_model(y, batch=batch)
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.array([batch, 6]), "constant0"))
    np.testing.assert_allclose(bitkiln.build(model).predict(builder.input_values[0][:5]), y.value[:5], atol=1e-5)


def test_channels_last_operators_are_converted():
    builder = ModelBuilder()
    x, weights = builder.add_input(builder.draw_normal(3, 2, 6, 5)), builder.draw_normal(4, 2, 3, 3)
    y = builder.add_node(
        "MaxPool",
        builder.add_batch_norm(builder.add_node("Conv", x, weights, kernel_shape=[3, 3])),
        kernel_shape=[2, 2],
    )
    model = builder.to_model(y, batch=1)
    for node in model.graph.node:
        node.domain = "qonnx.custom_op.channels_last"
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(weights.transpose(0, 2, 3, 1), "constant0"))
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("in0", onnx.TensorProto.FLOAT, [1, 6, 5, 2]))
    actual = bitkiln.build(model).predict(x.value.transpose(0, 2, 3, 1))
    np.testing.assert_allclose(actual.transpose(0, 3, 1, 2), y.value, atol=1e-4)


def test_finn_datatype_annotations_give_an_integer_network():
    builder = ModelBuilder()
    y = builder.add_node("MatMul", builder.add_input(np.arange(8.0).reshape(2, 4)), np.sign(builder.draw_normal(4, 3)))
    model = builder.to_model(y)
    for name, datatype in (("in0", "UINT3"), ("constant0", "BIPOLAR")):
        model.graph.quantization_annotation.add(tensor_name=name).quant_parameter_tensor_names.add(
            key="finn_datatype", value=datatype
        )
    design = bitkiln.build(model, board="icebreaker")
    np.testing.assert_array_equal(design.predict(builder.input_values), y.value)
    with pytest.raises(bitkiln.Error, match="integers from 0 to 7"):
        design.predict([[8, 0, 0, 0]])


def save_with_external_data(model, location="weights.data"):
    Path("models").mkdir(exist_ok=True)
    Path("models", location).unlink(missing_ok=True)
    onnx.save(model, "models/net.onnx", save_as_external_data=True, location=location, size_threshold=100)


def test_external_data_changes_trigger_a_rebuild():
    for seeds in ((0, 0, 0), (3, 0, 0)):
        builder, output = create_mlp(seeds)
        save_with_external_data(builder.to_model(output))
        np.testing.assert_array_equal(bitkiln.build("models/net.onnx").predict(builder.input_values), output.value)
    os.truncate("models/weights.data", 50)
    with pytest.raises(bitkiln.Error, match=r"out of the bounds of weights\.data"):
        bitkiln.build("models/net.onnx")


def replace_with_symlink(path, target):
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    Path(path).rename(target)
    Path(path).symlink_to(os.path.relpath(target, Path(path).parent))


@pytest.mark.parametrize(
    "targets",
    [
        pytest.param({"net.onnx": "blobs/1", "weights.data": "blobs/2"}, id="Hugging Face"),
        pytest.param({"net.onnx": "objects/a/1/1", "weights.data": "objects/b/2/2"}, id="git-annex"),
        pytest.param({"net.onnx": "cache/1"}, id="only the model"),
        pytest.param({}, id="regular files"),
    ],
)
def test_external_data_of_symlinked_model_is_resolved(targets):
    builder, output = create_mlp()
    save_with_external_data(builder.to_model(output))
    for name, target in targets.items():
        replace_with_symlink(f"models/{name}", target)
    Path("latest.onnx").symlink_to("models/net.onnx")
    Path("weights.data").write_bytes(b"of an earlier export")
    for path in "models/net.onnx", "latest.onnx":
        np.testing.assert_array_equal(bitkiln.build(path).predict(builder.input_values), output.value)


@pytest.mark.parametrize(
    ("location", "is_symlinked"),
    [("link.data", False), *product(["../outside.data", "a/../../outside.data", "ABSOLUTE"], [False, True])],
)
def test_external_data_outside_the_model_directory_is_rejected(location, is_symlinked):
    save_with_external_data(create_mlp_model())
    outside = Path("models/weights.data").rename("outside.data").absolute()
    Path("models/link.data").symlink_to(outside)
    model = onnx.load("models/net.onnx", load_external_data=False)
    for entry in (
        entry for tensor in model.graph.initializer for entry in tensor.external_data if entry.key == "location"
    ):
        entry.value = location.replace("ABSOLUTE", str(outside))
    Path("models/net.onnx").write_bytes(model.SerializeToString())
    if is_symlinked:
        replace_with_symlink("models/net.onnx", "blobs/1")
    with pytest.raises(bitkiln.Error, match="outside the model's directory"):
        bitkiln.build("models/net.onnx")


def create_single_node_model(op_type, *constants, shape=("batch", 4), **attributes):
    initializers = [numpy_helper.from_array(np.asarray(value), f"c{index}") for index, value in enumerate(constants)]
    node = helper.make_node(
        op_type, ["x", *(tensor.name for tensor in initializers)], ["y"], "invalid_node", **attributes
    )
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
    graph = helper.make_graph([node], "single_node", [x], [helper.make_empty_tensor_value_info("y")], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (create_single_node_model("Hardmax"), r"'invalid_node' \(Hardmax\): this operator is not supported"),
        (create_single_node_model("Relu", slope=3), r"'invalid_node' \(Relu\): slope=3 is not supported"),
        (create_single_node_model("MatMul", np.full((4, 2), np.nan, np.float32)), "'invalid_node'.*NaN"),
        (create_single_node_model("Add", np.float32([np.inf])), "'invalid_node'.*infinite"),
        (create_single_node_model("MatMul", np.ones((5, 2), np.float32)), "'invalid_node'.*does not fit"),
        (create_single_node_model("Relu", shape=(1, "time")), "axis 1 of input 'x' has no fixed size"),
        (create_single_node_model("Relu", shape=(1, 2**14, 2**14)), "the limit is 67,108,864"),
        (create_single_node_model("Tile", [1, 2**40]), "'invalid_node'.*the limit is 67,108,864"),
        (create_single_node_model("Softmax", axis=0), "mixes the samples of a batch"),
        (create_single_node_model("ReduceSum", [0]), "axis 0 is not the batch"),
        (create_single_node_model("Transpose"), "axis 0 is not the batch"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_models_are_rejected(model, message):
    with pytest.raises(bitkiln.Error, match=message):
        bitkiln.build(model)


def test_oversized_and_truncated_models_are_rejected():
    with Path("huge.onnx").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(bitkiln.Error, match=r"huge\.onnx is larger than the limit"):
        bitkiln.build("huge.onnx")
    model = create_single_node_model("Relu")
    model.graph.node.extend([model.graph.node[0]] * MAX_NODES)
    with pytest.raises(bitkiln.Error, match="50,001 nodes"):
        bitkiln.build(model)
    Path("truncated.onnx").write_bytes(create_mlp_model().SerializeToString()[:500])
    with pytest.raises(
        bitkiln.Error, match=r"truncated\.onnx: the file \(500 bytes\) is not a valid ONNX, TFLite or Keras model"
    ):
        bitkiln.build("truncated.onnx")


EXTREME_INTEGERS = (0, -1, 1, 2, 3, -7, 2**20, 2**31, 2**62, -(2**63))
EXTREME_FLOATS = (*EXTREME_INTEGERS, np.nan, np.inf, 1e-40)


def mutate_model(model, rng):
    """Return the bytes of ``model`` with one random change to a node, a constant, an input shape or the bytes."""
    graph = model.graph
    node, tensor = rng.choice(graph.node), rng.choice(graph.initializer)
    match rng.randrange(9):
        case 0:
            node.op_type = rng.choice(
                [*(other.op_type for other in graph.node), "Pad", "Split", "Resize", "Expand", "Cast", "TopK"]
            )
        case 1:
            node.input[rng.randrange(len(node.input))] = rng.choice(["", tensor.name, *rng.choice(graph.node).output])
        case 2:
            del rng.choice([node.input, node.output, node.attribute, tensor.dims])[-1:]
        case 3 | 4 if node.attribute:
            attribute = rng.choice(node.attribute)
            attribute.i = rng.choice(EXTREME_INTEGERS)
            attribute.ints[:] = [rng.choice([value, value, rng.choice(EXTREME_INTEGERS)]) for value in attribute.ints]
        case 5:
            array = numpy_helper.to_array(tensor).copy()
            array.flat[0] = rng.choice(EXTREME_FLOATS if array.dtype.kind == "f" else EXTREME_INTEGERS)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        case 6:
            rng.choice(graph.input[0].type.tensor_type.shape.dim).dim_value = rng.choice(
                EXTREME_INTEGERS[:6] + EXTREME_INTEGERS[7:]
            )
        case _:
            content = bytearray(model.SerializeToString())
            for _ in range(rng.randrange(1, 4)):
                content[rng.randrange(len(content))] = rng.randrange(256)
            return bytes(content)
    return model.SerializeToString()


@pytest.mark.parametrize("seed", get_seeds(12))
def test_mutated_models_raise_only_bitkiln_error(seed):
    graph, rng, outcomes = RandomGraph(seed, quantized=seed % 2 == 0, row_count=2), random.Random(seed), set()
    for iteration in range(150):
        content = mutate_model(graph.to_model(*graph.outputs), rng)
        try:
            streamline_model(import_model({"model": content}, []), None, [], {})
            if iteration % 25 == 0:
                Path("mutant.onnx").write_bytes(content)
                bitkiln.build("mutant.onnx")
            outcomes.add("built")
        except bitkiln.Error:
            outcomes.add("rejected")
    assert outcomes == {"built", "rejected"}
