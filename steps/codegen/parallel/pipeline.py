"""Schedules a logic graph into pipeline stages, and translates its nodes to Verilog statements."""

from collections.abc import Sequence
from typing import NamedTuple, assert_never

from ...ir.reachability import find_reachable
from ...ir.types import Integer
from ..verilog.module import Parameters
from .logic import LogicGraph, Node, count_dsps


class Assignment(NamedTuple):
    """A continuous assignment."""

    expression: str


class KernelInstance(NamedTuple):
    """An instance of a combinational kernel. Its output ``y`` drives the node's bits from ``shift`` upwards."""

    module: str
    parameters: Parameters
    inputs: dict[str, str]
    shift: int = 0
    low_bits: str = ""  # the expression for the bits below ``shift``


class CaseTable(NamedTuple):
    """A lookup table, as a case statement."""

    selector: str
    selector_bits: int
    entries: dict[int, int]


type Statement = Assignment | KernelInstance | CaseTable


def _assign_stages(nodes: Sequence[Node], max_delay: int) -> dict[Node, int]:
    """Return the stage of each of ``nodes`` in an ASAP schedule with at most ``max_delay`` per stage."""
    schedule: dict[Node, tuple[int, int]] = {}  # the stage, and the arrival time within it
    for node in nodes:
        stage, start_time = max((schedule[operand] for operand in node.operands), default=(0, 0))
        if start_time and node.delay and start_time + node.delay > max_delay:
            stage, start_time = stage + 1, 0
        schedule[node] = stage, start_time + node.delay
    return {node: stage for node, (stage, _) in schedule.items()}


class Pipeline:
    """The nodes that ``outputs`` depend on, in stages of at most ``max_delay``.

    ``input_bits`` has the element width of each input port.
    """

    def __init__(self, graph: LogicGraph, outputs: Sequence[Node], max_delay: int, input_bits: Sequence[int]) -> None:
        live_nodes = find_reachable(outputs, lambda node: node.operands)
        self.nodes = [node for node in graph.nodes.values() if node in live_nodes]
        self.stage_count = max(_assign_stages(self.nodes, max_delay).values()) + 1
        # Balance the stages: use the smallest delay that needs no additional stage.
        while max_delay > 1 and max(_assign_stages(self.nodes, max_delay - 1).values()) < self.stage_count:
            max_delay -= 1
        self._stages = _assign_stages(self.nodes, max_delay)
        self._names = {node: f"n{index}" for index, node in enumerate(self.nodes)}
        self._input_bits = input_bits
        self._last_use_stages = self._stages | dict.fromkeys(outputs, self.stage_count)
        for node in self.nodes:
            for operand in node.operands:
                self._last_use_stages[operand] = max(self._last_use_stages[operand], self._stages[node])

    def format_slice(self, node: Node, stage: int, width: int, start: int = 0) -> str:
        """Return the expression for ``width`` bits of ``node`` from bit ``start`` in ``stage``, extended as needed."""
        if node.is_constant:
            return f"{width}'d{(node.lo >> start) % (1 << width)}"
        name = f"{self._names[node]}_{stage}" if stage > self._stages[node] else self._names[node]
        slice_bits = min(max(node.bits - start, 0), width)
        selected = name if slice_bits == node.bits else f"{name}[{start + slice_bits - 1}:{start}]"
        if not (extension_bits := width - slice_bits):
            return selected
        extension = f"{{{extension_bits}{{{name}[{node.bits - 1}]}}}}" if node.lo < 0 else f"{extension_bits}'d0"
        return f"{{{extension}, {selected}}}" if slice_bits else extension

    def list_signals(self) -> list[tuple[str, int, Statement]]:
        """Return the name, width and driver of each combinational signal, in topological order."""
        return [(self._names[node], node.bits, self._lower_node(node)) for node in self.nodes if not node.is_constant]

    def list_registers(self) -> list[tuple[str, int, str]]:
        """Return the name, width and input of each pipeline register."""
        return [
            (self.format_slice(node, stage + 1, node.bits), node.bits, self.format_slice(node, stage, node.bits))
            for node in self.nodes
            if not node.is_constant
            for stage in range(self._stages[node], self._last_use_stages[node])
        ]

    def _lower_node(self, node: Node) -> Statement:
        def format_operand(index: int, width: int = node.bits, start: int = 0) -> str:
            return self.format_slice(node.operands[index], self._stages[node], width, start)

        signed_bits = [Integer(operand.lo, operand.hi).signed_bits for operand in node.operands]
        match node.opcode:
            case "constant":
                return Assignment(self.format_slice(node, 0, node.bits))
            case "input":
                port, lane = node.attribute
                return Assignment(f"in{port}_data[{lane * self._input_bits[port]}+:{node.bits}]")
            case "add":
                shift, subtract = node.attribute
                if (width := node.bits - shift) <= 0:
                    return Assignment(format_operand(0))
                low_bits, b = format_operand(0, shift) if shift else "", format_operand(1, width)
                if not node.delay:  # a concatenation
                    return Assignment(f"{{{b}, {low_bits}}}" if shift else b)
                carry = format_operand(2, 1) if len(node.operands) > 2 else "1'b0"
                inputs = {"a": format_operand(0, width, shift), "b": b, "carry": carry}
                return KernelInstance("bk_add", {"BITS": width, "SUBTRACT": int(subtract)}, inputs, shift, low_bits)
            case "invert":
                return Assignment(f"~{format_operand(0)}")
            case "shift_right":
                shift, ties_to_even = node.attribute
                if not ties_to_even:
                    return Assignment(format_operand(0, node.bits, shift))
                lowest_bit = f"{format_operand(0, 1, shift)} && |{format_operand(0, shift)}"
                if node.bits == 1:
                    return Assignment(lowest_bit)
                return Assignment(f"{{{format_operand(0, node.bits - 1, shift + 1)}, {lowest_bit}}}")
            case "mux":
                return Assignment(f"{format_operand(0, 1)} ? {format_operand(1)} : {format_operand(2)}")
            case "compare":
                (width,) = signed_bits
                parameters: Parameters = {"BITS": width, "BOUND": f"{width}'d{node.attribute % (1 << width)}"}
                return KernelInstance("bk_compare_constant", parameters, {"x": format_operand(0, width)})
            case "multiply":
                a_bits, b_bits = signed_bits
                parameters = {"A_BITS": a_bits, "B_BITS": b_bits, "BITS": node.bits, "USE_DSP": int(node.attribute)}
                inputs = {"a": format_operand(0, a_bits), "b": format_operand(1, b_bits)}
                return KernelInstance("bk_product", parameters, inputs)
            case "table":
                (index,) = node.operands
                entries = {x % (1 << index.bits): y % (1 << node.bits) for x, y in enumerate(node.attribute, index.lo)}
                return CaseTable(format_operand(0, index.bits), index.bits, entries)
            case _:
                assert_never(node.opcode)

    def estimate_resources(self) -> dict[str, int]:
        """Return the estimated LUTs, block RAMs and DSPs of the pipeline."""
        luts, dsps = 0.0, 0
        for node in self.nodes:
            operand_bits = [operand.bits for operand in node.operands]
            match node.opcode:
                case "add":
                    luts += max(node.bits - node.attribute[0], 0) if node.delay else 0
                case "multiply" if node.attribute:
                    dsps += count_dsps(*operand_bits)
                case "multiply":
                    luts += 2.6 * operand_bits[0] * operand_bits[1]
                case "table":
                    luts += node.bits * max(len(node.attribute) / 12, 1)
                case "mux":
                    luts += 0.45 * node.bits
                case "compare":
                    luts += operand_bits[0] / 6
                case "input" | "constant" | "invert" | "shift_right":
                    pass
                case _:
                    assert_never(node.opcode)
        return {"luts": round(luts), "brams": 0, "dsps": dsps}
