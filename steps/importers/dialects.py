"""Normalizes equivalent ONNX dialects: QONNX's domain aliases, its channels-last operators, and opset 6."""

import onnx
from onnx import helper

from ..errors import Error

QONNX = "qonnx"
MIN_OPSET = 6
_STANDARD_DOMAINS = ("", "ai.onnx")
_QONNX_DOMAINS = ("finn", "finn.custom_op.general", "onnx.brevitas", "qonnx.custom_op.general")
_CHANNELS_LAST_DOMAINS = ("qonnx.custom_op.channels_last", "finn.custom_op.channels_last")
# Opset 7 removed these when it made broadcasting and inference mode implicit.
_OPSET_6_ATTRIBUTES = ("broadcast", "is_test", "consumed_inputs")


def normalize_dialects(model: onnx.ModelProto) -> None:
    """Rewrite ``model`` in place to use channels-first operators, opset 7 or later, and the domain ``QONNX``."""
    opset = max((entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS), default=0)
    max_opset = onnx.defs.onnx_opset_version()
    has_standard_nodes = any(node.domain in _STANDARD_DOMAINS for node in model.graph.node)
    if not MIN_OPSET <= opset <= max_opset and has_standard_nodes:
        raise Error(f"the model uses opset {opset}. Export it with an opset from {MIN_OPSET} to {max_opset}.")
    nodes = []
    for node in model.graph.node:
        if node.domain in _CHANNELS_LAST_DOMAINS or node.op_type == "MaxPoolNHWC":
            nodes += _convert_to_channels_first(node)
            continue
        if node.domain in _QONNX_DOMAINS:
            node.domain = QONNX
        elif node.domain in _STANDARD_DOMAINS:
            node.domain = ""
        if opset == 6:
            attributes = [attribute for attribute in node.attribute if attribute.name not in _OPSET_6_ATTRIBUTES]
            del node.attribute[:]
            node.attribute.extend(attributes)
        nodes.append(node)
    replacement = onnx.GraphProto(node=nodes)
    model.graph.ClearField("node")
    model.graph.MergeFrom(replacement)
    del model.opset_import[:]
    model.opset_import.extend([helper.make_opsetid("", min(max(opset, 7), max_opset)), helper.make_opsetid(QONNX, 1)])


def _convert_to_channels_first(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Return the standard operator for ``node`` between transposes, which streamlining eliminates."""
    if not (node.input and node.output):
        raise Error(
            f"node {node.name!r} has {len(node.input)} inputs and {len(node.output)} outputs; it needs 1 of each."
        )
    if node.op_type == "BatchNormalization":
        return _convert_batch_norm(node)
    spatial_rank = next((len(attribute.ints) for attribute in node.attribute if attribute.name == "kernel_shape"), 2)
    to_channels_first = [0, spatial_rank + 1, *range(1, spatial_rank + 1)]
    to_channels_last = [0, *range(2, spatial_rank + 2), 1]
    standard_node = helper.make_node(node.op_type.removesuffix("NHWC"), node.input, [f"{node.name}/result"], node.name)
    standard_node.attribute.extend(node.attribute)
    transposed_count = 2 if node.op_type == "Conv" else 1  # a Conv's weights are channels-last too
    input_transposes = []
    for index, input_name in enumerate(node.input[:transposed_count]):
        standard_node.input[index] = name = f"{node.name}/channels first {index}"
        input_transposes.append(helper.make_node("Transpose", [input_name], [name], name, perm=to_channels_first))
    output_transpose = helper.make_node(
        "Transpose", standard_node.output, node.output[:1], f"{node.name}/channels last", perm=to_channels_last
    )
    return [*input_transposes, standard_node, output_transpose]


def _convert_batch_norm(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Return nodes that apply ``node`` to its input flattened to [rows, channels], since the rank is not known here."""
    shape, rows, result = (f"{node.name}/{suffix}" for suffix in ("shape", "rows", "result"))
    standard_node = helper.make_node(node.op_type, [rows, *node.input[1:]], [result], node.name)
    standard_node.attribute.extend(node.attribute)
    return [
        helper.make_node("Shape", node.input[:1], [shape], shape),
        helper.make_node("Flatten", node.input[:1], [rows], rows, axis=-1),
        standard_node,
        helper.make_node("Reshape", [result, shape], node.output[:1], f"{node.name}/image"),
    ]
