"""Rewrites a captured graph's edges, leaving only those that its nodes' memory accesses call for.

The library's operator log says which nodes each operator added, and which arrays it read and wrote. A node
that no known operator accounts for is a barrier: it waits for all earlier nodes, and all later ones for it.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from cuda_graphkit._driver import calls
from cuda_graphkit._driver.api import buffer_id
from cuda_graphkit.cache.capture.capture import Capture
from cuda_graphkit.cache.capture.feature import Feature
from cuda_graphkit.cache.features.breaks.replay import Segment
from cuda_graphkit.cache.features.overlap.dependencies import Access, depth_of, true_dependencies
from cuda_graphkit.cache.features.overlap.lanes import in_lanes
from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay import copy_kernel
from cuda_graphkit.cache.table._table import Entry
from cuda_graphkit.graph import Graph, GraphNode, NodeType
from cuda_graphkit.graph._contents import addresses_in
from cuda_graphkit.graph._graph import count_nodes
from cuda_graphkit.graph._stream import capturing_graph
from cuda_graphkit.graph.params import CopyParams, FillParams, KernelParams
from cuda_graphkit.interop.base import Region
from cuda_graphkit.interop.operators import Operator, OperatorLog

# Each node has a set of ancestors, so the memory needed grows with the square of the number of nodes.
MOST_NODES = 30_000
FIXED_IN_PLACE = (NodeType.MEM_ALLOC, NodeType.MEM_FREE, NodeType.CONDITIONAL)


def _refusal(detail: str, remedy: str = "") -> Refused:
    return Refused(Refusal(Kind.CAPTURE_FAILED, detail, remedy=remedy))


def _kernels_of(graphs: Sequence[Graph]) -> Counter[object]:
    """Count the kernels by name, grid and block, to compare two captures of one call.

    Addresses and copies are left out, because under a dispatch mode some operators no longer work in place.
    """
    kernels = (node.params for graph in graphs for node in graph.nodes)
    return Counter(each[:3] for each in kernels if isinstance(each, KernelParams))


class OverlapPass(Feature):
    """Logs the operators of one capture, and then rewrites its graphs.

    `serial` is an earlier capture of the same call. Up to `spare_bytes` of freed memory are kept from reuse,
    since an operator that reuses a block has to wait for all that used it before.
    """

    needs_replay = True  # Under its operator log, a library may choose other kernels than eager.
    log: OperatorLog

    def __init__(self, serial: Entry, spare_bytes: int) -> None:
        self.spare_bytes = spare_bytes
        self.depths = 0, 0  # before and after
        self.barriers: Counter[str] = Counter()
        self._serial = serial.resources
        self._serial_segments: list[Segment] = serial.segmented.segments if serial.segmented else []

    def join(self, capture: Capture) -> OverlapPass:
        """Create the log before the capture begins. Raise Refused if no edge could be removed anyway."""
        tracer, resources, stream = capture.tracer, capture.resources, capture.streams.captured
        nodes = [node for graph in self._serial.graphs for node in graph.nodes]
        if len(nodes) > MOST_NODES:
            raise _refusal(f"it has over {MOST_NODES:,} nodes")
        if any(node.type in FIXED_IN_PLACE for node in nodes):
            raise _refusal("the driver does not change a graph with allocation or conditional nodes")
        codes = [code for code, _ in tracer.trace.codes.values()]
        if any(library.runs_compiled_code(code) for library in tracer.libraries for code in codes):
            raise _refusal("it runs compiled code, whose kernels are all barriers")

        def nodes_so_far() -> int:
            graphs = [*(int(each.handle) for each in resources.graphs), capturing_graph(stream)]
            return sum(count_nodes(each) for each in graphs if each)

        involved = (each for each in tracer.libraries if tracer.involves(each))
        logs = (each.operator_log(nodes_so_far, self.spare_bytes) for each in involved)
        if (log := next(filter(None, logs), None)) is None:
            raise _refusal("its libraries do not say what memory their kernels use, so all are barriers")
        self.log, self._tracer, self._resources = log, weakref.ref(tracer), resources
        return self

    def during(self, stack: ExitStack) -> None:
        tracer = self._tracer()
        assert tracer is not None
        self.log.record(stack, lambda function: tracer.hidden_code.add(id(function.__code__)))

    def during_break(self, stack: ExitStack) -> None:
        stack.enter_context(self.log.paused())

    def after(self) -> None:
        """Rewrite each segment's graph. A copy of each as it was captured is kept, for audits."""
        resources = self._resources
        if _kernels_of(resources.graphs) != _kernels_of(self._serial.graphs):
            raise _refusal("the library chooses other kernels while its operators are logged")
        operators, offset, depths = self.log.operators(), 0, []
        with calls.relaxed_capture_mode():
            for graph in resources.graphs:
                nodes = graph.nodes
                end = offset + len(nodes)  # An operator that reads to the host lies in two segments.
                own = [each for each in operators if offset <= each.nodes.start and each.nodes.stop <= end]
                accesses = list(self._accesses(own, nodes, offset))
                resources.as_captured.append(graph.clone())
                depths.append(_rewire(graph, nodes, accesses))
                offset += len(nodes)
        self.depths = sum(before for before, _ in depths), sum(after for _, after in depths)

    def on_entry(self, entry: Entry) -> None:
        """Refuse a graph whose forks could not be resumed, which needs the allocations that eager makes."""
        pairs = zip(entry.segmented.segments if entry.segmented else (), self._serial_segments, strict=False)
        for own, serial in ((one.temporaries, other.temporaries) for one, other in pairs):
            if own is not None and serial is not None and not serial.can_be_filled_from(own):
                raise _refusal("the library allocates other arrays while its operators are logged")

    def _accesses(
        self, operators: Sequence[Operator], nodes: Sequence[GraphNode], offset: int
    ) -> Iterator[Access]:
        """Yield the memory that each known operator touches, and count all other nodes as barriers."""
        params: list[Any] = [node.params for node in nodes]
        unclaimed = set(range(len(nodes)))
        for operator in operators:
            own = range(operator.nodes.start - offset, operator.nodes.stop - offset)
            unclaimed -= set(own)
            if operator.is_known and all(_can_overlap(params[each]) for each in own):
                undeclared = self._undeclared(operator, params[own.start : own.stop])
                yield Access(own, operator.reads, [*operator.writes, *undeclared])
            else:
                self.barriers[operator.name] += 1
        self.barriers.update(
            params[each].name if isinstance(params[each], KernelParams) else nodes[each].type.name.lower()
            for each in sorted(unclaimed)
        )
        del self.barriers[copy_kernel.NAME]

    def _undeclared(self, operator: Operator, params: Sequence[Any]) -> Iterator[Region]:
        """Yield allocations that the nodes point into besides the operator's arrays, such as workspaces."""
        # A kernel may be given the end of an array.
        declared = Regions((first, end + 1) for first, end in (*operator.reads, *operator.writes))
        written = Regions(operator.writes)
        for each in params:
            has_only_padding = isinstance(each, KernelParams) and self.log.declares_all(each.name)
            target = each.address if isinstance(each, FillParams) else None
            target = each.destination.address if isinstance(each, CopyParams) else target
            for address in addresses_in(each, in_structs=not has_only_padding):
                if address not in (written if address == target else declared):
                    yield self.log.block_around(address, operator) or _allocation_around(address)


def _can_overlap(params: object) -> bool:
    """Return whether a node can run beside others, and touches only the memory that it points to."""
    if isinstance(params, CopyParams):
        sides = params.source, params.destination
        return all(calls.memory_type(each.address) == calls.DEVICE_MEMORY for each in sides)
    return isinstance(params, FillParams) or (isinstance(params, KernelParams) and not params.cooperative)


def _allocation_around(address: int) -> Region:
    if not buffer_id(address):
        return address, address
    first, size = calls.call("cuMemGetAddressRange", address)
    return int(first), int(first) + size


def _rewire(graph: Graph, nodes: Sequence[GraphNode], accesses: Sequence[Access]) -> tuple[int, int]:
    """Change the graph's edges, and return its depth before and after.

    An edge that stays keeps its data. New edges are ordinary, since a programmatic one could race.
    """
    handles = [int(node.handle) for node in nodes]
    numbers = {handle: number for number, handle in enumerate(handles)}
    records = list(graph._edge_records())
    captured: list[list[int]] = [[] for _ in nodes]
    for source, target, *_ in records:
        captured[numbers[target]].append(numbers[source])
    needed = in_lanes(captured, true_dependencies(captured, accesses))
    added = [
        (handles[source], handles[target], 0, 0, 0)
        for target, sources in enumerate(needed)
        for source in reversed(sources)
        if source not in captured[target]
    ]
    graph._change_edges([each for each in records if numbers[each[0]] not in needed[numbers[each[1]]]], added)
    return depth_of(captured), depth_of(needed)
