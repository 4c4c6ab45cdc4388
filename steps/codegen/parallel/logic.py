"""A graph of operations on scalar integers, with range analysis and a delay model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal

from ...hardware.compute_units import MIN_DSP_OPERAND_BITS
from ...ir.types import Integer

type Opcode = Literal["input", "constant", "add", "invert", "shift_right", "compare", "mux", "multiply", "table"]
type Coefficient = int | Fraction
type LinearForm = dict[Node, Coefficient]

ADDER_DELAY = 10  # a carry chain with its routing; all other delays are relative to it
DELAYS = {"add": ADDER_DELAY, "compare": 4, "mux": 4, "multiply": 3 * ADDER_DELAY, "table": ADDER_DELAY}
DSP_OPERAND_BITS = 16  # the narrowest DSP of all supported families


@dataclass(eq=False)
class Node:
    """An operation whose result is proven to be in [lo, hi]."""

    opcode: Opcode
    lo: int
    hi: int
    operands: tuple[Node, ...] = ()
    attribute: Any = None  # the constant parameters of the opcode, as LogicGraph's methods set them
    delay: int = 0
    # A sum as a linear combination of nodes that are not sums, so that terms that cancel narrow its range.
    linear_form: LinearForm = field(default_factory=dict)

    @cached_property
    def arrival_time(self) -> int:
        return self.delay + max((operand.arrival_time for operand in self.operands), default=0)

    @cached_property
    def bits(self) -> int:
        return Integer(self.lo, self.hi).bits

    @property
    def is_constant(self) -> bool:
        return self.lo == self.hi


class LogicGraph:
    """Creates nodes, with value numbering and constant folding."""

    def __init__(self, dsp_count: int) -> None:
        self.nodes: dict[object, Node] = {}  # in topological order
        self._free_dsp_count = dsp_count

    def _intern_node(
        self, opcode: Opcode, lo: int, hi: int, operands: tuple[Node, ...] = (), attribute: Any = None, **fields: Any
    ) -> Node:
        key = ("constant", lo) if lo == hi else (opcode, operands, attribute, lo, hi)
        if key not in self.nodes:
            fields.setdefault("delay", DELAYS.get(opcode, 0))
            node = Node("constant", lo, hi) if lo == hi else Node(opcode, lo, hi, operands, attribute, **fields)
            _ = node.arrival_time  # cached now, so that a long path causes no deep recursion later
            self.nodes[key] = node
        return self.nodes[key]

    def create_constant(self, value: int) -> Node:
        """Return the node of the constant ``value``."""
        return self._intern_node("constant", value, value)

    def create_input(self, port: int, lane: int, element_type: Integer) -> Node:
        """Return the element in ``lane`` of input ``port``. A bipolar element is its bit, 0 or 1."""
        lo, hi = (0, 1) if element_type.bipolar else (element_type.lo, element_type.hi)
        return self._intern_node("input", lo, hi, (), (port, lane))

    def create_adder(self, low: Node, high: Node, shift: int, subtract: bool, carry: Node | None = None) -> Node:
        """Return ``low + (high + carry) * 2**shift``, with ``high`` negated if ``subtract``.

        The low ``shift`` bits bypass the adder.
        """
        operands = (low, high, carry) if carry else (low, high)
        form = combine_linear_forms(zip(operands, (1, (-1 if subtract else 1) << shift, 1 << shift), strict=False))
        delay = 0 if is_concatenation(low, shift, subtract) and not carry else ADDER_DELAY
        lo, hi = compute_linear_range(form)
        return self._intern_node("add", lo, hi, operands, (shift, subtract), linear_form=form, delay=delay)

    def split_lowest_bit(self, x: Node) -> tuple[Node, Node]:
        """Return ``x & 1`` and ``x >> 1``."""
        bit = self.extract_low_bits(x, 1)
        form = combine_linear_forms([(x, Fraction(1, 2)), (bit, Fraction(-1, 2))])
        return bit, self._intern_node("shift_right", x.lo >> 1, x.hi >> 1, (x,), (1, False), linear_form=form)

    def create_inverter(self, x: Node) -> Node:
        """Return ``~x``."""
        return self._intern_node("invert", ~x.hi, ~x.lo, (x,))

    def create_right_shift(self, x: Node, shift: int, ties_to_even: bool = False) -> Node:
        """Return ``x >> shift``. With ``ties_to_even``, an odd result is decremented if the discarded bits are zero."""
        if not shift:
            return x
        lo = x.lo >> shift
        if ties_to_even and lo % 2 == 1 and x.lo % (1 << shift) == 0:
            lo -= 1
        return self._intern_node("shift_right", lo, x.hi >> shift, (x,), (shift, ties_to_even))

    def extract_low_bits(self, x: Node, bit_count: int) -> Node:
        """Return the low ``bit_count`` bits of ``x`` as an unsigned value."""
        if x.is_constant:
            return self.create_constant(x.lo % (1 << bit_count))
        return self._intern_node("shift_right", 0, (1 << bit_count) - 1, (x,), (0, False))

    def create_comparator(self, x: Node, bound: int) -> Node:
        """Return ``x >= bound`` as one bit."""
        return self._intern_node("compare", int(x.lo >= bound), int(x.hi >= bound), (x,), bound)

    def create_mux(
        self, condition: Node, if_true: Node, if_false: Node, proven_range: tuple[int, int] | None = None
    ) -> Node:
        """Return ``if_true if condition else if_false``. ``proven_range`` replaces the union of their ranges."""
        if condition.is_constant or if_true is if_false:
            return if_true if condition.lo else if_false
        lo, hi = proven_range or (min(if_true.lo, if_false.lo), max(if_true.hi, if_false.hi))
        return self._intern_node("mux", lo, hi, (condition, if_true, if_false))

    def create_clamp(self, x: Node, lo: int, hi: int) -> Node:
        """Return ``x`` clamped to [lo, hi]. Both comparators read ``x``, and both multiplexers fit one LUT per bit."""
        result_range = min(max(x.lo, lo), hi), min(max(x.hi, lo), hi)
        if result_range == (x.lo, x.hi):
            return x
        if result_range[0] == result_range[1]:
            return self.create_constant(result_range[0])
        capped = self.create_mux(self.create_comparator(x, hi + 1), self.create_constant(hi), x, result_range)
        return self.create_mux(self.create_comparator(x, lo), capped, self.create_constant(lo), result_range)

    def can_use_dsps(self, a_bits: int, b_bits: int) -> bool:
        """Return whether a multiplier of these operand widths should use DSPs, and enough of them are free."""
        return 0 < count_dsps(a_bits, b_bits) <= self._free_dsp_count

    def create_multiplier(self, a: Node, b: Node) -> Node:
        """Return ``a * b``, allocating DSPs for it if ``can_use_dsps``."""
        product_type = Integer(a.lo, a.hi).multiply_range(Integer(b.lo, b.hi))
        if uses_dsps := self.can_use_dsps(a.bits, b.bits):
            self._free_dsp_count -= count_dsps(a.bits, b.bits)
        return self._intern_node("multiply", product_type.lo, product_type.hi, (a, b), uses_dsps)

    def create_table(self, x: Node, values: list[int]) -> Node:
        """Return ``values[x - x.lo]``."""
        return self._intern_node("table", min(values), max(values), (x,), tuple(values))


def combine_linear_forms(weighted_nodes: Iterable[tuple[Node, Coefficient]]) -> LinearForm:
    """Return the linear form of the sum of ``weighted_nodes``, which are pairs of a node and its factor."""
    form: LinearForm = {}
    for weighted_node, factor in weighted_nodes:
        for node, coefficient in (weighted_node.linear_form or {weighted_node: 1}).items():
            form[node] = form.get(node, 0) + coefficient * factor
    return form


def compute_linear_range(form: LinearForm) -> tuple[int, int]:
    """Return the minimum and maximum of ``form``, assuming that its nodes are independent."""
    lo = sum(coefficient * (node.lo if coefficient > 0 else node.hi) for node, coefficient in form.items())
    hi = sum(coefficient * (node.hi if coefficient > 0 else node.lo) for node, coefficient in form.items())
    return math.ceil(lo), math.floor(hi)


def is_concatenation(low: Node, shift: int, subtract: bool) -> bool:
    """Return whether adding a multiple of ``2**shift`` to ``low`` needs no adder, because no bits overlap."""
    return not subtract and low.lo >= 0 and low.hi >> shift == 0


def count_dsps(a_bits: int, b_bits: int) -> int:
    """Return the DSPs that a multiplier of these operand widths needs at most, or 0 if it is smaller in LUTs."""
    if min(a_bits, b_bits) < MIN_DSP_OPERAND_BITS:
        return 0
    return (a_bits // DSP_OPERAND_BITS + 1) * (b_bits // DSP_OPERAND_BITS + 1)
