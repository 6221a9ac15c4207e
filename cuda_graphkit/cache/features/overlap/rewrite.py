"""Rewrites a captured graph's edges, leaving only those that its nodes' memory accesses call for.

A node that no known operator accounts for is a barrier: it waits for all earlier nodes, and all later ones
for it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from cuda_graphkit.cache.features.overlap.dependencies import true_dependencies
from cuda_graphkit.cache.features.overlap.lanes import in_lanes
from cuda_graphkit.cache.features.passes.logged_graph import LoggedGraph, Pass
from cuda_graphkit.interop.operators import OperatorLog

MOST_NAMED_BARRIERS = 5


class OverlapPass(Pass):
    """Changes the edges of one capture's graphs."""

    name = "overlap"

    def __init__(self) -> None:
        self._barriers: Counter[str] = Counter()

    def apply(self, graphs: Sequence[LoggedGraph], log: OperatorLog, stream: int) -> list[Future[Any]]:
        for logged in graphs:
            self._barriers += logged.barriers
            _rewire(logged)
        return []

    def describe(self) -> str:
        from cuda_graphkit.document._names import short_kernel_name

        most = self._barriers.most_common(MOST_NAMED_BARRIERS)
        # An operator's name has its namespace, and a kernel's is mangled.
        short = ((name if "::" in name else short_kernel_name(name), count) for name, count in most)
        names = ", ".join(f"{name} ({count})" for name, count in short)
        return f"barriers: {self._barriers.total()}, such as {names}" if most else "no barriers"


def _rewire(logged: LoggedGraph) -> None:
    """An edge that stays keeps its data. New edges are ordinary, since a programmatic one could race."""
    handles = [int(node.handle) for node in logged.nodes]
    numbers, captured = {handle: number for number, handle in enumerate(handles)}, logged.predecessors()
    needed = in_lanes(captured, true_dependencies(captured, logged.accesses))
    added = [
        (handles[source], handles[target], 0, 0, 0)
        for target, sources in enumerate(needed)
        for source in reversed(sources)
        if source not in captured[target]
    ]
    records = logged.graph._edge_records()
    removed = [each for each in records if numbers[each[0]] not in needed[numbers[each[1]]]]
    logged.graph._change_edges(removed, added)
