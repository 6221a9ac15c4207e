"""Folds a wide graph into a few lanes, each of which runs its nodes in turn.

The driver spreads a graph over as many queues as it has branches. With many, a launch takes the host longer,
and one that is waiting slows down the one before it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from operator import methodcaller

from cuda_graphkit.cache.capture.dependencies import (
    Ordering,
    Predecessors,
    ancestors_of,
    depths_of,
    with_ancestors,
)

# Decoding still gains from a fifth and a sixth, and the driver has eight queues by default.
LANES = 6
HARMLESS = 0, 0


@dataclass
class Lane:
    """Its latest node, and the nodes that will go on from one of its own."""

    tail: int
    expected: dict[int, int] = field(default_factory=dict)  # each with the longest path through it

    def harm(self, node: int, awaited: int) -> tuple[int, int]:
        """The longest path that `node` would hold up here, and how late it could be held up itself."""
        if node in self.expected:
            return -1, 0
        return max(self.expected.values(), default=0), 0 if awaited >> self.tail & 1 else self.tail + 1


def _heights(needed: Predecessors) -> list[int]:
    """For each node, the number of nodes on the longest path that starts from it."""
    heights = [1] * len(needed)
    for node in reversed(range(len(needed))):
        for source in needed[node]:
            heights[source] = max(heights[source], heights[node] + 1)
    return heights


def _heirs(needed: Predecessors, depths: list[int], heights: list[int]) -> dict[int, int]:
    """Of the nodes that a node is the last to release, the one with the most work behind it."""
    heirs: dict[int, int] = {}
    for node, sources in enumerate(needed):
        if sources:
            last = max(sources, key=depths.__getitem__)
            if last not in heirs or heights[node] > heights[heirs[last]]:
                heirs[last] = node
    return heirs


def in_lanes(captured: Predecessors, needed: Predecessors, most: int = LANES) -> list[list[int]]:
    """The `needed` order and more, though none that the capture lacked. Only that can call for more lanes."""
    depths, heights = depths_of(needed), _heights(needed)
    heirs, ordering, lanes = _heirs(needed, depths, heights), Ordering(), list[Lane]()
    for node, earlier in enumerate(ancestors_of(captured)):
        awaited = with_ancestors(needed[node], ordering.ancestors)
        allowed = (each for each in lanes if earlier >> each.tail & 1)
        lane = min(allowed, key=methodcaller("harm", node, awaited), default=None)
        if lane is None or (lane.harm(node, awaited) > HARMLESS and len(lanes) < most):
            lanes.append(lane := Lane(node))
        else:
            awaited |= 1 << lane.tail
        ordering.add(awaited)
        lane.tail = node
        for each in lanes:
            each.expected.pop(node, None)
        if (heir := heirs.get(node)) is not None:
            lane.expected[heir] = depths[heir] + heights[heir]
    return ordering.predecessors
