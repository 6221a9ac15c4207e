"""The nodes that records can belong to."""

from __future__ import annotations

from typing import NamedTuple

from cuda_graphkit._demangle import demangle
from cuda_graphkit.document import GraphDocument
from cuda_graphkit.document._flat import Flat, flatten
from cuda_graphkit.document.model import Node
from cuda_graphkit.profiling.trace import COPY, FILL

# The outcomes for a record that has no node. Any other outcome is a position in `Sites.nodes`.
UNRESOLVED, PLAIN = -1, -2


class View(NamedTuple):
    """One graph: its nodes in running order, and the site of each."""

    id: int
    flat: list[Flat]
    sites: list[int]


def work_of(node: Node) -> str | None:
    """The name under which the node's records appear, or None if it leaves none."""
    return demangle(node.kernel.name) if node.kernel else COPY if node.copy else FILL if node.fill else None


def work_names(name: str) -> tuple[str, ...]:
    """What a record of this name may be. The driver runs some copies and fills as kernels of its own."""
    return demangle(name), *([COPY] * name.startswith("memcpy")), *([FILL] * name.startswith("memset"))


class Sites:
    def __init__(self, documents: list[GraphDocument]) -> None:
        self.nodes: list[Flat] = []
        self.work: list[str | None] = []
        self.by_tools_id: dict[int, int] = {}
        views = {}
        for document in documents:
            flat = flatten(document)
            for each in flat:
                if self.by_tools_id.setdefault(each.node.tools_id, len(self.nodes)) == len(self.nodes):
                    self.nodes.append(each)
                    self.work.append(work_of(each.node))
            views[document.id] = View(
                document.id, flat, [self.by_tools_id[each.node.tools_id] for each in flat]
            )
        self.views = list(views.values())
