"""A document's nodes as one list in running order, with nested graphs opened up."""

from __future__ import annotations

import heapq
from typing import NamedTuple

from cuda_graphkit.document._document import GraphDocument
from cuda_graphkit.document._names import label_path
from cuda_graphkit.document.model import Edge, GraphBody, Node


class Flat(NamedTuple):
    """A node with its labels' path. `after` has the position of each node that it waits for, and the edge."""

    node: Node
    path: tuple[str, ...]
    after: list[tuple[int, Edge | None]]


def _sorted(graph: GraphBody) -> list[Node]:
    """Dependencies first, and otherwise in the order in which nodes were added."""
    positions = {node.local_id: position for position, node in enumerate(graph.nodes)}
    waits = [0] * len(graph.nodes)
    followers: list[list[int]] = [[] for _ in graph.nodes]
    for edge in graph.edges:
        waits[positions[edge.target]] += 1
        followers[positions[edge.source]].append(positions[edge.target])
    ready, order = [position for position, count in enumerate(waits) if not count], []
    while ready:
        position = heapq.heappop(ready)
        order.append(graph.nodes[position])
        for follower in followers[position]:
            waits[follower] -= 1
            if not waits[follower]:
                heapq.heappush(ready, follower)
    return order


def flatten(document: GraphDocument) -> list[Flat]:
    flat: list[Flat] = []

    def add(graph: GraphBody, outer: tuple[str, ...], holder: int | None) -> list[int]:
        """Return the positions at which the graph ends."""
        incoming: dict[int, list[Edge]] = {}
        for edge in graph.edges:
            incoming.setdefault(edge.target, []).append(edge)
        ends: dict[int, list[int]] = {}
        for node in _sorted(graph):
            after: list[tuple[int, Edge | None]] = [
                (end, edge) for edge in incoming.get(node.local_id, ()) for end in ends[edge.source]
            ]
            own, position = label_path(node), len(flat)
            path = own if own[: len(outer)] == outer else outer + own
            flat.append(Flat(node, path, after if after or holder is None else [(holder, None)]))
            inner = [end for child in node.children for end in add(document.graphs[child], path, position)]
            ends[node.local_id] = inner or [position]
        followed = {edge.source for edge in graph.edges}
        return [end for local_id, found in ends.items() if local_id not in followed for end in found]

    add(document.graphs[0], (), None)
    return flat
