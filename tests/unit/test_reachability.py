"""Compares ``find_reachable`` with a transitive closure by matrix powers."""

import numpy as np
import pytest

from bitkiln.ir.reachability import find_reachable


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("is_acyclic", [False, True])
def test_result_equals_the_transitive_closure(seed, is_acyclic):
    adjacency = np.random.default_rng(seed).random((20, 20)) < 0.12
    if is_acyclic:
        adjacency = np.tril(adjacency, -1)
    expanded = []

    def get_dependencies(vertex):
        expanded.append(vertex)
        return np.flatnonzero(adjacency[vertex]).tolist()

    order = list(find_reachable([19, 12, 19], get_dependencies))
    closure = np.linalg.matrix_power(adjacency | np.eye(20, dtype=bool), 20)
    assert sorted(order) == sorted(expanded) == np.flatnonzero(closure[19] | closure[12]).tolist()
    if is_acyclic:
        assert not np.triu(adjacency[np.ix_(order, order)]).any()


def test_order_is_depth_first_post_order():
    graph = {"a": "bc", "b": "d", "c": "de", "d": "", "e": "", "f": "a"}
    assert "".join(find_reachable("a", graph.__getitem__)) == "dbeca"
    assert not find_reachable("", graph.__getitem__)


def test_path_may_exceed_the_recursion_limit():
    assert list(find_reachable([50_000], lambda n: [n - 1] if n else [])) == list(range(50_001))
