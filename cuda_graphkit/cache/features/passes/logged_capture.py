"""Captures a call with a log of its operators, and applies the passes to its graphs."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from cuda_graphkit._driver import calls
from cuda_graphkit.cache.capture.capture import Capture
from cuda_graphkit.cache.capture.feature import Feature
from cuda_graphkit.cache.features.breaks.replay import Segment
from cuda_graphkit.cache.features.fusion.rewrite import FusionPass
from cuda_graphkit.cache.features.overlap.dependencies import depth_of
from cuda_graphkit.cache.features.overlap.rewrite import OverlapPass
from cuda_graphkit.cache.features.passes.logged_graph import LoggedGraph, Pass, refused
from cuda_graphkit.cache.options import Options
from cuda_graphkit.cache.table._table import Entry
from cuda_graphkit.graph import Graph, NodeType
from cuda_graphkit.graph._graph import count_nodes
from cuda_graphkit.graph._stream import capturing_graph
from cuda_graphkit.graph.params import KernelParams
from cuda_graphkit.interop.operators import OperatorLog

# Each node has a set of ancestors, so the memory needed grows with the square of the number of nodes.
MOST_NODES = 30_000
FIXED_IN_PLACE = (NodeType.MEM_ALLOC, NodeType.MEM_FREE, NodeType.CONDITIONAL)


def _kernels_of(graphs: Sequence[Graph]) -> Counter[object]:
    """Count the kernels by name, grid and block, to compare two captures of one call.

    Addresses and copies are left out, because under a dispatch mode some operators no longer work in place.
    """
    kernels = (node.params for graph in graphs for node in graph.nodes)
    return Counter(each[:3] for each in kernels if isinstance(each, KernelParams))


def passes_for(options: Options) -> list[Pass]:
    return [*([FusionPass()] if options.fuse else ()), *([OverlapPass()] if options.overlap else ())]


class LoggedCapture(Feature):
    """Logs the operators of one capture, and then rewrites its graphs.

    `plain` is an earlier capture of the same call. Up to `spare_bytes` of freed memory are kept from reuse,
    since an operator that reuses a block has to wait for all that used it before, and cannot be fused with
    them.
    """

    needs_replay = True  # Under its operator log, a library may choose other kernels than eager.
    log: OperatorLog

    def __init__(self, plain: Entry, spare_bytes: int, options: Options) -> None:
        self.spare_bytes, self.passes, self._has_steps = spare_bytes, passes_for(options), options.fuse
        self.depths = 0, 0  # before and after
        self.unfinished: list[Future[Any]] = []  # if a pass has refused because it waits for these
        self._plain = plain.resources
        self._plain_segments: list[Segment] = plain.segmented.segments if plain.segmented else []

    def join(self, capture: Capture) -> LoggedCapture:
        """Create the log before the capture begins. Raise Refused if no pass could do anything."""
        tracer, resources, stream = capture.tracer, capture.resources, capture.streams.captured
        for each in self.passes:
            each.check_is_possible()
        nodes = [node for graph in self._plain.graphs for node in graph.nodes]
        if len(nodes) > MOST_NODES:
            raise refused(f"it has over {MOST_NODES:,} nodes")
        if any(node.type in FIXED_IN_PLACE for node in nodes):
            raise refused("the driver does not change a graph with allocation or conditional nodes")
        codes = [code for code, _ in tracer.trace.codes.values()]
        if any(library.runs_compiled_code(code) for library in tracer.libraries for code in codes):
            raise refused("it runs compiled code, whose kernels are all barriers")

        def nodes_so_far() -> int:
            graphs = [*(int(each.handle) for each in resources.graphs), capturing_graph(stream)]
            return sum(count_nodes(each) for each in graphs if each)

        involved = (each for each in tracer.libraries if tracer.involves(each))
        logs = (each.operator_log(nodes_so_far, self.spare_bytes, self._has_steps) for each in involved)
        if (log := next(filter(None, logs), None)) is None:
            raise refused("its libraries do not say what memory their kernels use, so all are barriers")
        self.log, self._tracer, self._resources = log, weakref.ref(tracer), resources
        self._stream = capture.place.stream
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
        if _kernels_of(resources.graphs) != _kernels_of(self._plain.as_captured or self._plain.graphs):
            raise refused("the library chooses other kernels while its operators are logged")
        operators, graphs, first_node = self.log.operators(), list[LoggedGraph](), 0
        with calls.relaxed_capture_mode():
            for graph in resources.graphs:
                graphs.append(LoggedGraph(graph, first_node, operators, self.log))
                resources.as_captured.append(graph.clone())
                first_node += len(graphs[-1].nodes)
            before = sum(depth_of(each.predecessors()) for each in graphs)
            for each_pass in self.passes:
                if unfinished := each_pass.apply(graphs, self.log, self._stream):
                    self.unfinished = unfinished
                    raise refused("its kernels are being compiled")
            self.depths = before, sum(depth_of(each.predecessors()) for each in graphs)

    def on_entry(self, entry: Entry) -> None:
        """Refuse a graph whose forks could not be resumed, which needs the allocations that eager makes."""
        pairs = zip(entry.segmented.segments if entry.segmented else (), self._plain_segments, strict=False)
        for own, plain in ((one.temporaries, other.temporaries) for one, other in pairs):
            if own is not None and plain is not None and not plain.can_be_filled_from(own):
                raise refused("the library allocates other arrays while its operators are logged")
