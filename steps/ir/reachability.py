"""Graph reachability, for dead-node elimination and dependency ordering."""

from collections.abc import Callable, Hashable, Iterable, KeysView


def find_reachable[T: Hashable](roots: Iterable[T], get_dependencies: Callable[[T], Iterable[T]]) -> KeysView[T]:
    """Return ``roots`` and their transitive dependencies as an ordered set, in depth-first post-order.

    Each vertex follows its dependencies unless the graph has a cycle, which is not reported. ``get_dependencies`` is
    called once for each reachable vertex. The traversal is iterative, so a path may exceed the recursion limit.
    """
    visited: set[T] = set()
    post_order: dict[T, None] = {}
    path: list[T] = []
    unvisited = [iter(roots)]  # the remaining roots, then the remaining dependencies of each vertex in ``path``
    while unvisited:
        for vertex in unvisited[-1]:
            if vertex not in visited:
                visited.add(vertex)
                path.append(vertex)
                unvisited.append(iter(get_dependencies(vertex)))
                break
        else:
            unvisited.pop()
            if path:
                post_order[path.pop()] = None
    return post_order.keys()
