"""Simulates the core without a driver in Icarus, using only ports.json and the specification in docs/fpga.md."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import bitkiln
from bitkiln.ir.artifacts import NETWORK
from support.models import ModelBuilder, to_list

ROW_COUNT = 40
ROUNDING_FUNCTIONS = {
    "half_even": np.rint,
    "floor": np.floor,
    "half_up": lambda x: np.floor(x + 0.5),
    "sign": lambda x: np.where(x >= 0, 1, -1),
}


def read_ports():
    return json.loads(Path("artifacts/model/codegen/folding/ports.json").read_text())


def get_element_bits(port):
    lo, hi = port["type"]["lo"], port["type"]["hi"]
    sign_bits = 1 if lo < 0 else 0
    return 1 if port["type"].get("bipolar") else max(max(hi, -lo - 1).bit_length() + sign_bits, 1)


def get_tdata_bits(port):
    return -(-get_element_bits(port) * port["lanes"] // 8) * 8


def encode_beats(port, x):
    """Return the samples ``x`` as the beats of the input ``port``, one integer per beat."""
    values = (np.moveaxis(x, 1, -1) if port["channels_last"] else x).reshape(len(x), -1).astype(np.float64)
    scale, zero_point, offset = (
        np.resize(port[key], port["size"]) for key in ("scale", "zero_point", "rounding_offset")
    )
    codes = ROUNDING_FUNCTIONS[port["rounding"]](values / scale + zero_point - offset) + offset
    codes = np.clip(codes, port["type"]["lo"], port["type"]["hi"]).astype(np.int64)
    bits = get_element_bits(port)
    fields = (codes > 0).astype(int) if port["type"].get("bipolar") else codes % 2**bits
    return [
        sum(code << bits * lane for lane, code in enumerate(beat))
        for beat in fields.reshape(-1, port["lanes"]).tolist()
    ]


def decode_beats(port, beats):
    """Return the model output that ``beats`` from the output ``port`` encode."""
    bits = get_element_bits(port)
    codes = np.array([beat >> bits * lane & 2**bits - 1 for beat in beats for lane in range(port["lanes"])])
    if port["type"].get("bipolar"):
        codes = 2 * codes - 1
    elif port["type"]["lo"] < 0:
        codes -= codes >> bits - 1 << bits
    assert isinstance(port["scale"], int | float) and port["scale"] > 0
    values, shape = port["scale"] * (codes - port["zero_point"]), port["shape"]
    if port["postprocessing"] == "top1":
        values = values.reshape(-1, port["classes"]).argmax(1)
    elif port["postprocessing"]:
        scores = values.reshape(-1, port["classes"])
        exponentials = np.exp(scores - scores.max(1, keepdims=True))
        values = exponentials / exponentials.sum(1, keepdims=True)
    if port["channels_last"]:
        return np.moveaxis(values.reshape(-1, *shape[1:], shape[0]), -1, 1)
    return values.reshape(-1, *shape)


def simulate_core(find_executable, inputs):
    """Return the outputs of the generated core for ``inputs``. The testbench is independent of bitkiln's own."""
    ports, directory = read_ports(), Path("artifacts/model/codegen/verilog")
    lines = ["reg clk = 0, resetn = 0; always #1 clk = !clk; initial #20 resetn = 1;"]
    connections, end_conditions = [], []
    for index, (port, x) in enumerate(zip(ports["inputs"], inputs, strict=True)):
        beats, bits, name = encode_beats(port, x), get_tdata_bits(port), f"s{index}"
        (directory / f"{name}.txt").write_text("".join(f"{beat:x}\n" for beat in beats))
        lines += [
            f"reg [{bits - 1}:0] {name}[0:{len(beats)}];",
            f'initial $readmemh("{name}.txt", {name}, 0, {len(beats) - 1});',
            f"integer {name}_count = 0; wire {name}_ready; wire {name}_valid = resetn && {name}_count < {len(beats)};",
            f"always @(posedge clk) if ({name}_valid && {name}_ready) {name}_count <= {name}_count + 1;",
        ]
        connections += [
            f".{name}_axis_tdata({name}[{name}_count])",
            f".{name}_axis_tvalid({name}_valid), .{name}_axis_tready({name}_ready)",
        ]
        end_conditions.append(f"{name}_count == {len(beats)}")
    for index, port in enumerate(ports["outputs"]):
        bits, name = get_tdata_bits(port), f"m{index}"
        lines += [
            f"wire [{bits - 1}:0] {name}; wire {name}_valid; integer {name}_count = 0;",
            f'always @(posedge clk) if (resetn && {name}_valid) $display("{name} %h", {name});',
            f"always @(posedge clk) if (resetn && {name}_valid) {name}_count <= {name}_count + 1;",
        ]
        connections.append(f".{name}_axis_tdata({name}), .{name}_axis_tvalid({name}_valid), .{name}_axis_tready(1'b1)")
        end_conditions.append(f"{name}_count == {len(inputs[0]) * port['size'] // port['lanes']}")
    lines += [
        f"bitkiln_core core(.aclk(clk), .aresetn(resetn), {', '.join(connections)});",
        f'always @(posedge clk) if ({" && ".join(end_conditions)}) begin $display("finished"); $finish; end',
        "initial #400000 $finish;",
    ]
    (directory / "user.v").write_text("\n".join(["module user;", *lines, "endmodule"]))
    subprocess.run([find_executable("iverilog"), "-s", "user", "core.v", "user.v"], cwd=directory, check=True)
    simulation = subprocess.run([find_executable("vvp"), "a.out"], cwd=directory, capture_output=True, text=True)
    output_lines = simulation.stdout.splitlines()
    assert "finished" in output_lines
    return [
        decode_beats(port, [int(line.split()[1], 16) for line in output_lines if line.startswith(f"m{index} ")])
        for index, port in enumerate(ports["outputs"])
    ]


def add_quantized_dense(net, x, scale=0.125):
    return net.add_node("MatMul", x, net.add_quant(net.draw_normal(x.shape[1], 5, scale=0.4), scale, 4, narrow=True))


def add_quantized_input(net, *shape):
    return net.add_quant(net.add_input(net.draw_normal(ROW_COUNT, *shape)), 0.25, 4)


def build_final_bias(net):
    logits = net.add_node("Add", add_quantized_dense(net, add_quantized_input(net, 6)), net.draw_normal(5))
    return [net.add_node("Softmax", logits), logits, net.add_node("ArgMax", logits, axis=1)], {}


def build_channel_scales(net):
    sums = add_quantized_dense(net, add_quantized_input(net, 6), np.float32([0.1, 0.2, 0.07, 0.13, 0.3]))
    return [net.add_node("Relu", net.add_batch_norm(sums)), net.add_node("Add", sums, 1000.0)], {}


def build_wide_sums(net):
    counts = net.add_node("Cast", net.add_input(net.rng.integers(0, 9, (ROW_COUNT, 5), np.int32)), to=1)
    sums = add_quantized_dense(net, net.add_quant(net.add_input(net.draw_normal(ROW_COUNT, 6)), 0.25, 24))
    return [
        net.add_node("Add", counts, net.draw_normal(5)),
        net.add_batch_norm(counts),
        net.add_node("Add", sums, net.draw_normal(5)),
    ], {}


def build_final_sigmoid(net):
    logits = net.add_node("Add", add_quantized_dense(net, add_quantized_input(net, 6)), net.draw_normal(5))
    return [net.add_node("Sigmoid", logits)], {}


def build_concatenated_outputs(net):
    x = add_quantized_input(net, 6)
    first = net.add_node("Relu", add_quantized_dense(net, x))
    second = net.add_node("Mul", add_quantized_dense(net, x), -0.3)
    return [net.add_node("Pad", net.add_node("Concat", first, second, axis=1), [0, 1, 0, 0], 0.7)], {}


def build_leading_batch_norm(net):
    x = net.add_batch_norm(net.add_input(net.draw_normal(ROW_COUNT, 4) * [1, 30, 0.5, 4]), gain=[3, -1, 2, 0.5])
    return [add_quantized_dense(net, net.add_quant(x, 0.25, 5))], {}


def build_clamped_and_bipolar_inputs(net):
    relu_codes = net.add_quant(
        net.add_node("Relu", net.add_input(net.draw_normal(ROW_COUNT, 6))), 0.25, 4, zero_point=1
    )
    signs = net.add_node("BipolarQuant", net.add_node("Sub", net.add_input(net.draw_normal(ROW_COUNT, 6)), 0.3), 1.0)
    counts = net.add_node(
        "MultiThreshold", net.add_input(net.draw_normal(ROW_COUNT, 6)), [[-0.5, 0.0, 0.5]], out_dtype="UINT2"
    )
    return [add_quantized_dense(net, x) for x in (relu_codes, signs, counts)], {}


def build_sliced_padded_and_unused_inputs(net):
    net.add_input(net.draw_normal(ROW_COUNT, 3))
    x = net.add_input(net.draw_normal(ROW_COUNT, 8))
    sliced, padded = net.add_node("Slice", x, [0], [3], [1]), net.add_node("Pad", x, [0, 1, 0, 1], 0.6)
    return [add_quantized_dense(net, net.add_quant(part, 0.25, 4)) for part in (padded, sliced)], {}


def build_image(net):
    x = add_quantized_input(net, 2, 3, 4)
    y = net.add_node("Conv", x, net.add_quant(net.draw_normal(3, 2, 2, 2), 0.5, 3), net.draw_normal(3))
    return [y, net.add_node("Flatten", net.add_node("MaxPool", x, kernel_shape=[2, 2])), x], {}


def build_mask_and_input_fanout(net):
    x = net.add_input(net.draw_normal(ROW_COUNT, 4, 3))
    mask = net.add_input(net.rng.integers(0, 2, (ROW_COUNT, 4, 1)) * 1.0)
    pooled = net.add_node("ReduceSum", net.add_node("Mul", x, mask), [1], keepdims=0)
    dense = net.add_node("MatMul", net.add_node("Transpose", x, perm=[0, 2, 1]), net.draw_normal(4, 2))
    return [pooled, dense, net.add_node("Identity", mask)], {"data": net.save_data()}


def build_float_batch_norm(net):
    x = net.add_input(net.draw_normal(ROW_COUNT, 3) * [1e4, 1, 1e-3])
    normalized = net.add_node("Mul", net.add_node("Sub", x, [5.0, 0, 0]), [1e-4, 1, 1e3])
    return [net.add_node("MatMul", normalized, net.draw_normal(3, 2))], {"data": net.save_data()}


def build_declared_input(net):
    x = net.add_input(np.rint(net.draw_normal(ROW_COUNT, 4) * 16) / 16, "x")
    y = net.add_node("MatMul", net.add_batch_norm(x), net.draw_normal(4, 2))
    return [y], {"data": net.save_data(), "inputs": {"x": "ap_fixed<10,6,AP_RND,AP_SAT>"}}


NETWORK_BUILDERS = [function for name, function in list(globals().items()) if name.startswith("build_")]


def assert_close(actual, outputs, settings):
    for values, expected in zip(actual, outputs, strict=True):
        tolerance = (2e-3 if "data" in settings else 1e-4) * np.ptp(expected.value)
        np.testing.assert_allclose(values, expected.value, rtol=0, atol=tolerance)


@pytest.mark.parametrize("io", ["stream", pytest.param("parallel", marks=pytest.mark.slow)])
@pytest.mark.parametrize("build_network", NETWORK_BUILDERS)
def test_core_without_driver_computes_the_model(build_network, io, find_executable):
    net = ModelBuilder()
    outputs, settings = build_network(net)
    design = bitkiln.build(net.to_model(*outputs), board="ulx3s-85f", io=io, **settings)
    assert_close(to_list(design.predict(net.input_values)), outputs, settings)
    design.make("codegen")
    ports = read_ports()
    assert [port["name"] for port in ports["inputs"]] == [x.name for x in net.inputs]
    assert [port["name"] for port in ports["outputs"]] == [y.name for y in outputs]
    assert_close(simulate_core(find_executable, net.input_values), outputs, settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build_network", [build_final_bias, build_final_sigmoid, build_sliced_padded_and_unused_inputs]
)
@pytest.mark.parametrize(("board", "engine"), [("zcu104", "hls"), ("ulx3s-85f", "netlist"), ("mps2-an386", "firmware")])
def test_other_engines_equal_csim(build_network, board, engine):
    net = ModelBuilder()
    outputs, _ = build_network(net)
    design = bitkiln.build(net.to_model(*outputs), board=board, bits=16)
    for actual, expected in zip(
        to_list(design.predict(net.input_values, engine)), to_list(design.predict(net.input_values)), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


def test_output_channels_with_small_scales_keep_their_precision():
    net = ModelBuilder()
    y = net.add_node("Mul", add_quantized_dense(net, add_quantized_input(net, 6)), [2e4, 1, 0.05, -3e-2, 7e-4])
    error = bitkiln.build(net.to_model(y), board="ulx3s-85f").predict(net.input_values) - y.value
    assert (np.abs(error).max(0) < 1e-3 * np.ptp(y.value, axis=0)).all()


def test_clamp_narrower_than_one_accumulator_lsb_is_accurate():
    net = ModelBuilder()
    sums = net.add_node("Mul", add_quantized_dense(net, add_quantized_input(net, 6)), 1e3)
    net.build_and_compare(
        net.add_node("Clip", net.add_node("Add", sums, net.draw_normal(5)), -1.0, 1.0),
        relative_tolerance=1e-4,
        board="ulx3s-85f",
    )


def test_port_has_the_declared_input_format():
    net = ModelBuilder()
    outputs, settings = build_declared_input(net)
    bitkiln.build(net.to_model(*outputs), board="zcu104", **settings).make("codegen")
    (port,) = read_ports()["inputs"]
    assert (port["type"]["lo"], port["type"]["hi"]) == (-512, 511)
    assert (port["scale"], port["zero_point"], port["rounding"]) == (1 / 16, 0, "half_up")


def test_new_port_scales_change_no_verilog():
    cores, scales = [], []
    for factor in (1, 64):
        net = ModelBuilder()
        y = net.add_node("MatMul", net.add_input(net.draw_normal(ROW_COUNT, 3) * factor), net.draw_normal(3, 2))
        design = bitkiln.build(net.to_model(y), board="ulx3s-85f", data=net.save_data())
        design.make("codegen")
        cores.append(Path("artifacts/model/codegen/verilog/core.v").read_bytes())
        scales.append(read_ports()["inputs"][0]["scale"])
    assert cores[0] == cores[1] and scales[1] == 64 * scales[0]
    assert {step["status"] for step in design.steps if step["step"].endswith((":circuit", "/shell"))} == {"up-to-date"}


def test_version_1_network_keeps_its_ports():
    """In a driver of that version, an input that is read in two layouts has two ports."""
    port, tensor = {"shape": [2], "dtype": "int8"}, {"size": 2, "type": {"type": "Integer", "lo": -128, "hi": 127}}
    nodes = [("Rearrange", [0], 1, "before"), ("Binary", [1, 0], 2, "core"), ("Map", [0], 3, "core")]
    nodes.append(("Rearrange", [3, 2], 4, "after"))
    document = {
        "inputs": [port | {"name": "x", "tensor": 0}],
        "outputs": [port | {"name": "y", "tensor": 4}],
        "tensors": [tensor] * 5,
        "nodes": [
            dict(zip(("kind", "inputs", "output", "place"), node, strict=True), name="n", slug="n") for node in nodes
        ],
    }
    network = NETWORK.decode(json.dumps(document).encode())
    assert (network.get_core_inputs(), network.get_core_outputs()) == ([0, 1], [2, 3])
