"""Leaves a captured graph with only the edges that its nodes' memory calls for. See policy/overlap.py."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from cuda_graphkit._driver import calls
from cuda_graphkit._driver.api import buffer_id
from cuda_graphkit.cache.capture.dependencies import Access, depth_of, true_dependencies
from cuda_graphkit.cache.capture.lanes import in_lanes
from cuda_graphkit.cache.checks.watch import Watch
from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.cache.memory.resources import GraphResources
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay import copy_kernel
from cuda_graphkit.graph import Graph, GraphNode, NodeType
from cuda_graphkit.graph._contents import addresses_in
from cuda_graphkit.graph._graph import count_nodes
from cuda_graphkit.graph._stream import capturing_graph
from cuda_graphkit.graph.params import CopyParams, FillParams, KernelParams
from cuda_graphkit.interop.base import Region
from cuda_graphkit.interop.operators import Operator, OperatorLog

# The sets of nodes take memory by the square of their number.
MOST_NODES = 30_000
FIXED_IN_PLACE = (NodeType.MEM_ALLOC, NodeType.MEM_FREE, NodeType.CONDITIONAL)


def _refused(detail: str, remedy: str = "") -> Refused:
    return Refused(Refusal(Kind.CAPTURE_FAILED, detail, remedy=remedy))


def _work_of(graphs: Sequence[Graph]) -> Counter[object]:
    """Without addresses and copies, since under a dispatch mode some operators no longer work in place."""
    kernels = (node.params for graph in graphs for node in graph.nodes)
    return Counter(each[:3] for each in kernels if isinstance(each, KernelParams))


class Widening:
    """One capture's operators, and what became of its edges. `plain` is an earlier capture of the call."""

    log: OperatorLog

    def __init__(self, plain: GraphResources, spare_bytes: int) -> None:
        self.spare_bytes = spare_bytes
        self.depths = 0, 0  # before and after
        self.barriers: Counter[str] = Counter()
        self._plain = plain

    def prepare(self, watch: Watch, resources: GraphResources, stream: int) -> None:
        """Raises Refused if no node could move."""
        nodes = [node for graph in self._plain.graphs for node in graph.nodes]
        if len(nodes) > MOST_NODES:
            raise _refused(f"it has over {MOST_NODES:,} nodes")
        if any(node.type in FIXED_IN_PLACE for node in nodes):
            raise _refused("the driver does not change a graph with allocation or conditional nodes")
        codes = [code for code, _ in watch.walk.reach.codes.values()]
        if any(library.runs_compiled_code(code) for library in watch.libraries for code in codes):
            raise _refused("it runs compiled code, whose kernels are all barriers")

        def nodes_so_far() -> int:
            graphs = [*(int(each.handle) for each in resources.graphs), capturing_graph(stream)]
            return sum(count_nodes(each) for each in graphs if each)

        involved = (each for each in watch.libraries if watch.involves(each))
        log = next(
            filter(None, (each.operator_log(nodes_so_far, self.spare_bytes) for each in involved)), None
        )
        if log is None:
            raise _refused("its libraries do not say what memory their kernels use, so all are barriers")
        self.log = log

    def record(self, stack: ExitStack, watch: Watch, hear: Callable[..., Any]) -> Callable[..., Any]:
        """Return what is to `hear` of marked functions, whose stops are planned off the record."""
        self.log.record(stack, lambda function: watch.hidden_code.add(id(function.__code__)))

        def hear_unlogged(*args: Any) -> Any:
            with self.log.paused():
                return hear(*args)

        return hear_unlogged

    def apply(self, resources: GraphResources) -> None:
        """The resources keep copies of their graphs as they were captured."""
        if _work_of(resources.graphs) != _work_of(self._plain.graphs):
            raise _refused("the library chooses other kernels while its operators are watched")
        operators, offset, depths = self.log.operators(), 0, []
        with calls.relaxed_capture_mode():
            for graph in resources.graphs:
                nodes = graph.nodes
                own = [each for each in operators if offset <= each.nodes.start < offset + len(nodes)]
                accesses = list(self._accesses(own, nodes, offset))
                resources.as_captured.append(graph.clone())
                depths.append(_rewire(graph, nodes, accesses))
                offset += len(nodes)
        self.depths = sum(before for before, _ in depths), sum(after for _, after in depths)

    def _accesses(
        self, operators: Sequence[Operator], nodes: Sequence[GraphNode], offset: int
    ) -> Iterator[Access]:
        params: list[Any] = [node.params for node in nodes]
        unclaimed = set(range(len(nodes)))
        for operator in operators:
            own = range(operator.nodes.start - offset, operator.nodes.stop - offset)
            unclaimed -= set(own)
            if operator.is_known and all(_is_plain(params[each]) for each in own):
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
        """The memory around each other address in its nodes, such as a library's workspace."""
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


def _is_plain(params: object) -> bool:
    """Whether a node can run beside others, and touches nothing but what its addresses lead to."""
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
    """Return its depth before and after. An edge that stays keeps its data, and new ones are ordinary."""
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
