"""Records the autograd graph of one capture, and prepares it for replays."""

from __future__ import annotations

import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

from cuda_graphkit.interop.autograd import AttachHistory, Differentiating, Tape, TapeContext
from cuda_graphkit.interop.base import MemoryUse, Uncacheable
from cuda_graphkit.interop.pytorch import workspaces
from cuda_graphkit.interop.pytorch.autograd.backward import TapeBackward
from cuda_graphkit.interop.pytorch.autograd.dependencies import Dependencies, Edge, in_order, members
from cuda_graphkit.interop.pytorch.autograd.gradient_flow import SECOND_ORDER, InputGroup, Producer
from cuda_graphkit.interop.pytorch.autograd.history import History
from cuda_graphkit.interop.pytorch.autograd.hooks import hooks_in_force
from cuda_graphkit.interop.pytorch.autograd.replayed_call import FinishedTape, SavedGroup, release_idle_memory
from cuda_graphkit.interop.pytorch.autograd.rng import CheckpointStates
from cuda_graphkit.interop.pytorch.autograd.rng_before_2_10 import MeasuredCheckpointStates, measure_offsets
from cuda_graphkit.interop.pytorch.autograd.saved import Saved, SavedTensors
from cuda_graphkit.interop.pytorch.autograd.seeds import AttentionSeeds
from cuda_graphkit.interop.pytorch.release import CAPTURES_RNG_STATE
from cuda_graphkit.interop.pytorch.tensors import PLAIN_TYPES, Tensors

MOST_RESULTS = 512
HOOK_METHODS = frozenset({"register_hook", "register_prehook", "_register_hook_dict"})
SAVING_HOOK_METHODS = frozenset({"_push_saved_tensors_default_hooks", "register_hooks"})
REENTRANT, COMPILED = "CheckpointFunctionBackward", "CompiledFunctionBackward"
ACCUMULATION = "torch::autograd::AccumulateGrad"
ANCHOR = -1  # History puts its anchor after the call's arrays
FEWER_RESULTS = "Return or store fewer tensors that need gradients, or detach them"
CHANGED_ALIAS = Uncacheable("its results share memory, and one is changed in place", "Return a clone")
NO_HISTORY = "A marked function's argument has no history beyond the graph that computed it. Detach it."


def _edge_of(tensor: Any) -> Edge:
    return tuple(get_gradient_edge(tensor)[:2])


def _is_custom_function(node: Any) -> bool:
    return isinstance(node, BackwardCFunction) or "CppNode" in node.name()


class TorchTape(Tape):
    """PyTorch's Tape. It holds the proxies only until it is finished."""

    def __init__(self, tensors: Tensors, checkpoint_states: CheckpointStates) -> None:
        self._tensors, self._saved = tensors, SavedTensors()
        self._checkpoint_states, self._seeds = checkpoint_states, AttentionSeeds()
        # The proxies and the leaves under them, by the node at which their gradients arrive.
        self._proxies: dict[Any, Any] = {}
        self._leaves: dict[Any, Any] = {}
        self._own_leaves: set[Any] = set()  # the nodes of the leaves that the call has made itself
        self._has_hooks = self._runs_user_code = False
        self._gradients: list[tuple[Any, Any]] = []  # each leaf with its `.grad` before the call
        # Workspaces that cuBLAS made during the capture would look like memory that the tape holds.
        workspaces.make()
        self._workspaces = workspaces.TapeWorkspaces()

    def proxy(self, original: Any, memory: Any) -> Any:
        with torch.enable_grad():
            proxy = leaf = torch.Tensor._make_subclass(type(original), memory.detach(), True)
            if original.is_leaf:
                leaf.grad = original.grad
                self._gradients.append((leaf, original.grad))
            else:  # autocast casts a leaf only once, which rounds its gradient in another way
                proxy = leaf[...]
            node = _edge_of(proxy)[0]
        self._proxies[node], self._leaves[node] = proxy, leaf
        return proxy

    def record(self, stack: ExitStack) -> None:
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._saved.pack, self._saved.unpack))
        self._checkpoint_states.record(stack)
        self._seeds.record(stack)

    def runs_user_code(self, results: Sequence[Any], builtins: Collection[str]) -> bool:
        self._has_hooks = not HOOK_METHODS.isdisjoint(builtins)
        self._runs_user_code = (
            self._has_hooks
            or not SAVING_HOOK_METHODS.isdisjoint(builtins)
            or any(map(_is_custom_function, in_order([each.grad_fn for each in results], self._proxies)))
        )
        return self._runs_user_code

    def finish(self, results: Sequence[Any], context: TapeContext) -> AttachHistory:
        edges = [(each.grad_fn, each.output_nr) for each in results]
        self._end_at_own_leaves(edges, context)
        self._check_proxies(results, context)
        dependencies = Dependencies(edges, self._proxies)
        self._check_nodes(dependencies, edges, context)
        self._add_inputs_of_reentrant_checkpoints(dependencies, context)
        self._seeds.mark(dependencies.of_node, self._saved.in_order)
        self._saved.locate(self._tensors, context)

        backward = self._backward(dependencies, results, context)
        groups = self._saved_groups(dependencies, results)
        tape = FinishedTape(
            backward,
            context.cache_backward(backward),
            len(results),
            self._runs_user_code,
            groups,
            sorted({index for group in groups for index in group.checked}),
            context.memory,
            self._tensors,
            (*context.held, *self._checkpoint_states.generators),
            self._workspaces,
            context.disable,
        )
        input_groups = self._input_groups(dependencies, len(results), context)
        history = History(
            tape,
            input_groups,
            _producers(dependencies, results, input_groups),
            [index for index, each in enumerate(results) if each.retains_grad],
            torch.empty(0, device=results[0].device, dtype=torch.float32),
            torch.empty(0, device="cpu", dtype=torch.float32, requires_grad=True),
        )
        self._release_the_users_memory()
        return history

    def _end_at_own_leaves(self, edges: list[Edge], context: TapeContext) -> None:
        """Treat each leaf that the call makes and drops like a proxy. Nobody can see its gradient."""
        for node in in_order((node for node, _ in edges), self._proxies):
            leaf = getattr(node, "variable", None) if node.name() == ACCUMULATION else None
            if leaf is not None and context.memory.holds(leaf.data_ptr()) and context.path_of(leaf) is None:
                self._proxies[node] = self._leaves[node] = leaf
                self._own_leaves.add(node)

    def _add_inputs_of_reentrant_checkpoints(self, dependencies: Dependencies, context: TapeContext) -> None:
        """Add the proxies in each reentrant checkpoint's closure: they get gradients without an edge."""
        nodes = {id(proxy): node for node, proxy in self._proxies.items()}
        for checkpoint, dependents in dependencies.of_node.items():
            for each in _held_by(checkpoint.run_function, context) if checkpoint.name() == REENTRANT else ():
                if id(each) in nodes:
                    edge = nodes[id(each)], 0
                    dependencies.of_input[edge] = dependencies.of_input.get(edge, 0) | dependents

    def _backward(
        self, dependencies: Dependencies, results: Sequence[Any], context: TapeContext
    ) -> TapeBackward:
        nodes, inputs = dependencies.of_node, dict(enumerate(dependencies.of_input, len(results)))
        is_reentrant = any(node.name() == REENTRANT for node in nodes)
        # The Python object of a custom function's node does not keep the node alive, but a later node does.
        with torch.enable_grad():
            owners = [each.view_as(each).grad_fn for each in results]
        return TapeBackward(
            [GradientEdge(*edge) for edge in (*map(_edge_of, results), *inputs.values())],
            {index for index, (node, _) in inputs.items() if node in self._own_leaves},
            {index: self._leaves[node] for index, (node, _) in inputs.items() if is_reentrant},
            [(node, dict(vars(node))) for node in nodes if isinstance(node, BackwardCFunction)],
            self._saved,
            sorted({each.position for each in self._saved.in_order if each.position is not None}),
            self._checkpoint_states,
            context.memory.holds,
            owners,
        )

    def _saved_groups(self, dependencies: Dependencies, results: Sequence[Any]) -> list[SavedGroup]:
        by_results: dict[int, set[Saved]] = {each: set() for each in dependencies.of_node.values()}
        if len(by_results) > 1:
            for node, saved in self._saved.by_node(dependencies.of_node):
                by_results[dependencies.of_node[node]].add(saved)
        # Any node may need a tensor that no node shows, such as a checkpoint's input.
        unclaimed = {each for each in self._saved.in_order if each.is_needed()}
        unclaimed.difference_update(*by_results.values())
        groups, result_storages = [], [*map(_storage_of, results)]
        for dependents, claimed in by_results.items():
            needed = claimed | unclaimed
            storages = {_storage_of(each.tensor) for each in needed if each.region}
            checked = [at for at, each in enumerate(result_storages) if each in storages]
            checked += {len(results) + each.original for each in needed if each.original is not None}
            if needed or self._runs_user_code:
                regions = [each.region for each in needed if each.region]
                groups.append(SavedGroup(dependents, regions, checked, bool(needed)))
        return groups

    def _input_groups(
        self, dependencies: Dependencies, first_edge: int, context: TapeContext
    ) -> list[InputGroup]:
        edges, positions = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
        for index, ((node, _), dependents) in enumerate(dependencies.of_input.items(), first_edge):
            edges[dependents].append(index)
            is_own = node in self._own_leaves
            positions[dependents].append(ANCHOR if is_own else context.position_of(self._proxies[node]))
        return [
            InputGroup(dependents, indices, positions[dependents], sum(1 << each for each in indices))
            for dependents, indices in edges.items()
        ]

    def _check_proxies(self, results: Sequence[Any], context: TapeContext) -> None:
        """Refuse a call that has done something to a proxy which the original would have to show."""
        inputs = {
            _storage_of(each): each for node, each in self._proxies.items() if node not in self._own_leaves
        }
        for result in results:
            if result.numel() and _storage_of(result) in inputs:
                path = context.path_of(inputs[_storage_of(result)])
                raise Uncacheable(f"a result is a view of `{path}`, which needs gradients", "Return a clone")
        changed = [each for each in self._proxies.values() if each._backward_hooks or each.retains_grad]
        changed += [each for each in self._leaves.values() if each._post_accumulate_grad_hooks]
        changed += [leaf for leaf, gradient in self._gradients if leaf.grad is not gradient]
        changed += [each for each in self._proxies.values() if not each.requires_grad]
        if changed:
            detail = f"it changes the gradient or the hooks of `{context.path_of(changed[0])}`"
            raise Uncacheable(detail, "Do that outside the function")

    def _check_nodes(self, dependencies: Dependencies, edges: list[Edge], context: TapeContext) -> None:
        """Refuse a tape that could not run again for each replay, or would not give eager's gradients."""
        if len(dependencies.producers) > MOST_RESULTS or len(set(edges)) < len(edges):
            raise Uncacheable("too many of its results need gradients", FEWER_RESULTS)
        if stray := next((node for node in dependencies.of_node if node.name() == ACCUMULATION), None):
            path = context.path_of(stray.variable)
            what = "a tensor that no argument leads to"
            if path:
                what = f"`{path}`, which is held where it cannot be replaced"
            raise Uncacheable(f"its gradient reaches {what}", "Pass it as a plain argument, or detach it")
        names = {node.name() for node in dependencies.of_node}
        if COMPILED in names:
            raise Uncacheable(
                "torch.compile's backward pass cannot be run twice", "Run backward inside the function"
            )
        # DistributedDataParallel's hooks are compiled code, which a capture would run without a trace.
        if REENTRANT in names and _is_distributed():
            raise Uncacheable("it has a reentrant checkpoint", "Pass use_reentrant=False")
        # These nodes run twice if the caller observes the earlier result's gradient. A hook could be on any.
        if any(
            self._has_hooks or _is_custom_function(node) or node._sequence_nr() in self._seeds.in_checkpoints
            for node in dependencies.between_results()
        ):
            detail = (
                "one result is computed from another, with hooks, a custom function or a checkpoint between"
            )
            raise Uncacheable(detail, FEWER_RESULTS)

    def _release_the_users_memory(self) -> None:
        """Empty the leaves, which the tape keeps alive. Hooks and custom functions may still read them."""
        for leaf in self._leaves.values():
            leaf.grad = None
            if not self._runs_user_code:
                leaf.data = leaf.new_empty(0)
        self._proxies, self._leaves, self._gradients, self._own_leaves = {}, {}, [], set()


def _held_by(function: Any, context: TapeContext) -> Iterable[Any]:
    """Return what `function` reaches through objects that the call has made. Older ones hold no proxy now."""
    found, pending = dict[int, Any](), [function]
    while pending:
        if id(each := pending.pop()) in found:
            continue
        found[id(each)] = each
        if type(each) is FunctionType:
            pending += each.__closure__, each.__defaults__, each.__kwdefaults__
        elif isinstance(each, tuple) or not (
            isinstance(each, type | ModuleType | torch.Tensor) or context.path_of(each) is not None
        ):
            pending += gc.get_referents(each)
    return found.values()


def _producers(
    dependencies: Dependencies, results: Sequence[Any], groups: list[InputGroup]
) -> list[Producer]:
    shared, producers = _sharing(results), list[Producer]()
    for index, node in enumerate(dependencies.producers):
        outputs = [at for at, each in enumerate(results) if each.grad_fn is node]
        views = frozenset(at for at, each in enumerate(outputs) if each in shared)
        reached = sum(1 << at for at, group in enumerate(groups) if group.results >> index & 1)
        producers.append(Producer(outputs, views, dependencies.later_results(index), reached, [], []))
    for index, group in enumerate(groups):
        for each in members(dependencies.earliest(group.results)):
            producers[each].input_groups.append(index)
    for index, producer in enumerate(producers):
        for each in members(dependencies.earliest(producer.later_results)):
            producers[each].gates.append(index)
    return producers


def _storage_of(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _sharing(results: Sequence[Any]) -> frozenset[int]:
    """Return the indices of the results that share their storage with another."""
    uses = Counter(map(_storage_of, results))
    return frozenset(at for at, each in enumerate(results) if each.numel() and uses[_storage_of(each)] > 1)


def _is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


class TorchAutograd(Tensors, Differentiating):
    """The part of the adapter that deals with autograd."""

    def needs_gradient(self, array: Any) -> bool:
        return type(array) in PLAIN_TYPES and bool(array.requires_grad)

    def has_history(self, array: Any) -> bool:
        return type(array) is torch.Tensor and array.grad_fn is not None

    def can_copy_with_proxy(self, array: Any) -> bool:
        # cuDNN wants a recurrent layer's weights in their one storage.
        is_whole = type(array) is torch.nn.Parameter and array.nbytes == array.untyped_storage().nbytes()
        return (type(array) is torch.Tensor or is_whole) and bool(array.requires_grad)

    def refusal_for_taping(
        self, code_ids: Collection[int], code_names: Collection[str]
    ) -> Uncacheable | None:
        if (
            id(torch.autograd.backward.__code__) in code_ids
        ):  # `autograd.grad` leaves the leaves as they were.
            return Uncacheable(
                "it runs a backward pass, and a result still needs autograd", "Detach that tensor"
            )
        if "SelectiveCheckpointContext" in code_names:  # it hands out what it has kept only once
            return Uncacheable(
                "a selective checkpoint's backward pass cannot be run twice",
                "Run backward inside the function",
            )
        return None

    def call_on_backward(
        self, results: Sequence[Any], action: Callable[[Uncacheable | None], object]
    ) -> None:
        shared = [results[index] for index in _sharing(results)]
        versions = [(each.detach(), each._version) for each in shared]

        def report(gradients: object) -> None:
            was_changed = any(each._version != version for each, version in versions)
            action(SECOND_ORDER if torch.is_grad_enabled() else CHANGED_ALIAS if was_changed else None)

        bases = [each._base for each in shared if each._base is not None]
        for node in {each.grad_fn for each in (*results, *bases)} - {None}:
            node.register_prehook(report)

    def without_history(self, results: Sequence[Any], arrays: Sequence[Any]) -> Sequence[Any]:
        with torch.enable_grad():
            dead_end = partial(torch._C._functions.DelayedError, NO_HISTORY, 1)
            return [dead_end()(each.detach().requires_grad_()) for each in results]

    def saving_hooks(self) -> Sequence[Any]:
        return hooks_in_force() or ()

    def release_idle_memory(self) -> None:
        release_idle_memory()

    def memory_use(self) -> MemoryUse | None:
        if not torch.cuda.is_initialized():
            return None
        (free, total), stats = torch.cuda.mem_get_info(), torch.cuda.memory_stats_as_nested_dict()
        allowed = int(torch.cuda.get_per_process_memory_fraction() * total)
        capacity = min(allowed, free + stats["reserved_bytes"]["all"]["current"])
        return MemoryUse(capacity, stats["allocated_bytes"]["all"]["peak"])

    def note_saved_rng_offsets(self, stack: ExitStack, offsets: list[int]) -> None:
        if not CAPTURES_RNG_STATE:
            measure_offsets(stack, offsets)

    def tape(self, rng_offsets: Sequence[int]) -> Tape:
        states = CheckpointStates() if CAPTURES_RNG_STATE else MeasuredCheckpointStates(rng_offsets)
        return TorchTape(self, states)

    def scratch(self, size: int) -> tuple[Any, int]:
        buffer = torch.empty(size, dtype=torch.uint8, device="cuda")
        return buffer, buffer.data_ptr()
