"""The numbers that an executable gives its nodes, and that profilers show.

NVIDIA does not document them. tests/profiling/test_numbering.py holds these rules against the driver.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from cuda_graphkit._driver import calls
from cuda_graphkit.errors import UnavailableError
from cuda_graphkit.graph._annotations import annotations_of
from cuda_graphkit.graph.params import NodeType

if TYPE_CHECKING:
    from cuda_graphkit.graph._exec import GraphExec
    from cuda_graphkit.graph._graph import Graph, GraphNode

HOLDERS = (NodeType.GRAPH, NodeType.CONDITIONAL)


def _bodies(node: GraphNode) -> tuple[Graph, ...]:
    try:
        return node.child_graphs
    except UnavailableError:  # an older driver does not show a conditional's bodies
        return ()


def _all_nodes(graph: Graph) -> Iterator[GraphNode]:
    for node in graph.nodes:
        yield node
        for body in _bodies(node):
            yield from _all_nodes(body)


class Source:
    """A graph as an executable took it on. Numbers are worked out later, since IDs may need CUPTI."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._addresses, self._ids = graph._fingerprint()
        self._probes = annotations_of(graph).probes
        self._executable: Callable[[], GraphExec | None] = lambda: None
        self.numbers: dict[int, int] | None = None

    def adopt(self, executable: GraphExec) -> None:
        self._executable, self.first_launch = weakref.ref(executable), executable._launches
        annotations_of(self.graph).sources.add(self)

    def executable(self) -> GraphExec | None:
        """The executable, while it still runs this graph."""
        found = self._executable()
        return found if found is not None and not found.closed and found._source is self else None

    def nodes(self) -> Iterator[GraphNode]:
        return _all_nodes(self.graph)

    def is_unchanged(self) -> bool:
        if self.graph.closed:
            return False
        addresses, ids = self.graph._fingerprint()
        return addresses == self._addresses and self._ids in (None, ids)

    def first_numbers(self) -> dict[int, int]:
        """Top-level nodes keep their local IDs. Nested ones count on from the graph's next local ID."""
        nodes = self.graph.nodes
        if not self.is_unchanged():
            addresses, ids = set(memoryview(self._addresses).cast("Q")), set(self._ids or ())
            kept = [n for n in nodes if (n.tools_id in ids if ids else int(n.handle) in addresses)]
            return {node.tools_id: node.local_id for node in kept}
        numbers = {node.tools_id: node.local_id for node in nodes}
        if any(node.type in HOLDERS for node in nodes):
            _number_nested(nodes, itertools.count(self._next_local_id()), numbers)
        return numbers

    def _next_local_id(self) -> int:
        """Removed nodes count too, and only adding a node shows how many there were at the end."""
        graph, annotations = self.graph, annotations_of(self.graph)
        if any(node.type in (NodeType.MEM_ALLOC, NodeType.MEM_FREE) for node in self.nodes()):
            return graph.nodes[-1].local_id + 1  # nothing can be removed from such a graph
        handle = calls.call("cuGraphAddEmptyNode", graph.handle, None, 0)
        try:
            return graph._node_at(handle).local_id - (annotations.probes - self._probes)
        finally:
            annotations.probes += 1
            calls.call("cuGraphDestroyNode", handle)


def _number_nested(nodes: tuple[GraphNode, ...], counter: Iterator[int], numbers: dict[int, int]) -> bool:
    """Return False at a body that cannot be seen, after which no number is known."""
    for node in nodes:
        bodies = [body.nodes for body in _bodies(node)]
        if node.type in HOLDERS and not bodies:
            return False
        numbers.update(zip((inner.tools_id for body in bodies for inner in body), counter, strict=False))
        if not all(_number_nested(body, counter, numbers) for body in reversed(bodies)):
            return False
    return True


def _in_update_order(graph: Graph) -> Iterator[GraphNode]:
    """An update pairs nodes by walking back from the sinks, whatever order they were added in."""
    pending, seen = [node for node in graph.nodes if not node.successors], set()
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += node.predecessors
            yield node
            for body in _bodies(node):
                yield from _in_update_order(body)


def node_numbers(executable: GraphExec) -> dict[int, int]:
    """The known numbers of the nodes that `executable` runs now, by their own tools IDs."""
    first, source = executable._first_source, executable._source
    if source is None:
        _ = executable.handle  # raises if it is closed
        raise ValueError("This executable's graph is not known. Wrap it with wrap(executable, graph=...).")
    if source.numbers is None:
        if source is first:
            source.numbers = source.first_numbers()
        elif first and first.is_unchanged() and source.is_unchanged():
            first.numbers = numbers = first.numbers or first.first_numbers()
            pairs = zip(_in_update_order(first.graph), _in_update_order(source.graph), strict=True)
            source.numbers = {
                new.tools_id: numbers[old.tools_id] for old, new in pairs if old.tools_id in numbers
            }
    return source.numbers or {}
