"""Finds which of a call's results depend on each node of its tape.

A set of results is an integer, with one bit for each node that produces results. Only a node's
`next_functions` are used.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

Edge = tuple[Any, int]  # a node, and the number of one of its forward outputs


def edges_of(node: Any) -> list[Edge]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def in_order(starts: Iterable[Any], ends: Collection[Any]) -> dict[Any, list[Edge]]:
    """Map each node from `starts` up to `ends` to its edges. A node comes before all that it leads to."""
    edges: dict[Any, list[Edge]] = {}
    pending = list(starts)
    while pending:
        if (node := pending.pop()) not in edges and node not in ends:
            edges[node] = edges_of(node)
            pending += [each for each, _ in edges[node]]
    waiting = Counter(each for outgoing in edges.values() for each, _ in outgoing)
    order = [node for node in edges if not waiting[node]]
    for node in order:
        for each, _ in edges[node]:
            waiting[each] -= 1
            if not waiting[each] and each in edges:
                order.append(each)
    return {node: edges[node] for node in order}


class Dependencies:
    """The set of results that depend on each node of a tape, and on each of its inputs.

    `producers` are the nodes that produce results, in forward order. The one at index i has the bit 1 << i.
    """

    def __init__(self, results: Sequence[Edge], ends: Collection[Any]) -> None:
        graph = in_order((node for node, _ in results), ends)
        producing = {node for node, _ in results}
        self.producers = [node for node in reversed(graph) if node in producing]
        self.of_node = dict.fromkeys(graph, 0) | {node: 1 << at for at, node in enumerate(self.producers)}
        self.of_input: dict[Edge, int] = {}
        for node, edges in graph.items():
            for edge in edges:
                if edge[0] in graph:
                    self.of_node[edge[0]] |= self.of_node[node]
                else:
                    self.of_input[edge] = self.of_input.get(edge, 0) | self.of_node[node]

    def later_results(self, index: int) -> int:
        """Return the other results that were computed from those of one producer."""
        return self.of_node[self.producers[index]] & ~(1 << index)

    def between_results(self) -> list[Any]:
        """Return the nodes that pass a gradient from one result on to another."""
        leading, between = set(self.producers), []
        for node in reversed(self.of_node):
            if any(each in leading for each, _ in edges_of(node)):
                leading.add(node)
                between.append(node)
        return between

    def earliest(self, results: int) -> int:
        """Return those of `results` that were not computed from another of them."""
        later = 0
        for index in members(results):
            later |= self.later_results(index)
        return results & ~later


@functools.lru_cache(maxsize=256)
def members(bits: int) -> tuple[int, ...]:
    return tuple(index for index in range(bits.bit_length()) if bits >> index & 1)
