"""A captured graph together with its operator log, and the interface of the passes that rewrite it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from cuda_graphkit._driver import calls
from cuda_graphkit._driver.api import buffer_id
from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay import copy_kernel
from cuda_graphkit.graph import Graph
from cuda_graphkit.graph._contents import addresses_in
from cuda_graphkit.graph.params import CopyParams, FillParams, KernelParams
from cuda_graphkit.interop.base import Region
from cuda_graphkit.interop.operators import Operator, OperatorLog


def refused(detail: str) -> Refused:
    return Refused(Refusal(Kind.CAPTURE_FAILED, detail))


class Access(NamedTuple):
    """The nodes of one operator, which keep their order, and all the memory that they touch."""

    nodes: range
    reads: Sequence[Region]
    writes: Sequence[Region]


class LoggedGraph:
    """One segment's graph. The log numbers nodes across segments, and this one's begin at `first_node`.

    `accesses` covers the nodes whose memory is known, by their positions. `barriers` counts the others.
    """

    def __init__(
        self, graph: Graph, first_node: int, operators: Sequence[Operator], log: OperatorLog
    ) -> None:
        self.graph, self.nodes, self._first_node = graph, graph.nodes, first_node
        self.params: list[Any] = [node.params for node in self.nodes]
        end = first_node + len(self.nodes)  # An operator that reads to the host lies in two segments.
        self.operators = [
            each for each in operators if first_node <= each.nodes.start and each.nodes.stop <= end
        ]
        self.barriers: Counter[str] = Counter()
        self.accesses = list(self._accesses(log))

    def nodes_of(self, operator: Operator) -> range:
        return range(operator.nodes.start - self._first_node, operator.nodes.stop - self._first_node)

    def predecessors(self) -> list[list[int]]:
        positions = {int(node.handle): position for position, node in enumerate(self.nodes)}
        found: list[list[int]] = [[] for _ in self.nodes]
        for source, target, *_ in self.graph._edge_records():
            found[positions[target]].append(positions[source])
        return found

    def note_changed_nodes(self, accesses: list[Access]) -> None:
        """Follow a pass that has removed nodes. The operators no longer describe the graph."""
        self.nodes, self.accesses, self.operators, self.params = self.graph.nodes, accesses, [], []

    def _accesses(self, log: OperatorLog) -> Iterator[Access]:
        params, unclaimed = self.params, set(range(len(self.nodes)))
        for operator in self.operators:
            own = self.nodes_of(operator)
            unclaimed -= set(own)
            if operator.is_known and all(_is_self_contained(params[each]) for each in own):
                undeclared = _undeclared(log, operator, params[own.start : own.stop])
                yield Access(own, operator.reads, [*operator.writes, *undeclared])
            else:
                self.barriers[operator.name] += 1
        self.barriers.update(
            params[each].name
            if isinstance(params[each], KernelParams)
            else self.nodes[each].type.name.lower()
            for each in sorted(unclaimed)
        )
        del self.barriers[copy_kernel.NAME]


class Pass:
    """One rewrite of one capture's graphs. Its methods may raise Refused."""

    name: str  # of its option

    def check_is_possible(self) -> None:
        """Refuse before the capture, if the pass cannot work in this process."""

    def apply(self, graphs: Sequence[LoggedGraph], log: OperatorLog, stream: int) -> list[Future[Any]]:
        """Rewrite the graphs, or else return the work in other threads that has to end first."""
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError


def _undeclared(log: OperatorLog, operator: Operator, params: Sequence[Any]) -> Iterator[Region]:
    """Yield allocations that the nodes point into besides the operator's arrays, such as workspaces."""
    # The end of an array counts as undeclared, since a workspace can begin just there.
    declared = Regions([*operator.reads, *operator.writes])
    written = Regions(operator.writes)
    for each in params:
        has_only_padding = isinstance(each, KernelParams) and log.declares_all(each.name)
        target = each.address if isinstance(each, FillParams) else None
        target = each.destination.address if isinstance(each, CopyParams) else target
        for address in addresses_in(each, in_structs=not has_only_padding):
            if address not in (written if address == target else declared):
                yield log.block_around(address, operator) or _allocation_around(address)


def _is_self_contained(params: object) -> bool:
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
