"""Reads a live graph into a document."""

from __future__ import annotations

import functools
import math
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from cuda_graphkit._driver import calls
from cuda_graphkit._gc import collector_paused
from cuda_graphkit.document import GraphDocument, model
from cuda_graphkit.document._attributes import unusual_attributes
from cuda_graphkit.document._document import FORMAT, version_for
from cuda_graphkit.document._ids import next_gid
from cuda_graphkit.errors import UnavailableError
from cuda_graphkit.graph import params
from cuda_graphkit.graph._annotations import Mark, annotations_of, marks_of
from cuda_graphkit.graph._kernel_bytes import PLAUSIBLE_ADDRESSES, aligned_words, meaningful_bytes
from cuda_graphkit.graph._numbering import Source, node_numbers, source_of
from cuda_graphkit.graph._tensors import PortFinder

if TYPE_CHECKING:
    from cuda_graphkit.graph._exec import GraphExec
    from cuda_graphkit.graph._graph import Graph, GraphNode

T = TypeVar("T")
Changes = dict[int, params.NodeParams]


def export(graph: Graph) -> GraphDocument:
    return _document(graph, list(graph._sources), {})


def export_executable(executable: GraphExec) -> GraphDocument:
    source = source_of(executable)
    return _document(source.graph, [source], source.changes())


def _document(graph: Graph, sources: list[Source], changes: Changes) -> GraphDocument:
    annotations = annotations_of(graph)
    graphs = Exporter(annotations.tensors, changes, with_ids=True).read(graph)
    described = (_executable(source, graphs) for source in sources)
    executables = sorted(filter(None, described), key=lambda each: each.id)
    annotations.gid = gid = annotations.gid or next_gid()
    tensors, name = list(annotations.tensors), annotations.name
    version = version_for(graphs, tensors, name)
    return GraphDocument(FORMAT, version, os.getpid(), gid, graphs, executables, tensors, name)


def _executable(source: Source, graphs: list[model.GraphBody]) -> model.Executable | None:
    executable = source.executable()
    if executable is None:
        return None
    numbers = node_numbers(executable)
    by_graph = [[numbers.get(node.tools_id) for node in body.nodes] for body in graphs]
    return model.Executable(
        executable.id, by_graph, source.first_launch, executable._launches - source.first_launch
    )


def outline(graph: Graph) -> GraphDocument:
    """Export only the graph's work, for comparing. Positions replace IDs, which could load CUPTI."""
    graphs = Exporter([], {}, with_ids=False).read(graph)
    return GraphDocument(FORMAT, version_for(graphs, []), 0, 0, graphs, [], [])


def _label(mark: Mark) -> model.Label:
    def plain(value: object) -> str | int | float | bool | None:
        if (
            value is None
            or type(value) in (str, int, bool)
            or (type(value) is float and math.isfinite(value))
        ):
            return value  # type: ignore[return-value]
        return str(value)

    return model.Label(mark.name, {key: plain(value) for key, value in mark.metadata.items()})


def _labels_by_id(marks: list[Mark], count: int) -> dict[int, tuple[model.Label, ...]]:
    found: dict[int, tuple[model.Label, ...]] = {}
    for mark in marks:
        label = _label(mark)
        for local_id in range(mark.start, count if mark.stop is None else mark.stop):
            found[local_id] = (*found.get(local_id, ()), label)
    return found


class Exporter:
    """Describes a graph and its nested graphs, with `changes` as ``Source.changes`` gives them."""

    def __init__(self, tensors: list[model.Tensor], changes: Changes, with_ids: bool) -> None:
        self.graphs: list[model.GraphBody] = []
        self.finder = PortFinder(tensors) if tensors else None
        self.changes, self.with_ids = changes, with_ids
        self.allocations: list[range] = []
        self.is_known_to_driver = functools.cache(calls.memory_type)
        self.values: dict[Any, Any] = {}

    def shared(self, value: T) -> T:
        """Nodes repeat long names and the same shapes, so keep each immutable value once."""
        found: T = self.values.setdefault(value, value)
        return found

    def read(self, graph: Graph) -> list[model.GraphBody]:
        with collector_paused():
            self.add(graph)
        return self.graphs

    def add(self, graph: Graph) -> int:
        body = model.GraphBody(graph.id if self.with_ids else 0, [], [])
        position = len(self.graphs)
        self.graphs.append(body)
        ids: dict[int, int] = {}
        for address, live in graph._passing_nodes():
            ids[address] = local_id = live.local_id if self.with_ids else len(ids)
            body.nodes.append(self.node(live, address, local_id))
        if self.with_ids:
            labels = _labels_by_id(marks_of(graph), max(ids.values(), default=0) + 1)
            for node in body.nodes:
                node.labels = labels.get(node.local_id, ())
        body.edges = [
            model.Edge(ids[source], ids[target], *data) for source, target, *data in graph._edge_records()
        ]
        return position

    def node(self, live: GraphNode, address: int, local_id: int) -> model.Node:
        is_changed = address in self.changes
        node_type = params.NodeType.EMPTY if is_changed and self.changes[address] is None else live.type
        node = model.Node(
            local_id, live.tools_id if self.with_ids else 0, self.shared(node_type.name.lower())
        )
        # Before CUDA 13.2 the driver does not show what is inside a conditional node.
        with suppress(UnavailableError):
            self.describe(node, self.changes[address] if is_changed else live.params)
            if node_type in (params.NodeType.GRAPH, params.NodeType.CONDITIONAL):
                node.children = tuple(self.add(child) for child in live.child_graphs)
        if node.kernel:
            node.kernel.attributes = unusual_attributes(live._attribute)
        if self.finder:
            node.ports = self.finder.ports(node)
        return node

    def describe(self, node: model.Node, details: object) -> None:
        if isinstance(details, params.KernelParams):
            arguments = tuple(map(self.argument, details.arguments, meaningful_bytes(details)))
            name, grid, block = self.shared(details[:3])
            node.kernel = model.Kernel(
                name,
                grid,
                block,
                details.shared_memory,
                arguments,
                details.cluster,
                details.cooperative,
                details.priority,
            )
        elif isinstance(details, params.CopyParams):
            source, destination = (model.Endpoint(*side) for side in details[:2])  # type: ignore[arg-type]
            node.copy = model.Copy(source, destination, details.extent)
        elif isinstance(details, params.FillParams):
            node.fill = model.Fill(*details)
        elif isinstance(details, params.MemoryParams):
            node.memory = model.Memory(*details)
            self.allocations.append(range(details.address, details.address + (details.size or 0)))
        elif isinstance(details, params.ConditionalParams):
            node.condition = details.kind

    def argument(self, data: bytes, part: slice | None) -> model.Argument:
        pointers = tuple(
            8 * index
            for index, word in enumerate(aligned_words(data))
            if word in PLAUSIBLE_ADDRESSES
            and (self.is_known_to_driver(word) or any(word in each for each in self.allocations))
        )
        return model.Argument(*self.shared((data, part and (part.start, part.stop), pointers)))
