"""Gives a replay's results their history: one autograd node for each stage of the tape."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cuda_graphkit.errors import CaptureError
from cuda_graphkit.interop.autograd import ActivationCopy, ActivationMemory
from cuda_graphkit.interop.base import Region, Uncacheable
from cuda_graphkit.interop.pytorch.autograd.hooks import PackedByUser, hooks_in_force
from cuda_graphkit.interop.pytorch.autograd.rewinds import Rewinds
from cuda_graphkit.interop.pytorch.autograd.saved import Saved
from cuda_graphkit.interop.pytorch.autograd.stages import Stage
from cuda_graphkit.interop.pytorch.tensors import Tensors
from cuda_graphkit.interop.pytorch.workspaces import TapeWorkspaces

SECOND_TIME = (
    "Trying to backward through the graph a second time, after what it saved has been freed. "
    "Specify retain_graph=True the first time."
)
SECOND_ORDER = Uncacheable(
    "its gradient is differentiated again (create_graph=True), which a replayed backward pass cannot be",
    "Make such calls through `.__wrapped__`, so that the others can replay",
)
TOO_LATE = (
    "create_graph=True reached a call that was replayed from a graph, which has no second derivative. "
    "Make that call through the plain function, `.__wrapped__`. Calls like it run eagerly from now on."
)
# Giving memory back waits for the device, and is not worth that for less.
MOST_IDLE_BYTES = 32 << 20


def release_idle_memory() -> None:
    if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > MOST_IDLE_BYTES:
        torch.cuda.empty_cache()


@dataclass
class Wiring:
    """One stage, and where its node's arguments and results lie among a pass's values."""

    stage: Stage
    cached: Callable[..., Any]
    inputs: list[int]
    outputs: list[int]
    regions: list[Region]
    checked: list[int]  # the call's arrays that must not change before the backward pass
    checked_results: list[int]  # likewise
    frees: bool  # so that it can run only once, unless the graph is retained


@dataclass
class Replayer:
    """A tape's AttachHistory. Its values are the results, the `placeholders` for what only stages pass to one
    another, and the call's arrays.
    """

    backing: ActivationMemory
    tensors: Tensors
    wirings: list[Wiring]
    placeholders: list[Any]
    shared: frozenset[int]  # the results whose memory is also another's
    retaining: list[int]
    saved: list[Saved]
    rewinds: Rewinds
    held: tuple[Any, ...]
    workspaces: TapeWorkspaces
    give_up: Callable[[Uncacheable], None]
    runs: int = 0

    def __call__(self, results: Sequence[Any], arrays: Sequence[Any]) -> Sequence[Any]:
        if not torch.is_grad_enabled():  # the function has turned it on for itself
            with torch.enable_grad():
                return self(results, arrays)
        this = Pass(self)
        self.backing.set_pending(this)
        if hooks := hooks_in_force():
            this.packed = PackedByUser(hooks, self.saved, arrays, self.tensors, self.backing)
        values = [*results, *self.placeholders, *arrays]
        for wiring in self.wirings:
            visit = Visit(this, wiring, arrays, results)
            made = _apply(visit, values, *[values[index] for index in wiring.inputs])
            for index, tensor in zip(wiring.outputs, made, strict=True):
                values[index] = tensor
        for index in self.retaining:
            values[index].retain_grad()
        return values[: len(results)]


class Pass:
    """One replayed call. It lives for as long as one of its stages can still run."""

    copy: ActivationCopy | None = None
    packed: PackedByUser | None = None

    def __init__(self, replayer: Replayer) -> None:
        self.replayer, self.backing, self.memory = replayer, replayer.backing, replayer.backing
        self.visits: list[weakref.ref[Visit]] = []
        self.start = replayer.rewinds.start_of_latest_replay() if replayer.rewinds.kept else None

    def regions(self) -> Iterable[Region]:
        for reference in self.visits if self.packed is None else ():
            if (visit := reference()) is not None and visit.owner is not None:
                yield from visit.wiring.regions

    def differentiate(self, wiring: Wiring, gradients: Sequence[Any], arrays: Sequence[Any]) -> Any:
        # Unpacking may run the forward pass again, so it comes before the memory is ours.
        put_back = None if self.packed is None else self.packed.unpack()
        return self.backing.with_activations_of(self, self._run, put_back, wiring, gradients, arrays)

    def _run(
        self,
        put_back: Callable[[], object] | None,
        wiring: Wiring,
        gradients: Sequence[Any],
        arrays: Sequence[Any],
    ) -> Any:
        if put_back is not None:
            put_back()
            self.packed = self.copy = None
        self.replayer.workspaces.renew()
        self.replayer.runs += 1
        if self.replayer.runs == len(self.replayer.wirings) + 1:  # the warm-ups are over, and captures follow
            release_idle_memory()
        accumulates = wiring.stage.leaves is not None and torch.autograd._is_checkpoint_valid()
        args = gradients, arrays, self.replayer.held, accumulates
        if self.start is None:
            return wiring.cached(*args)
        return self.replayer.rewinds.run(self.start, wiring.cached, wiring.stage, *args)


class Visit:
    """One stage of one pass. Its node holds it."""

    def __init__(self, owner: Pass, wiring: Wiring, arrays: Sequence[Any], results: Sequence[Any]) -> None:
        self.owner: Pass | None = owner
        self.wiring = wiring
        self.arrays = tuple([arrays[position] for position in wiring.stage.positions])
        checked = [arrays[at] for at in wiring.checked] + [results[at] for at in wiring.checked_results]
        # Autograd does not look at the versions of what hooks have packed.
        self.checked = checked if owner.packed is None else []
        self.versions = [each._version for each in self.checked]
        owner.visits.append(weakref.ref(self))

    def backward(self, gradients: Sequence[Any]) -> Sequence[Any]:
        if self.owner is None:
            raise RuntimeError(SECOND_TIME)
        owner, wiring = self.owner, self.wiring
        if torch.is_grad_enabled():
            owner.replayer.give_up(SECOND_ORDER)
            raise CaptureError(TOO_LATE)
        if all(each is None for each in gradients):
            return (None,) * len(wiring.inputs)
        if [each._version for each in self.checked] != self.versions:
            raise RuntimeError(self._describe_change())
        found: Sequence[Any] = owner.differentiate(wiring, gradients, self.arrays)
        if wiring.frees and not torch._C._autograd._get_current_graph_task_keep_graph():
            self.owner, self.arrays, self.checked = None, (), []
            del self.wiring
        return found

    def _describe_change(self) -> str:
        tensor, version = next(
            (each, was) for each, was in zip(self.checked, self.versions, strict=True) if each._version != was
        )
        return (
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"[{tensor.type()} {list(tensor.shape)}] is at version {tensor._version}; "
            f"expected version {version} instead."
        )


class Graphed(torch.autograd.Function):  # type: ignore[misc]
    """The node of one visit. The graph has already run."""

    @staticmethod
    def forward(context: Any, visit: Visit, values: list[Any], *inputs: Any) -> tuple[Any, ...]:
        assert visit.owner is not None
        context.visit, shared = visit, visit.owner.replayer.shared
        context.set_materialize_grads(False)
        # Autograd refuses to change such a view in place, where it would lose track of the other results.
        return tuple(
            [values[at][...] if at in shared else values[at].detach() for at in visit.wiring.outputs]
        )

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        return None, None, *context.visit.backward(gradients)


# Function.apply first looks through all the parameters for the wrappers of torch.func, which is not active.
_apply = super(torch.autograd.Function, Graphed).apply
