"""The synthesized core as a list of gates, for templates/cpp/gates.cpp.j2 to interpret.

Compiling a netlist to C++ takes minutes from a few thousand LUTs on. Each cell's behaviour still comes
from Yosys's own models.
"""

import json
from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np

from ..engine.files import Files
from ..engine.sandbox import create_sandbox
from ..errors import Error
from ..hardware.artifacts import BRAM_TAGS, NETLIST, read_tagged_contents
from ..targets.family import OpenFamily
from ..tools.jinja import render_template
from ..tools.yowasp import run_yosys
from .artifacts import CELLS_TEMPLATE, GATE_LIST

# A gate's output is bit A + 2 B + 4 S of its truth table.
TRUTH_TABLES = {"$_NOT_": 0x55, "$_AND_": 0x88, "$_OR_": 0xEE, "$_XOR_": 0x66, "$_XNOR_": 0x99, "$_MUX_": 0xCA}
GATES, MULTIPLY, READ, WRITE, REGISTERS, END = range(6)
Nets = Sequence[int]  # Yosys numbers them from 2, which leaves 0 and 1 for the constants


class Operation(NamedTuple):
    """One instruction of the interpreter, with the operand nets ``a`` and ``b`` and the result nets ``y``."""

    opcode: int
    parameters: Sequence[int]
    a: Nets
    b: Nets
    y: Nets


def lower_to_gates(files: Files, family: OpenFamily) -> Files:
    """Return the linked core as a gate list. Its block RAMs have the same contents as the bitstream's."""
    modules = NETLIST.read(files)["modules"]
    del modules["top"]
    for (_, cell_name, instance), contents in zip(BRAM_TAGS.read(files), read_tagged_contents(files), strict=True):
        cell = modules[instance]["cells"][cell_name]
        family.bram_formats[cell["type"]].write_contents(cell, int(contents, 16))
    sources = NETLIST.write({"modules": modules}) | {"cells.v": render_template(files.get(CELLS_TEMPLATE, b""))}
    with create_sandbox(sources) as sandbox:
        run_yosys(
            sandbox,
            f"read_json {NETLIST.name}; read_verilog -defer -overwrite {family.simulation_models} cells.v",
            "hierarchy -check -top bitkiln_core",
            "proc; flatten -noscopeinfo; setattr -unset src -unset hdlname; opt -fast -purge -fine -nodffe -nosdff",
            "wreduce -memx; memory_collect; techmap t:$mul t:$mem_v2 %u %n; dffunmap",
            "opt_expr -mux_bool -fine; opt_merge; setattr -unset src; rename -hide; opt_clean -purge",
            "json -o gates.json bitkiln_core",
        )
        core = json.loads(sandbox.read_file("gates.json"))["modules"]["bitkiln_core"]
    return GATE_LIST.write(_encode_gates(core))


def _encode_gates(core: dict[str, Any]) -> bytes:
    """Return length-prefixed lists of uint32: initial values, combinational operations, clocked ones, then ports."""
    ports = {name: _decode_nets(port["bits"]) for name, port in core["ports"].items()}
    values = [0, 1] + [0] * max(net for wire in core["netnames"].values() for net in _decode_nets(wire["bits"]))
    for wire in core["netnames"].values():
        for net, digit in zip(_decode_nets(wire["bits"]), reversed(wire["attributes"].get("init", "")), strict=False):
            values[net] |= net > 1 and digit == "1"
    operations = [op for cell in core["cells"].values() for op in _lower_cell(cell, ports["aclk"], values)]
    logic = [operation for operation in operations if operation.opcode < WRITE]
    drivers = {net: index for index, operation in enumerate(logic) for net in operation.y}
    dependencies = {index: [drivers[net] for net in (*op.a, *op.b) if net in drivers] for index, op in enumerate(logic)}
    ordered = [logic[index] for index in TopologicalSorter(dependencies).static_order()]
    ordered += [op for opcode in (WRITE, REGISTERS) for op in operations if op.opcode == opcode]

    lists: list[Sequence[int]] = [values]
    for operation in _merge_operations(ordered):
        lists += [[operation.opcode, *operation.parameters], *operation[2:]]
    lists += [[END], *(item for name, nets in ports.items() for item in (list(name.encode()), nets))]
    return np.concatenate([np.array([len(numbers), *numbers], "<u4") for numbers in lists]).tobytes()


def _decode_nets(bits: Sequence[int | str]) -> list[int]:
    return [bit if isinstance(bit, int) else int(bit == "1") for bit in bits]


def _lower_cell(cell: dict[str, Any], clock: Nets, values: list[int]) -> Iterator[Operation]:
    """Yield the operations of ``cell``. A memory's initial bits are appended to ``values``."""
    cell_type, pins = cell["type"], {name: _decode_nets(bits) for name, bits in cell["connections"].items()}

    def get_parameter(name: str) -> int:
        return int(cell["parameters"][name], 2)

    if cell_type in TRUTH_TABLES:
        yield Operation(GATES, [TRUTH_TABLES[cell_type]], [pins.get(pin, [0])[0] for pin in "ABS"], [], pins["Y"])
    elif cell_type == "$_DFF_P_" and pins["C"] == clock:
        yield Operation(REGISTERS, [], pins["D"], [], pins["Q"])
    elif cell_type == "$mul" and (width := len(pins["Y"])) <= 64:
        a, b = ((pins[pin] + [pins[pin][-1] if get_parameter(f"{pin}_SIGNED") else 0] * width)[:width] for pin in "AB")
        yield Operation(MULTIPLY, [], a, b, pins["Y"])
    elif cell_type == "$mem_v2" and not get_parameter("RD_CLK_ENABLE") and not get_parameter("OFFSET"):
        location, width, address_bits = (
            [len(values), get_parameter("SIZE")],
            get_parameter("WIDTH"),
            get_parameter("ABITS"),
        )
        values += [digit == "1" for digit in reversed(cell["parameters"]["INIT"])]

        def get_port_nets(pin: str, port: int, size: int) -> Nets:
            return pins[pin][port * size : (port + 1) * size]

        for port in range(get_parameter("RD_PORTS")):
            yield Operation(
                READ, location, get_port_nets("RD_ADDR", port, address_bits), [], get_port_nets("RD_DATA", port, width)
            )
        for port in range(get_parameter("WR_PORTS")):
            if get_port_nets("WR_CLK", port, 1) == clock:
                enables, data = (get_port_nets(pin, port, width) for pin in ("WR_EN", "WR_DATA"))
                yield Operation(WRITE, location, get_port_nets("WR_ADDR", port, address_bits), enables, data)
            elif get_port_nets("WR_CLK", port, 1)[0] > 1:
                raise Error(f"internal error: write port {port} of a memory in the netlist is not clocked by aclk.")
    else:
        raise Error(f"internal error: the netlist has a cell of type {cell_type}, which cannot be simulated.")


def _merge_operations(operations: Sequence[Operation]) -> Iterator[Operation]:
    """Merge each run of consecutive gates, and of registers, into one operation."""
    for opcode, group in groupby(operations, key=lambda operation: operation.opcode):
        if opcode in (GATES, REGISTERS):
            yield Operation(opcode, *(list(chain(*lists)) for lists in list(zip(*group, strict=True))[1:]))
        else:
            yield from group
