"""Common subexpression elimination: a pair of terms that occurs in several sums is added only once."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

from .logic import ADDER_DELAY, LogicGraph, Node
from .sums import Sum, Term, add_terms, estimate_adder_overhead

MAX_TERMS_PER_SEARCH = 110  # the search is quadratic in a sum's terms, so longer sums are partitioned
TYPICAL_ADDER_BITS = 9
MAX_SHARED_LEVELS = 3  # of adders; deeper sharing saves little and lengthens the pipeline

type TermKey = tuple[int, int, bool]  # a Term with its node's index, which makes it sortable
type Pattern = tuple[int, int, int, bool]  # two node indices, their relative shift, and whether their signs differ


def eliminate_common_subexpressions(graph: LogicGraph, sums: Sequence[Sum]) -> list[Sum]:
    """Return sums that equal ``sums``, with their common pairs of terms replaced by adders in ``graph``."""
    nodes = list(dict.fromkeys(term.node for value in sums for term in value.terms))
    partition_count = max(-(-max(len(value.terms) for value in sums) // MAX_TERMS_PER_SEARCH), 1)
    partition_by_node = {node: index * partition_count // len(nodes) for index, node in enumerate(nodes)}
    results = []
    for partition in range(partition_count):
        rows = [[term for term in value.terms if partition_by_node[term.node] == partition] for value in sums]
        results.append(_PairSearch(graph, rows).replace_common_pairs())
    return [
        Sum(tuple(chain.from_iterable(rows[index] for rows in results)), value.constant)
        for index, value in enumerate(sums)
    ]


def _normalize_pair(first: TermKey, second: TermKey) -> tuple[Pattern, TermKey]:
    """Return the pattern of two terms, and the smaller term, which identifies this occurrence within its row."""
    first, second = sorted((first, second))
    return (first[0], second[0], second[1] - first[1], first[2] != second[2]), first


class _PairSearch:
    """A greedy search that repeatedly replaces the pattern with the highest gain. Each row has one sum's terms."""

    def __init__(self, graph: LogicGraph, rows: list[list[Term]]) -> None:
        self._graph = graph
        self._nodes: list[Node] = list(dict.fromkeys(term.node for row in rows for term in row))
        input_arrival_time = max((node.arrival_time for node in self._nodes), default=0)
        self._max_arrival_time = input_arrival_time + (MAX_SHARED_LEVELS - 1) * ADDER_DELAY
        # The dictionaries with values of None are ordered sets, which keep the result deterministic.
        self._rows: list[dict[TermKey, None]] = [{} for _ in rows]
        self._excluded_terms: list[list[Term]] = [[] for _ in rows]
        self._occurrences: defaultdict[Pattern, dict[tuple[int, TermKey], None]] = defaultdict(dict)
        self._heap: list[tuple[float, Pattern]] = []
        self._dirty_patterns: set[Pattern] = set()
        node_indices = {node: index for index, node in enumerate(self._nodes)}
        for row, terms in enumerate(rows):
            for term in terms:
                self._insert_term(row, (node_indices[term.node], term.shift, term.is_negative))

    def replace_common_pairs(self) -> list[list[Term]]:
        """Replace patterns until none occurs twice, and return each row's terms."""
        while True:
            for pattern in sorted(self._dirty_patterns):
                if len(self._occurrences[pattern]) > 1:
                    heapq.heappush(self._heap, (-self._estimate_gain(pattern), pattern))
            self._dirty_patterns.clear()
            if not self._heap:
                rows = zip(self._rows, self._excluded_terms, strict=True)
                return [[*map(self._get_term, keys), *excluded_terms] for keys, excluded_terms in rows]
            priority, pattern = heapq.heappop(self._heap)
            if len(self._occurrences[pattern]) > 1:
                if self._estimate_gain(pattern) < -priority:  # a stale entry: occurrences were removed since its push
                    self._dirty_patterns.add(pattern)
                else:
                    self._replace_pattern(pattern)

    def _get_term(self, key: TermKey) -> Term:
        return Term(self._nodes[key[0]], *key[1:])

    def _get_pair(self, pattern: Pattern) -> tuple[Term, Term]:
        first, second, shift, signs_differ = pattern
        return Term(self._nodes[first], max(-shift, 0)), Term(self._nodes[second], max(shift, 0), signs_differ)

    def _estimate_gain(self, pattern: Pattern) -> float:
        """Return the bits saved: one adder per reuse, minus the overhead of pairing terms of unequal width."""
        pair, use_count = self._get_pair(pattern), len(self._occurrences[pattern])
        return (use_count - 1) * TYPICAL_ADDER_BITS - use_count * estimate_adder_overhead(*pair) / 2

    def _replace_pattern(self, pattern: Pattern) -> None:
        _, second_index, relative_shift, signs_differ = pattern
        pair = self._get_pair(pattern)
        shared = add_terms(self._graph, *pair)
        self._nodes.append(shared.node)
        for row, first in list(self._occurrences[pattern]):
            _, shift, is_negative = first
            second = second_index, shift + relative_shift, is_negative != signs_differ
            if first in self._rows[row] and second in self._rows[row]:
                self._remove_term(row, first)
                self._remove_term(row, second)
                self._insert_term(row, (len(self._nodes) - 1, shift - pair[0].shift, is_negative != shared.is_negative))

    def _insert_term(self, row: int, key: TermKey) -> None:
        if key in self._rows[row] or self._nodes[key[0]].arrival_time > self._max_arrival_time:
            self._excluded_terms[row].append(self._get_term(key))
            return
        for other in self._rows[row]:
            pattern, first = _normalize_pair(key, other)
            self._occurrences[pattern][row, first] = None
            self._dirty_patterns.add(pattern)
        self._rows[row][key] = None

    def _remove_term(self, row: int, key: TermKey) -> None:
        del self._rows[row][key]
        for other in self._rows[row]:
            pattern, first = _normalize_pair(key, other)
            del self._occurrences[pattern][row, first]
