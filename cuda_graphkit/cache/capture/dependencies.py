"""The fewest edges that keep a graph's conflicting nodes in the order of their capture.

Nodes are numbered as they were added, and a set of them is an integer with a bit for each.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cuda_graphkit.interop.base import Region

Predecessors = Sequence[Sequence[int]]  # for each node


class Access(NamedTuple):
    """Nodes that keep their own order, and all the memory that they touch."""

    nodes: range
    reads: Sequence[Region]
    writes: Sequence[Region]


class Cells:
    """Memory, cut at the ends of all `regions`, with the nodes that have used and written each piece."""

    def __init__(self, regions: Iterable[Region]) -> None:
        self._cuts = sorted({address for region in regions for address in region})
        self._users, self._writers = [0] * len(self._cuts), [0] * len(self._cuts)

    def _within(self, regions: Sequence[Region]) -> Iterator[int]:
        for first, end in regions:
            yield from range(bisect.bisect_left(self._cuts, first), bisect.bisect_left(self._cuts, end))

    def add(self, access: Access, nodes: int) -> int:
        """Return the nodes so far that conflict with these, themselves included."""
        conflicts = nodes
        for cell in self._within(access.reads):
            conflicts |= self._writers[cell]
            self._users[cell] |= nodes
        for cell in self._within(access.writes):
            conflicts |= self._users[cell]
            self._users[cell] |= nodes
            self._writers[cell] |= nodes
        return conflicts


def _conflicts(count: int, accesses: Sequence[Access]) -> list[int]:
    """A node without an access is a barrier, and conflicts with all."""
    everything = barriers = (1 << count) - 1
    conflicts = [everything] * count
    cells = Cells(region for each in accesses for region in (*each.reads, *each.writes))
    for access in accesses:
        nodes = (1 << access.nodes.stop) - (1 << access.nodes.start)
        barriers &= ~nodes
        conflicts[access.nodes.start : access.nodes.stop] = [cells.add(access, nodes)] * len(access.nodes)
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


class Ordering:
    """Takes nodes in turn, and gives each the fewest edges that make it wait as it has to."""

    def __init__(self) -> None:
        self.predecessors: list[list[int]] = []
        self.ancestors: list[int] = []

    def add(self, needed: int) -> None:
        sources, awaited = [], 0
        while needed:
            sources.append(latest := needed.bit_length() - 1)
            awaited |= self.ancestors[latest] | 1 << latest
            needed &= ~awaited
        self.predecessors.append(sources)
        self.ancestors.append(awaited)


def true_dependencies(captured: Predecessors, accesses: Sequence[Access]) -> list[list[int]]:
    """No two nodes get an order that the capture did not give them, so the user's streams stay apart."""
    ordering = Ordering()
    for earlier, conflicts in zip(ancestors_of(captured), _conflicts(len(captured), accesses), strict=True):
        ordering.add(conflicts & earlier)
    return ordering.predecessors


def depths_of(predecessors: Predecessors) -> list[int]:
    """For each node, the number of nodes on the longest path that ends in it."""
    depths: list[int] = []
    for sources in predecessors:
        depths.append(1 + max((depths[each] for each in sources), default=0))
    return depths


def depth_of(predecessors: Predecessors) -> int:
    return max(depths_of(predecessors), default=0)
