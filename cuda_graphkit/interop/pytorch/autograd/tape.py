"""Records one capture's autograd graph, and wires it up for replays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from cuda_graphkit.interop.autograd import ActivationMemory, AttachHistory, Differentiating, Tape, TapeContext
from cuda_graphkit.interop.base import Uncacheable
from cuda_graphkit.interop.pytorch import workspaces
from cuda_graphkit.interop.pytorch.autograd.hooks import hooks_in_force
from cuda_graphkit.interop.pytorch.autograd.partition import Edge, Part, in_order, partition
from cuda_graphkit.interop.pytorch.autograd.passes import SECOND_ORDER, Replayer, Wiring, release_idle_memory
from cuda_graphkit.interop.pytorch.autograd.rewinds import Rewinds
from cuda_graphkit.interop.pytorch.autograd.saved import Saved, SavedTensors, saved_by
from cuda_graphkit.interop.pytorch.autograd.seeds import mark_seeds
from cuda_graphkit.interop.pytorch.autograd.stages import Stage
from cuda_graphkit.interop.pytorch.tensors import PLAIN_TYPES, Tensors

MOST_STAGES = 512
HOOK_METHODS = frozenset({"register_hook", "register_prehook", "_register_hook_dict"})
SAVING_HOOK_METHODS = frozenset({"_push_saved_tensors_default_hooks", "register_hooks"})
REENTRANT, COMPILED = "CheckpointFunctionBackward", "CompiledFunctionBackward"
ACCUMULATION = "torch::autograd::AccumulateGrad"
FEWER_RESULTS = "Return or store fewer tensors that need gradients, or detach them"
CHANGED_ALIAS = Uncacheable("its results share memory, and one is changed in place", "Return a clone")
NO_HISTORY = "A marked function's argument has no history beyond the graph that computed it. Detach it."


def _edge_of(tensor: Any) -> Edge:
    return tuple(get_gradient_edge(tensor)[:2])


def _is_foreign(node: Any) -> bool:
    return isinstance(node, BackwardCFunction) or "CppNode" in node.name()


class TorchTape(Tape):
    """Holds the proxies until the capture has been concluded."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors, self.saved, self.rewinds = tensors, SavedTensors(), Rewinds()
        self._proxies: dict[Any, Any] = {}  # by the node at which their gradients arrive
        self._leaves: dict[Any, Any] = {}
        self._own_leaves: set[Any] = set()
        self._has_hooks = self._has_foreign_code = False
        self._gradients: list[tuple[Any, Any]] = []
        # Made in the capture, cuBLAS's workspaces would pass for something that the tape holds.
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
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self.saved.pack, self.saved.unpack))
        self.rewinds.record(stack)

    def runs_user_code(self, results: Sequence[Any], builtins: Collection[str]) -> bool:
        self._has_hooks = not HOOK_METHODS.isdisjoint(builtins)
        self._has_foreign_code = (
            self._has_hooks
            or not SAVING_HOOK_METHODS.isdisjoint(builtins)
            or any(map(_is_foreign, in_order([each.grad_fn for each in results], self._proxies)))
        )
        return self._has_foreign_code

    def finish(self, results: Sequence[Any], arrays: TapeContext) -> AttachHistory:
        backing, self._context = arrays.memory, arrays
        with torch.enable_grad():
            owners = [get_gradient_edge(each) for each in results]
        edges: list[Edge] = [(each.node, each.output_nr) for each in owners]
        self._end_at_own_leaves(edges, arrays, backing)
        parts = partition(edges, self._proxies)
        self._check_proxies(results, arrays)
        self._check(parts, edges, arrays)
        mark_seeds([node for part in parts for node in part.nodes], self.saved.in_order)
        self.saved.settle(self.tensors, arrays, backing)

        hidden = [edge for part in parts for edge in part.roots if edge not in edges]
        indices = {edge: index for index, edge in enumerate([*edges, *hidden])}
        anchor = len(indices)
        for edge in (edge for part in parts for edge in part.targets if edge[0] in self._proxies):
            is_own = edge[0] in self._own_leaves
            indices[edge] = anchor if is_own else anchor + 1 + arrays.position_of(self._proxies[edge[0]])
        needed = {each for each in self.saved.in_order if each.is_needed()}
        # A stage needs whatever no node owns up to, such as a checkpoint's inputs.
        owned = {node: saved_by(node) for part in parts for node in part.nodes} if len(parts) > 1 else {}
        unowned = needed.difference(*owned.values())
        wirings = []
        for part in parts:
            own = unowned.union(*(owned.get(node, ()) for node in part.nodes))
            used = own.union(*(owned[node] for node in part.crossed))
            wirings.append(self._wire(part, indices, own, used, backing, owners, results))
        replayer = Replayer(
            backing,
            self.tensors,
            wirings,
            [*(_placeholder(*edge) for edge in hidden), torch.empty(0, device="cpu", requires_grad=True)],
            _sharing(results),
            [index for index, each in enumerate(results) if each.retains_grad],
            self.saved.in_order,
            self.rewinds,
            arrays.held,
            self._workspaces,
            arrays.give_up,
        )
        del self._context
        self._let_go_of_the_users_memory()
        return replayer

    def _end_at_own_leaves(self, edges: list[Edge], arrays: TapeContext, backing: ActivationMemory) -> None:
        """Nobody can see the gradient of a leaf that the call makes and drops. An anchor stands for them."""
        for node in in_order((node for node, _ in edges), self._proxies):
            leaf = getattr(node, "variable", None) if node.name() == ACCUMULATION else None
            if leaf is not None and backing.holds(leaf.data_ptr()) and arrays.path_of(leaf) is None:
                self._proxies[node] = self._leaves[node] = leaf
                self._own_leaves.add(node)

    def _wire(
        self,
        part: Part,
        indices: dict[Edge, int],
        own: set[Saved],
        used: set[Saved],
        backing: ActivationMemory,
        owners: object,
        results: Sequence[Any],
    ) -> Wiring:
        is_reentrant = any(node.name() == REENTRANT for node in part.nodes)
        leaves = [self._leaves[node] for node, _ in part.targets] if is_reentrant else None
        stage = Stage(part, self.saved, _positions(used), self.rewinds, backing.holds, leaves, owners)
        stage.unseen = {at for at, (node, _) in enumerate(part.targets) if node in self._own_leaves}
        saved_storages = {_storage_of(each.tensor) for each in own if each.region}
        return Wiring(
            stage,
            self._context.cache_backward(stage),
            [indices[edge] for edge in part.targets],
            [indices[edge] for edge in part.roots],
            [each.region for each in used if each.region],
            sorted({each.original for each in own if each.original is not None}),
            [at for at, each in enumerate(results) if _storage_of(each) in saved_storages],
            bool(own),
        )

    def _check_proxies(self, results: Sequence[Any], arrays: TapeContext) -> None:
        inputs = {
            _storage_of(each): each for node, each in self._proxies.items() if node not in self._own_leaves
        }
        for viewed in (
            inputs[_storage_of(each)] for each in results if each.numel() and _storage_of(each) in inputs
        ):
            raise Uncacheable(
                f"a result is a view of `{arrays.path_of(viewed)}`, which needs gradients", "Return a clone"
            )
        changed = [each for each in self._proxies.values() if each._backward_hooks or each.retains_grad]
        changed += [each for each in self._leaves.values() if each._post_accumulate_grad_hooks]
        changed += [leaf for leaf, gradient in self._gradients if leaf.grad is not gradient]
        changed += [each for each in self._proxies.values() if not each.requires_grad]
        if changed:
            detail = f"it changes the gradient or the hooks of `{arrays.path_of(changed[0])}`"
            raise Uncacheable(detail, "Do that outside the function")

    def _check(self, parts: list[Part], edges: list[Edge], arrays: TapeContext) -> None:
        if len(parts) > MOST_STAGES or len(set(edges)) < len(edges):
            raise Uncacheable("too many of its results depend on one another", FEWER_RESULTS)
        for part in parts:
            names = {node.name() for node in part.nodes}
            leads_on = any(node not in self._proxies for node, _ in part.targets)
            if stray := next((node for node in part.nodes if node.name() == ACCUMULATION), None):
                path = arrays.path_of(stray.variable)
                what = (
                    f"`{path}`, which is held where it cannot be replaced"
                    if path
                    else "a tensor that no argument leads to"
                )
                raise Uncacheable(f"its gradient reaches {what}", "Pass it as a plain argument, or detach it")
            if COMPILED in names:
                raise Uncacheable(
                    "torch.compile's backward pass cannot be run twice", "Run backward inside the function"
                )
            # DistributedDataParallel's hooks are compiled, so that a capture would run them unseen.
            if REENTRANT in names and (leads_on or _is_distributed()):
                raise Uncacheable("it has a reentrant checkpoint", "Pass use_reentrant=False")
            if (leads_on and self._has_hooks) or (part.crossed and self._has_foreign_code):
                detail = (
                    "its results depend on one another, and its backward pass has hooks or custom functions"
                )
                raise Uncacheable(detail, FEWER_RESULTS)

    def _let_go_of_the_users_memory(self) -> None:
        """The tape holds the leaves. Unless some code holds them too, only their nodes count from here on."""
        for leaf in self._leaves.values():
            leaf.grad = None
            if not self._has_foreign_code:
                leaf.data = leaf.new_empty(0)
        self._proxies, self._leaves, self._gradients, self._own_leaves = {}, {}, [], set()


def _storage_of(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _sharing(results: Sequence[Any]) -> frozenset[int]:
    uses = Counter(map(_storage_of, results))
    return frozenset(at for at, each in enumerate(results) if each.numel() and uses[_storage_of(each)] > 1)


def _is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def _positions(saved: Collection[Saved]) -> list[int]:
    return sorted({each.position for each in saved if each.position is not None})


def _placeholder(node: Any, index: int) -> Any:
    """It has no values, and only tells autograd what its gradient is like."""
    like = node._input_metadata[index]
    return torch.empty((), dtype=like.dtype, device=like.device).expand(like.shape)


class TorchAutograd(Tensors, Differentiating):
    """The adapter's knowledge of autograd."""

    def needs_gradient(self, array: Any) -> bool:
        return type(array) in PLAIN_TYPES and bool(array.requires_grad)

    def has_history(self, array: Any) -> bool:
        return type(array) is torch.Tensor and array.grad_fn is not None

    def can_be_fed_by_proxy(self, array: Any) -> bool:
        # cuDNN wants a recurrent layer's weights in their one storage.
        is_whole = type(array) is torch.nn.Parameter and array.nbytes == array.untyped_storage().nbytes()
        return (type(array) is torch.Tensor or is_whole) and bool(array.requires_grad)

    def objection_to_taping(self, code_names: Collection[str]) -> Uncacheable | None:
        if "run_backward" in code_names:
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

        def look(gradients: object) -> None:
            was_changed = any(each._version != version for each, version in versions)
            action(SECOND_ORDER if torch.is_grad_enabled() else CHANGED_ALIAS if was_changed else None)

        bases = [each._base for each in shared if each._base is not None]
        for node in {each.grad_fn for each in (*results, *bases)} - {None}:
            node.register_prehook(look)

    def without_history(self, results: Sequence[Any], arrays: Sequence[Any]) -> Sequence[Any]:
        with torch.enable_grad():
            dead_end = partial(torch._C._functions.DelayedError, NO_HISTORY, 1)
            return [dead_end()(each.detach().requires_grad_()) for each in results]

    def saving_hooks(self) -> Sequence[Any]:
        return hooks_in_force() or ()

    def release_idle_memory(self) -> None:
        release_idle_memory()

    def tape(self) -> Tape:
        return TorchTape(self)

    def scratch(self, size: int) -> tuple[Any, int]:
        buffer = torch.empty(size, dtype=torch.uint8, device="cuda")
        return buffer, buffer.data_ptr()
