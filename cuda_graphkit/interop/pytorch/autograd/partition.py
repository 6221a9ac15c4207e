"""Cuts an autograd graph into the parts that eager would run, or skip, as a whole.

Two nodes are in one part if the same results lead to them. So a result that the loss does not use costs its
parameters no gradient and no hook, and one that other results were computed from gets their gradients too.
It needs nothing of a node but its `next_functions`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

Edge = tuple[Any, int]  # a node, and which of its forward results


@dataclass
class Part:
    """Gradients come in at the `roots`, and leave at the `targets`, which are ends or other parts' roots."""

    nodes: list[Any] = field(default_factory=list)
    roots: list[Edge] = field(default_factory=list)
    targets: list[Edge] = field(default_factory=list)
    # Other parts' nodes that lie between two of the targets, which the engine goes through.
    crossed: list[Any] = field(default_factory=list)


def edges_of(node: Any) -> list[Edge]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def in_order(starts: Iterable[Any], ends: Collection[Any]) -> dict[Any, list[Edge]]:
    """The nodes before the `ends`, each with its edges and ahead of all that it leads to."""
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


def partition(results: Sequence[Edge], ends: Collection[Any]) -> list[Part]:
    """Each part comes after those that it sends gradients to."""
    graph = in_order((node for node, _ in results), ends)
    reached_by = dict.fromkeys(graph, 0)
    for index, (node, _) in enumerate(results):
        reached_by[node] = reached_by[node] or 1 << index
    for node, edges in graph.items():
        for each, _ in edges:
            if each in graph:
                reached_by[each] |= reached_by[node]

    parts = {
        bits: Part() for bits in sorted(set(reached_by.values()), key=lambda bits: (-bits.bit_count(), bits))
    }
    for edge in results:
        parts[reached_by[edge[0]]].roots.append(edge)
    for node, edges in graph.items():
        part = parts[reached_by[node]]
        part.nodes.append(node)
        for edge in edges:
            if reached_by.get(edge[0]) != reached_by[node]:
                part.targets.append(edge)
                if edge[0] in graph:
                    parts[reached_by[edge[0]]].roots.append(edge)
    for part in parts.values():
        part.roots, part.targets = list(dict.fromkeys(part.roots)), list(dict.fromkeys(part.targets))
        part.crossed = _between({node for node, _ in part.targets}, graph) if len(parts) > 1 else []
    return list(parts.values())


def _between(targets: set[Any], graph: dict[Any, list[Edge]]) -> list[Any]:
    below = set(targets)
    for node, edges in graph.items():
        if node in below:
            below.update(each for each, _ in edges)
    leading: dict[Any, None] = {}
    for node, edges in reversed(graph.items()):
        if node in below and any(each in targets or each in leading for each, _ in edges):
            leading[node] = None
    return list(leading)
