"""Limits a graph to a few lanes: chains of nodes, each of which runs like a stream.

The driver spreads a graph over as many queues as it has branches. With many, a launch takes the host longer,
and a queued launch slows down the one that is running.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from operator import methodcaller

from cuda_graphkit.cache.features.overlap.dependencies import (
    EdgeBuilder,
    Predecessors,
    ancestors_of,
    depths_of,
    with_ancestors,
)

# Token decoding still gains from a fifth and a sixth lane, and the driver has eight queues by default.
LANES = 6
NO_DELAY = 0, 0


@dataclass
class Lane:
    """A chain of nodes. `tail` is its last so far, and `expected` are the nodes planned to continue it."""

    tail: int
    expected: dict[int, int] = field(default_factory=dict)  # each with the longest path through it

    def delay(self, node: int, awaited: int) -> tuple[int, int]:
        """Return the cost of appending `node`, for comparison with other lanes.

        The cost is the longest path that `node` would hold up, and then how long it could wait for the tail.
        """
        if node in self.expected:
            return -1, 0
        return max(self.expected.values(), default=0), 0 if awaited >> self.tail & 1 else self.tail + 1


def _heights(needed: Predecessors) -> list[int]:
    """Return for each node the number of nodes on the longest path that starts from it."""
    heights = [1] * len(needed)
    for node in reversed(range(len(needed))):
        for source in needed[node]:
            heights[source] = max(heights[source], heights[node] + 1)
    return heights


def _successors(needed: Predecessors, depths: list[int], heights: list[int]) -> dict[int, int]:
    """Choose each node's successor in its lane: of those that wait for it last, the most urgent."""
    successors: dict[int, int] = {}
    for node, sources in enumerate(needed):
        if sources:
            last = max(sources, key=depths.__getitem__)
            if last not in successors or heights[node] > heights[successors[last]]:
                successors[last] = node
    return successors


def in_lanes(captured: Predecessors, needed: Predecessors, most: int = LANES) -> list[list[int]]:
    """Add edges to `needed` until it has at most `most` lanes, and return each node's predecessors.

    Nodes that the capture left unordered stay so, even if that takes more lanes.
    """
    depths, heights = depths_of(needed), _heights(needed)
    successors, edges, lanes = _successors(needed, depths, heights), EdgeBuilder(), list[Lane]()
    for node, earlier in enumerate(ancestors_of(captured)):
        awaited = with_ancestors(needed[node], edges.ancestors)
        allowed = (each for each in lanes if earlier >> each.tail & 1)
        lane = min(allowed, key=methodcaller("delay", node, awaited), default=None)
        if lane is None or (lane.delay(node, awaited) > NO_DELAY and len(lanes) < most):
            lanes.append(lane := Lane(node))
        else:
            awaited |= 1 << lane.tail
        edges.add(awaited)
        lane.tail = node
        for each in lanes:
            each.expected.pop(node, None)
        if (successor := successors.get(node)) is not None:
            lane.expected[successor] = depths[successor] + heights[successor]
    return edges.predecessors
