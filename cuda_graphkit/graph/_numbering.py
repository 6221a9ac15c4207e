"""The numbers that an executable gives its nodes, and that profilers show.

NVIDIA does not document them. tests/profiling/test_numbering.py holds these rules against the driver.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cuda_graphkit._driver import calls
from cuda_graphkit.errors import UnavailableError
from cuda_graphkit.graph.params import NodeParams, NodeType

if TYPE_CHECKING:
    from cuda_graphkit.graph._exec import GraphExec
    from cuda_graphkit.graph._graph import Graph, GraphNode

HOLDERS = (NodeType.GRAPH, NodeType.CONDITIONAL)


def _bodies(node: GraphNode) -> tuple[Graph, ...]:
    try:
        return node.child_graphs
    except UnavailableError:  # an older driver does not show a conditional's bodies
        return ()


def all_nodes(graph: Graph) -> Iterator[GraphNode]:
    """Yield the nodes at any depth, each before those inside it."""
    for node in graph.nodes:
        yield node
        for body in _bodies(node):
            yield from all_nodes(body)


class Source:
    """The graph that an executable runs between two whole updates, and the changes made to single nodes.

    Node numbers are worked out on demand, since IDs may need CUPTI. A node's position counts in the order
    in which an update pairs nodes, so it is the same in each source of one executable.
    """

    def __init__(self, graph: Graph, executable: GraphExec) -> None:
        self.graph, self._executable = graph, weakref.ref(executable)
        self._top_level, self._ids = graph._fingerprint()
        self._probes = graph._probes
        self.numbers: dict[int, int] | None = None
        self.first_launch = executable._launches
        # By position. A whole update replaces all parameters, but leaves nodes disabled.
        self.updated: dict[int, NodeParams] = {}
        self.kernel_owners: dict[int, object] = {}
        self.disabled: frozenset[int] = executable._source.disabled if executable._source else frozenset()
        self.revision = 0  # counts the changes to `updated` and `disabled`
        if self.disabled:
            _ = self.addresses  # while the graph still has the nodes that the update pairs

    @functools.cached_property
    def addresses(self) -> list[int]:
        """The handle of the node at each position."""
        return [int(node.handle) for node in _in_update_order(self.graph)]

    @functools.cached_property
    def positions(self) -> dict[int, int]:
        return {address: position for position, address in enumerate(self.addresses)}

    def changes(self) -> dict[int, NodeParams]:
        """The parameters of the changed nodes by their handles, with None for a disabled node."""
        changed = {**self.updated, **dict.fromkeys(self.disabled)}
        return {self.addresses[position]: params for position, params in changed.items()}

    def executable(self) -> GraphExec | None:
        """Return the executable, or None if it no longer runs this graph."""
        found = self._executable()
        return found if found is not None and not found.closed and found._source is self else None

    def nodes(self) -> Iterator[GraphNode]:
        return all_nodes(self.graph)

    def is_unchanged(self) -> bool:
        if self.graph.closed:
            return False
        addresses, ids = self.graph._fingerprint()
        return addresses == self._top_level and self._ids in (None, ids)

    def first_numbers(self) -> dict[int, int]:
        """Top-level nodes keep their local IDs. Nested ones count on from the graph's next local ID."""
        nodes = self.graph.nodes
        if not self.is_unchanged():
            addresses, ids = set(memoryview(self._top_level).cast("Q")), set(self._ids or ())
            kept = [n for n in nodes if (n.tools_id in ids if ids else int(n.handle) in addresses)]
            return {node.tools_id: node.local_id for node in kept}
        numbers = {node.tools_id: node.local_id for node in nodes}
        if any(node.type in HOLDERS for node in nodes):
            _number_nested(nodes, itertools.count(self._next_local_id()), numbers)
        return numbers

    def _next_local_id(self) -> int:
        """Return the local ID that the graph would have given its next node when it was instantiated.

        Removed nodes have used up IDs too, so the only way to find out is to add a node and remove it.
        """
        graph = self.graph
        if any(node.type in (NodeType.MEM_ALLOC, NodeType.MEM_FREE) for node in self.nodes()):
            return graph.nodes[-1].local_id + 1  # nothing can be removed from such a graph
        handle = calls.call("cuGraphAddEmptyNode", graph.handle, None, 0)
        try:
            return graph.nodes[-1].local_id - (graph._probes - self._probes)
        finally:
            graph._probes += 1
            calls.call("cuGraphDestroyNode", handle)


def _number_nested(nodes: tuple[GraphNode, ...], counter: Iterator[int], numbers: dict[int, int]) -> bool:
    """Number the nodes inside `nodes`. Return False at a hidden body, after which no number is known."""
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


def source_of(executable: GraphExec) -> Source:
    _ = executable.handle  # raises if it is closed
    if executable._source is None:
        raise ValueError("This executable's graph is not known. Wrap it with wrap(executable, graph=...).")
    return executable._source


def node_numbers(executable: GraphExec) -> dict[int, int]:
    """The known numbers of the nodes that `executable` runs now, by their own tools IDs."""
    first, source = executable._first_source, source_of(executable)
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
