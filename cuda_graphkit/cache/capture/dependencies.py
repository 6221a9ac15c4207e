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


def true_dependencies(captured: Predecessors, accesses: Sequence[Access]) -> list[list[int]]:
    """No two nodes get an order that the capture did not give them, so the user's streams stay apart."""
    before_in_capture: list[int] = []
    before: list[int] = []
    found: list[list[int]] = []
    for sources, conflicts in zip(captured, _conflicts(len(captured), accesses), strict=True):
        earlier = 0
        for source in sources:
            earlier |= before_in_capture[source] | 1 << source
        before_in_capture.append(earlier)
        awaited, needed = 0, conflicts & earlier
        found.append([])
        while needed:
            found[-1].append(latest := needed.bit_length() - 1)
            awaited |= before[latest] | 1 << latest
            needed &= ~awaited
        before.append(awaited)
    return found


def depth_of(predecessors: Predecessors) -> int:
    """The number of nodes on the longest path."""
    depths: list[int] = []
    for sources in predecessors:
        depths.append(1 + max((depths[each] for each in sources), default=0))
    return max(depths, default=0)
