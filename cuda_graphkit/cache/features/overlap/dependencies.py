"""Finds the fewest edges that keep a graph's conflicting nodes in the order of their capture.

Nodes are numbered as they were added, and a set of them is an integer with a bit for each.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Sequence

from cuda_graphkit.cache.features.passes.logged_graph import Access
from cuda_graphkit.interop.base import Region

Predecessors = Sequence[Sequence[int]]  # for each node


class MemoryUse:
    """Splits memory into intervals at the ends of `regions`, and tracks the nodes that use and write each."""

    def __init__(self, regions: Iterable[Region]) -> None:
        self._cuts = sorted({address for region in regions for address in region})
        self._users, self._writers = [0] * len(self._cuts), [0] * len(self._cuts)

    def _within(self, regions: Sequence[Region]) -> Iterator[int]:
        for first, end in regions:
            yield from range(bisect.bisect_left(self._cuts, first), bisect.bisect_left(self._cuts, end))

    def add(self, access: Access, nodes: int) -> int:
        """Record an access by `nodes`. Return the nodes so far that conflict with it, `nodes` included."""
        conflicts = nodes
        for interval in self._within(access.reads):
            conflicts |= self._writers[interval]
            self._users[interval] |= nodes
        for interval in self._within(access.writes):
            conflicts |= self._users[interval]
            self._users[interval] |= nodes
            self._writers[interval] |= nodes
        return conflicts


def _conflicts(count: int, accesses: Sequence[Access]) -> list[int]:
    """Return each node's set of conflicting nodes. A node without an access conflicts with all."""
    everything = barriers = (1 << count) - 1
    conflicts = [everything] * count
    memory = MemoryUse(region for each in accesses for region in (*each.reads, *each.writes))
    for access in accesses:
        nodes = (1 << access.nodes.stop) - (1 << access.nodes.start)
        barriers &= ~nodes
        conflicts[access.nodes.start : access.nodes.stop] = [memory.add(access, nodes)] * len(access.nodes)
    return [each | barriers for each in conflicts]


def with_ancestors(nodes: Iterable[int], ancestors: Sequence[int]) -> int:
    found = 0
    for node in nodes:
        found |= ancestors[node] | 1 << node
    return found


def ancestors_of(predecessors: Predecessors) -> list[int]:
    found: list[int] = []
    for sources in predecessors:
        found.append(with_ancestors(sources, found))
    return found


class EdgeBuilder:
    """Builds a graph node by node, leaving out each edge that other edges imply."""

    def __init__(self) -> None:
        self.predecessors: list[list[int]] = []
        self.ancestors: list[int] = []

    def add(self, needed: int) -> None:
        """Add the next node, which must run after the set of nodes `needed`."""
        sources, awaited = [], 0
        while needed:
            sources.append(latest := needed.bit_length() - 1)
            awaited |= self.ancestors[latest] | 1 << latest
            needed &= ~awaited
        self.predecessors.append(sources)
        self.ancestors.append(awaited)


def true_dependencies(captured: Predecessors, accesses: Sequence[Access]) -> list[list[int]]:
    """Return for each node the predecessors that its memory accesses require.

    No two nodes get an order that the capture did not give them, so the user's own streams still overlap.
    """
    edges = EdgeBuilder()
    for earlier, conflicts in zip(ancestors_of(captured), _conflicts(len(captured), accesses), strict=True):
        edges.add(conflicts & earlier)
    return edges.predecessors


def depths_of(predecessors: Predecessors) -> list[int]:
    """Return for each node the number of nodes on the longest path that ends in it."""
    depths: list[int] = []
    for sources in predecessors:
        depths.append(1 + max((depths[each] for each in sources), default=0))
    return depths


def depth_of(predecessors: Predecessors) -> int:
    return max(depths_of(predecessors), default=0)
