"""Symbolic sums of shifted terms. A sum is reduced to a tree of narrow adders only when its value is needed."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

from .logic import ADDER_DELAY, LogicGraph, Node, combine_linear_forms, compute_linear_range, is_concatenation

MAX_PAIRING_CANDIDATES = 14  # an adder tree chooses its next pair among this many of the narrowest terms


class Term(NamedTuple):
    """The value ``node << shift``, or its negation."""

    node: Node
    shift: int = 0
    is_negative: bool = False

    @property
    def span(self) -> int:
        """The width of the term's range, or the magnitude of a constant."""
        return (self.node.hi - self.node.lo or abs(self.node.lo)) << self.shift

    @property
    def effective_bits(self) -> float:
        """The mean of the term's width in hardware and the fractional width that its range needs."""
        return (math.log2(self.span + 1) + self.shift + self.node.bits) / 2

    @property
    def bounds(self) -> tuple[int, int]:
        lo, hi = self.node.lo << self.shift, self.node.hi << self.shift
        return (-hi, -lo) if self.is_negative else (lo, hi)


@dataclass(frozen=True)
class Sum:
    """A sum of terms and a constant, for which no adders exist yet."""

    terms: tuple[Term, ...] = ()
    constant: int = 0

    @classmethod
    def from_node(cls, node: Node) -> Sum:
        """Return the sum that equals ``node``."""
        return cls((), node.lo) if node.is_constant else cls((Term(node),))

    @classmethod
    def from_addends(cls, addends: Iterable[Sum]) -> Sum:
        """Return the sum of ``addends``."""
        sums = list(addends)
        return cls(tuple(term for value in sums for term in value.terms), sum(value.constant for value in sums))

    def __add__(self, other: Sum | int) -> Sum:
        return Sum.from_addends([self, other if isinstance(other, Sum) else Sum((), other)])

    def __neg__(self) -> Sum:
        return self * -1

    def __sub__(self, other: Sum | int) -> Sum:
        return self + -other

    def __mul__(self, factor: int) -> Sum:
        digits = to_signed_digits(factor)
        terms = (
            Term(term.node, term.shift + shift, term.is_negative != is_negative)
            for term in self.terms
            for shift, is_negative in digits
        )
        return Sum(tuple(terms), self.constant * factor)

    def compute_bounds(self) -> tuple[int, int]:
        """Return a lower and an upper bound of the sum."""
        form = combine_linear_forms((term.node, (-1 if term.is_negative else 1) << term.shift) for term in self.terms)
        lo, hi = compute_linear_range(form)
        return lo + self.constant, hi + self.constant


def to_signed_digits(number: int) -> list[tuple[int, bool]]:
    """Return the nonzero digits of ``number`` in canonical signed-digit form, as (exponent, is_negative)."""
    digits, exponent = [], 0
    while number:
        if number & 1:
            digit = 2 - number % 4
            digits.append((exponent, digit < 0))
            number -= digit
        number, exponent = number >> 1, exponent + 1
    return digits


def _count_adder_bits(first: Term, second: Term) -> int:
    low, high = (first, second) if first.shift <= second.shift else (second, first)
    if is_concatenation(low.node, high.shift - low.shift, low.is_negative != high.is_negative):
        return 0
    lo, hi = (a + b for a, b in zip(low.bounds, high.bounds, strict=True))
    if low.is_negative:
        lo, hi = -hi, -lo
    magnitude_bits = (max(hi, ~lo) >> high.shift).bit_length()
    return magnitude_bits + 1 if lo < 0 else magnitude_bits


def estimate_adder_overhead(first: Term, second: Term) -> float:
    """Return the width of the adder for two terms, minus the bits that it removes from the remaining sum.

    The overhead is lowest for terms of equal width.
    """
    span = first.span + second.span
    result_bits = (math.log2(span + 1) + span.bit_length()) / 2
    adder_bits = _count_adder_bits(first, second)
    return adder_bits + result_bits - first.effective_bits - second.effective_bits + max(first.shift, second.shift)


def add_terms(graph: LogicGraph, first: Term, second: Term, carry: Node | None = None) -> Term:
    """Return the sum of two terms and ``carry``. It has the lower term's sign, so the low bits bypass the adder."""
    low, high = sorted((first, second), key=lambda term: (term.shift, term.is_negative))
    node = graph.create_adder(low.node, high.node, high.shift - low.shift, low.is_negative != high.is_negative, carry)
    return Term(node, low.shift, low.is_negative)


def _compute_kraft_weight(term: Term) -> int:
    """Return the leaf count of a complete binary adder tree whose result arrives no earlier than ``term``."""
    return 1 << -(-term.node.arrival_time // ADDER_DELAY)


def _compute_weight_increase(first: Term, second: Term) -> int:
    """Return how much the total Kraft weight grows if two terms are replaced by their sum."""
    return abs(_compute_kraft_weight(first) - _compute_kraft_weight(second))


def _find_carry_in(terms: list[Term], first: Term, second: Term) -> int | None:
    """Return the index of a term whose lowest bit can be the carry-in of ``first + second``, which narrows it."""
    if first.is_negative != second.is_negative or not _count_adder_bits(first, second):
        return None
    shift, start_time = max(first.shift, second.shift), max(first.node.arrival_time, second.node.arrival_time)
    indices = (
        index
        for index, term in enumerate(terms)
        if (term.shift, term.is_negative) == (shift, first.is_negative)
        and term.node.arrival_time <= start_time
        and term.node.hi - term.node.lo > 3
    )
    return next(indices, None)


def _build_adder_tree(graph: LogicGraph, terms: list[Term]) -> Term:
    """Add ``terms`` greedily: the cheapest pair first, among those that keep the tree's depth minimal."""
    total_weight = sum(map(_compute_kraft_weight, terms))
    max_weight = 1 << (total_weight - 1).bit_length()  # by Kraft's inequality, more needs a deeper tree

    def estimate_pair_cost(pair: tuple[int, int]) -> float:
        first, second = terms[pair[0]], terms[pair[1]]
        other_terms = [term for index, term in enumerate(terms) if index not in pair]
        carry_saving = 0 if _find_carry_in(other_terms, first, second) is None else 1.5
        # In bits. Adding small terms first keeps later adders narrow, and using up depth restricts later pairs.
        size_penalty = 0.5 * math.log2(first.span + second.span)
        depth_penalty = 20 * _compute_weight_increase(first, second) / max_weight
        return estimate_adder_overhead(first, second) - carry_saving + (size_penalty + depth_penalty)

    while len(terms) > 1:
        terms.sort(key=lambda term: term.span)
        pairs = [
            (i, j)
            for i, j in combinations(range(min(len(terms), MAX_PAIRING_CANDIDATES)), 2)
            if total_weight + _compute_weight_increase(terms[i], terms[j]) <= max_weight
        ]
        if pairs:
            i, j = min(pairs, key=estimate_pair_cost)
        else:  # the two earliest terms never exceed max_weight
            i, j = sorted(sorted(range(len(terms)), key=lambda index: _compute_kraft_weight(terms[index]))[:2])
        second, first, carry = terms.pop(j), terms.pop(i), None
        if (carry_index := _find_carry_in(terms, first, second)) is not None:
            carry_term = terms.pop(carry_index)
            carry, high_bits = graph.split_lowest_bit(carry_term.node)
            terms.append(Term(high_bits, carry_term.shift + 1, carry_term.is_negative))
        terms.append(add_terms(graph, first, second, carry))
        total_weight += _compute_kraft_weight(terms[-1]) - _compute_kraft_weight(first) - _compute_kraft_weight(second)
    return terms[0]


def reduce_sum(graph: LogicGraph, value: Sum) -> Sum:
    """Return ``value`` with at most one term. The constant stays symbolic, since a later operation may absorb it."""
    if len(value.terms) <= 1:
        return value
    term = _build_adder_tree(graph, list(value.terms))
    return Sum((), value.constant + term.bounds[0]) if term.node.is_constant else Sum((term,), value.constant)


def materialize_sum(graph: LogicGraph, value: Sum) -> Node:
    """Return a node that equals ``value``."""
    if not value.terms:
        return graph.create_constant(value.constant)

    def build_tree_with_constant(constant: int) -> Term:
        terms = list(value.terms)
        if constant:
            shift = (constant & -constant).bit_length() - 1
            terms.append(Term(graph.create_constant(abs(constant) >> shift), shift, constant < 0))
        return _build_adder_tree(graph, terms)

    term = build_tree_with_constant(value.constant)
    if is_incremented := term.is_negative:  # -n equals ~(n - 1), and the inverters merge into the next LUTs
        term = build_tree_with_constant(value.constant + 1)
    node = graph.create_adder(graph.create_constant(0), term.node, term.shift, False) if term.shift else term.node
    if term.is_negative:
        return graph.create_inverter(node)
    return graph.create_adder(node, graph.create_constant(1), 0, True) if is_incremented else node


def compare_sum(graph: LogicGraph, value: Sum, bound: int) -> Node:
    """Return the node of ``value >= bound``. ``value`` must have at most one term, as after ``reduce_sum``."""
    if not value.terms:
        return graph.create_constant(int(value.constant >= bound))
    ((node, shift, is_negative),) = value.terms
    scaled_bound = -((value.constant - bound) >> shift)
    if is_negative:
        return graph.create_comparator(graph.create_inverter(node), scaled_bound - 1)
    return graph.create_comparator(node, scaled_bound)
