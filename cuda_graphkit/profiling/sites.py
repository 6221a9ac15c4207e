"""The nodes that records can belong to. A site is a node's position in one list for all graphs."""

from __future__ import annotations

import functools
from typing import NamedTuple

from cuda_graphkit._demangle import demangle
from cuda_graphkit.document import GraphDocument
from cuda_graphkit.document._flat import Flat, flatten
from cuda_graphkit.document.model import Node
from cuda_graphkit.profiling.trace import COPY, FILL

# The outcomes for a record that has no node. Any other outcome is a position in `Sites.nodes`.
UNRESOLVED, PLAIN = -1, -2


class View(NamedTuple):
    """One graph, as one executable ran it: its nodes in running order, and the site of each."""

    document: GraphDocument
    flat: list[Flat]
    sites: list[int]


def work_of(node: Node) -> str | None:
    """The name under which the node's records appear, or None if it leaves none."""
    return demangle(node.kernel.name) if node.kernel else COPY if node.copy else FILL if node.fill else None


def work_names(name: str) -> tuple[str, ...]:
    """What a record of this name may be. The driver runs some copies and fills as kernels of its own."""
    return demangle(name), *([COPY] * name.startswith("memcpy")), *([FILL] * name.startswith("memset"))


class Sites:
    """Numbers the nodes of all documents. A node that was updated to other work has a site for each."""

    def __init__(self, documents: list[GraphDocument]) -> None:
        self.nodes: list[Flat] = []
        self.work: list[str | None] = []
        self.by_tools_id: dict[int, dict[str | None, int]] = {}
        views: dict[object, View] = {}
        for document in documents:
            flat = flatten(document)
            sites = [self._site_of(each) for each in flat]
            grids = (each.node.kernel.grid for each in flat if each.node.kernel)
            views[(document.id, *sites, *grids)] = View(document, flat, sites)
        self.views = list(views.values())
        # So that a launch is counted for the graph with the least work that could have made its records.
        self.views.sort(
            key=lambda view: (view.document.id, -sum(self.work[site] is not None for site in view.sites))
        )
        self._views_with: dict[int, list[int]] = {}
        for number, view in enumerate(self.views):
            for site in view.sites:
                self._views_with.setdefault(site, []).append(number)

    @functools.cached_property
    def labels(self) -> tuple[list[tuple[str, ...]], list[list[int]]]:
        """The path of each label in the order in which they first run, and the labels around each site."""
        paths: dict[tuple[str, ...], int] = {}
        around = [
            [paths.setdefault(each.path[:depth], len(paths)) for depth in range(1, len(each.path) + 1)]
            for each in self.nodes
        ]
        return list(paths), around

    def view_of(self, ran: frozenset[int]) -> int | None:
        """The position in `views` of the last graph that has all the sites of one launch."""
        numbers = reversed(self._views_with[min(ran)]) if ran else ()
        return next((number for number in numbers if ran.issubset(self.views[number].sites)), None)

    def _site_of(self, each: Flat) -> int:
        work = work_of(each.node)
        site = self.by_tools_id.setdefault(each.node.tools_id, {}).setdefault(work, len(self.nodes))
        if site == len(self.nodes):
            self.nodes.append(each)
            self.work.append(work)
        return site
