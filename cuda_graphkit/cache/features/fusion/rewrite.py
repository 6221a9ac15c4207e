"""Replaces groups of a captured graph's nodes with fused kernels."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from cuda_graphkit._driver import calls
from cuda_graphkit.cache.features.fusion.checks import FormulaChecks, packed
from cuda_graphkit.cache.features.fusion.compiler import CompileError, Compiler, nvrtc_version
from cuda_graphkit.cache.features.fusion.groups import groups_of
from cuda_graphkit.cache.features.fusion.source import BLOCK, Kernel
from cuda_graphkit.cache.features.passes.logged_graph import Access, LoggedGraph, Pass, refused
from cuda_graphkit.cache.reasons import first_line
from cuda_graphkit.cache.state._ambient import where
from cuda_graphkit.graph._annotations import Mark, annotations_of
from cuda_graphkit.graph._driver_params import kernel_struct
from cuda_graphkit.graph.params import KernelParams
from cuda_graphkit.interop.elementwise import Formula
from cuda_graphkit.interop.operators import Operator, OperatorLog


class Replacement(NamedTuple):
    """Some consecutive nodes, by their positions in the graph, and the kernel that does their work."""

    nodes: range
    kernel: Kernel
    operators: list[str]


def _runs(logged: LoggedGraph, expressions: Mapping[Formula, str]) -> Iterator[list[Operator]]:
    """Yield each run of element-wise operators whose nodes form a chain with no other edge."""
    predecessors, successors = logged.predecessors(), [0] * len(logged.nodes)
    for sources in predecessors:
        for source in sources:
            successors[source] += 1

    def is_chained(node: int) -> bool:
        return predecessors[node] == [node - 1] and successors[node - 1] == 1

    run: list[Operator] = []
    for operator in logged.operators:
        nodes = logged.nodes_of(operator)
        if operator.step and operator.step.formula in expressions and all(map(is_chained, nodes[1:])):
            if run and not (run[-1].nodes.stop == operator.nodes.start and is_chained(nodes.start)):
                yield run
                run = []
            run.append(operator)
    yield run


def _replacements(logged: LoggedGraph, expressions: Mapping[Formula, str]) -> Iterator[Replacement]:
    for run in _runs(logged, expressions):
        steps = [each.step for each in run if each.step]
        for group, kernel in groups_of(steps, [each.nodes[-1] for each in run], expressions):
            nodes = range(logged.nodes_of(run[group.start]).start, logged.nodes_of(run[group[-1]]).stop)
            if any(isinstance(logged.params[each], KernelParams) for each in nodes):
                yield Replacement(nodes, kernel, [steps[each].name for each in group])


class FusionPass(Pass):
    """Fuses the graphs of one capture, on whose `stream` it also compares formulas with eager."""

    name = "fuse"

    def __init__(self) -> None:
        self._counts = 0, 0  # of the nodes before and after

    def check_is_possible(self) -> None:
        if isinstance(problem := nvrtc_version(), str):
            raise refused(problem)

    def apply(self, graphs: Sequence[LoggedGraph], log: OperatorLog, stream: int) -> list[Future[Any]]:
        compiler = Compiler(where(None)[0])
        steps = (each.step for logged in graphs for each in logged.operators if each.step)
        checks = FormulaChecks(steps, log, compiler, stream)
        if not (unfinished := compiler.request(checks.kernels())):
            checks.run()
        # While the checks compile, so do the kernels that will be needed if they pass.
        plans = [list(_replacements(each, checks.expressions())) for each in graphs]
        unfinished += compiler.request(each.kernel for plan in plans for each in plan)
        if not unfinished:
            before = sum(len(each.nodes) for each in graphs)
            try:
                for logged, plan in zip(graphs, plans, strict=True):
                    _replace(logged, plan, compiler)
            except CompileError as error:
                raise refused(f"NVRTC refused a kernel ({first_line(error)})") from error
            self._counts = before, sum(len(each.nodes) for each in graphs)
        return unfinished

    def describe(self) -> str:
        return "{:,} kernels and copies before and {:,} after".format(*self._counts)


def _replace(logged: LoggedGraph, plan: Sequence[Replacement], compiler: Compiler) -> None:
    """Give one node of each group the fused kernel, so that it keeps its ID and labels. Remove the others."""
    graph, nodes, kept = logged.graph, logged.nodes, list(range(len(logged.nodes)))
    for group, kernel, operators in plan:
        chosen = next(each for each in group if isinstance(logged.params[each], KernelParams))
        kept[group.start : group.stop] = [chosen] * len(group)
        launch = logged.params[chosen]._replace(
            grid=(kernel.blocks, 1, 1), block=(BLOCK, 1, 1), shared_memory=0
        )
        arguments = packed(kernel)
        struct = kernel_struct(launch, compiler.function_of(kernel), arguments)
        calls.call("cuGraphKernelNodeSetParams", nodes[chosen].handle, struct)
        annotations_of(graph).marks.append(Mark(f"fused {', '.join(operators)}", {}, chosen, chosen + 1))
    # The edges into and out of a group move to its remaining node.
    edges = {(source, target) for target, sources in enumerate(logged.predecessors()) for source in sources}
    moved = {(kept[source], kept[target]) for source, target in edges if kept[source] != kept[target]} - edges
    handles = [int(each.handle) for each in nodes]
    graph._change_edges([], [(handles[source], handles[target], 0, 0, 0) for source, target in sorted(moved)])
    for position, node in enumerate(nodes):
        if kept[position] != position:
            calls.call("cuGraphDestroyNode", node.handle)

    remaining = sorted(set(kept))

    def renumbered(old: range) -> range:
        first = bisect.bisect_left(remaining, kept[old.start])
        return range(first, first + len({kept[each] for each in old}))

    fused = {each for replacement in plan for each in replacement.nodes}
    accesses = [
        each._replace(nodes=renumbered(each.nodes))
        for each in logged.accesses
        if each.nodes.start not in fused
    ]
    accesses += (Access(renumbered(each.nodes), each.kernel.reads, each.kernel.writes) for each in plan)
    logged.note_changed_nodes(sorted(accesses, key=lambda each: each.nodes.start))
