"""The backward passes of the nodes that history.py makes. They collect gradients, and run the tape."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from cuda_graphkit.interop.base import Uncacheable
from cuda_graphkit.interop.pytorch.autograd.backward import ENGINE, run_engine
from cuda_graphkit.interop.pytorch.autograd.dependencies import members
from cuda_graphkit.interop.pytorch.autograd.nodes import add_node
from cuda_graphkit.interop.pytorch.autograd.replayed_call import ReplayedCall

SECOND_ORDER = Uncacheable(
    "its gradient is differentiated again (create_graph=True), which a graph of the backward pass cannot be",
    "Make such calls through `.__wrapped__`, so that the others can replay",
)


class InputGroup(NamedTuple):
    """The inputs on which exactly these `results` depend."""

    results: int
    edges: list[int]  # their indices among TapeBackward's edges
    positions: list[int]  # their indices among the call's arrays
    edge_set: int


class Producer(NamedTuple):
    """One node of the tape that produces results."""

    outputs: list[int]  # which results
    views: frozenset[int]  # the indices in `outputs` of those that share their memory with another result
    later_results: int
    all_input_groups: int
    # The input nodes and gates that its result node is linked to, except those behind another gate.
    input_groups: list[int]
    gates: list[int]


class Gate(NamedTuple):
    """Weak references to a gate, to the result node behind it, and to that node's results."""

    node: Callable[[], Any]
    result_node: Callable[[], Any]
    results: list[Callable[[], Any]]

    def is_observed(self) -> bool:
        if (node := self.result_node()) is not None and node.has_hooks:
            return True
        return any((result := each()) is not None and result.retains_grad for each in self.results)


@dataclass
class EngineRun:
    """One call's state during one run of the engine, as started by `backward()` or `autograd.grad`."""

    is_partial: bool  # only certain gradients are asked for
    wanted_groups: list[InputGroup]
    observed: list[int]  # the producers whose gates pass on a gradient
    gradients: list[Any]  # for each result
    replaced: int = 0  # the results whose gradients already include what later results contribute
    visited: int = 0  # the producers whose nodes have run
    with_gradients: int = 0  # those of them that had any gradient
    groups_to_come: int = 0
    # Whether a gradient has arrived since the tape last computed these.
    inputs_are_stale: bool = False
    results_are_stale: bool = False
    found: dict[int, Any] = field(default_factory=dict)  # by edge, as the tape last computed them
    second_order: dict[int, Any] = field(default_factory=dict)  # by edge, to be added to those
    passed_on: dict[int, tuple[Any, int]] = field(default_factory=dict)  # by result, each with its version
    tokens: Sequence[Any] = ()  # of the input nodes, under create_graph=True


class GradientFlow:
    """Takes one replayed call's gradients from its result nodes to its input nodes.

    The nodes hold this object, so it refers to them only weakly.
    """

    def __init__(self, call: ReplayedCall, input_groups: list[InputGroup], producers: list[Producer]) -> None:
        self.call, self._groups, self._producers = call, input_groups, producers
        self.input_nodes: list[Callable[[], Any]] = []
        self.gates: dict[int, Gate] = {}  # by producer
        self._runs: dict[int, EngineRun] = {}

    def _current_run(self) -> EngineRun:
        task = torch._C._current_graph_task_id()
        if (run := self._runs.get(task)) is not None:
            return run
        is_partial = not torch.autograd._is_checkpoint_valid()
        if is_partial:
            # The engine does not say which nodes' gradients it returns, so any result may be observed.
            groups = [
                each for each, node in zip(self._groups, self.input_nodes, strict=True) if _will_run(node)
            ]
            observed = [index for index, gate in self.gates.items() if _will_run(gate.node)]
            ENGINE.queue_callback(partial(self._runs.pop, task, None))
        else:
            groups = self._groups
            observed = [index for index, gate in self.gates.items() if gate.is_observed()]
        run = self._runs[task] = EngineRun(is_partial, groups, observed, [None] * self.call.tape.result_count)
        return run

    def arrive_at_results(self, index: int, tokens: Sequence[Any], gradients: Sequence[Any]) -> None:
        """The backward pass of a result node."""
        run, producer = self._current_run(), self._producers[index]
        run.visited |= 1 << index
        run.groups_to_come |= producer.all_input_groups
        if torch.is_grad_enabled():
            run.tokens = tokens
        for result, gradient in zip(producer.outputs, gradients, strict=True):
            passed, version = run.passed_on.pop(result, (None, 0))
            if gradient is not passed or (passed is not None and passed._version != version):
                run.gradients[result] = gradient
                run.inputs_are_stale = run.results_are_stale = True
                run.replaced |= (passed is not None) << result
                run.with_gradients |= 1 << index

    def pass_gate(self, index: int, _: object) -> Sequence[Any] | None:
        """The backward pass of a gate."""
        run, outputs = self._current_run(), self._producers[index].outputs
        if index not in run.observed:
            return None
        self._run_tape(run, for_inputs=False)
        found = [run.found.pop(result, None) for result in outputs]
        for result, gradient in zip(outputs, found, strict=True):
            if gradient is not None:
                run.passed_on[result] = gradient, gradient._version
        return found

    def leave_at_inputs(self, index: int, _: object) -> Sequence[Any]:
        """The backward pass of an input node."""
        run, edges = self._current_run(), self._groups[index].edges
        self._run_tape(run, for_inputs=True)
        # A parameter can take over its gradient without a copy only if nothing else refers to that.
        found = [run.found.pop(edge, None) for edge in edges]
        if run.second_order:
            found = [
                _sum(run.second_order.pop(edge, None), each) for edge, each in zip(edges, found, strict=True)
            ]
        run.groups_to_come &= ~(1 << index)
        if not run.groups_to_come:
            del self._runs[torch._C._current_graph_task_id()]
            if not (torch.is_grad_enabled() or torch._C._autograd._get_current_graph_task_keep_graph()):
                self.call.free(run.visited)
        return found

    def _run_tape(self, run: EngineRun, for_inputs: bool) -> None:
        """Compute the gradients of the inputs, or of the observed results, unless they are up to date."""
        if not (run.inputs_are_stale if for_inputs else run.results_are_stale):
            return
        call, tape, wanted, targets = self.call, self.call.tape, 0, []
        # One run can serve both purposes, but may have to be repeated, and user code must run only once.
        if for_inputs or not tape.runs_user_code:
            run.inputs_are_stale = False
            for group in run.wanted_groups:
                wanted |= group.edge_set
                targets.append(group.results)
        if not for_inputs:
            run.results_are_stale = False
            for producer in (self._producers[index] for index in run.observed):
                wanted |= sum(1 << result for result in producer.outputs)
                targets.append(producer.later_results)
        call.check(run.with_gradients, targets)
        accumulates = for_inputs and bool(tape.backward.leaves) and not run.is_partial
        args = call.arrays, tape.held, wanted, run.replaced, accumulates
        if torch.is_grad_enabled():
            tape.disable(SECOND_ORDER)
            first = Derivative(self, run.with_gradients, run.tokens)
            found = first.of(lambda gradients: tape.backward(gradients, *args), run.gradients)
        else:
            found = call.run(tape.cached_backward, tape.backward, tuple(run.gradients), *args)
        run.found.update(zip(members(wanted), found, strict=True))

    def groups_behind(self, results: int) -> list[int]:
        """Return the input groups that `results` lead to."""
        return [index for index, group in enumerate(self._groups) if group.results & results]

    def edges_behind(self, results: int) -> list[int]:
        """Return the edges of the inputs that `results` lead to."""
        return [edge for index in self.groups_behind(results) for edge in self._groups[index].edges]

    def add_second_order(self, results: int, gradients: Sequence[Any]) -> None:
        """Have the input nodes add these gradients, one for each of `edges_behind(results)`."""
        run = self._current_run()
        for index in self.groups_behind(results):
            run.groups_to_come |= 1 << index
        for edge, gradient in zip(self.edges_behind(results), gradients, strict=True):
            if edge not in self.call.tape.backward.unwanted:
                run.second_order[edge] = _sum(run.second_order.get(edge), gradient)


class Derivative:
    """Gives a history to gradients that were computed under create_graph=True.

    The tape runs eagerly, and autograd records a graph that leads to the tape's proxies and reads the
    replay's activations. So that graph is hidden behind one more node, which runs it in the same way.
    `outer` has the gradients that went into the earlier runs, and `proxies` what replaced them there.
    """

    def __init__(
        self,
        flow: GradientFlow,
        results: int,
        tokens: Sequence[Any],
        outer: Sequence[Any] = (),
        proxies: Sequence[Any] = (),
    ) -> None:
        self._flow, self._results, self._tokens = flow, results, tokens
        self._outer, self._proxies = list(outer), list(proxies)
        self._recorded: list[Any] = []

    def of(
        self, differentiate: Callable[[Sequence[Any]], Sequence[Any]], gradients: Sequence[Any]
    ) -> list[Any]:
        """Return `differentiate(gradients)`, with a history that leads to them and to the call's inputs."""
        given = list(gradients)
        for at, gradient in enumerate(gradients):
            if gradient is not None and gradient.requires_grad:
                given[at] = gradient.detach().requires_grad_()
                self._outer.append(gradient)
                self._proxies.append(given[at])
        found = list(self._flow.call.run(differentiate, differentiate, given))
        with_history = [at for at, each in enumerate(found) if each is not None and each.requires_grad]
        if with_history:
            self._recorded = [found[at] for at in with_history]
            links = [self._tokens[index] for index in self._flow.groups_behind(self._results)]
            made = add_node(partial(self._backward, len(links)), self._recorded, (), *self._outer, *links)
            self._flow.call.roots.append((weakref.ref(made[0].grad_fn), self._results))
            for at, tensor in zip(with_history, made, strict=True):
                found[at] = tensor
        return found

    def _backward(self, links: int, gradients: Sequence[Any]) -> Sequence[Any]:
        call, count = self._flow.call, len(self._proxies)
        call.check(self._results, [-1])
        backward = call.tape.backward
        targets = [*self._proxies, *(backward.edges[edge] for edge in self._flow.edges_behind(self._results))]

        def differentiate(given: Sequence[Any]) -> Any:
            found = backward.run(call.arrays, partial(run_engine, self._recorded, given, targets))
            return [*map(backward.lasting, found)]

        if torch.is_grad_enabled():
            following = Derivative(self._flow, self._results, self._tokens, self._outer, self._proxies)
            found = following.of(differentiate, gradients)
        else:
            found = call.run(differentiate, differentiate, gradients)
        self._flow.add_second_order(self._results, found[count:])
        return [*found[:count], *[None] * links]


def _will_run(node: Callable[[], Any]) -> bool:
    return (alive := node()) is not None and bool(torch._C._will_engine_execute_node(alive))


def _sum(first: Any, second: Any) -> Any:
    return second if first is None else first if second is None else first + second
