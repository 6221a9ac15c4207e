"""What one replayed call keeps for its backward pass, and the checks that eager makes on saved tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cuda_graphkit.interop.autograd import ActivationCopy, ActivationMemory
from cuda_graphkit.interop.base import Region, Uncacheable
from cuda_graphkit.interop.pytorch.autograd.backward import TapeBackward
from cuda_graphkit.interop.pytorch.autograd.hooks import PackedByUser, hooks_in_force
from cuda_graphkit.interop.pytorch.tensors import Tensors
from cuda_graphkit.interop.pytorch.workspaces import TapeWorkspaces

SECOND_TIME = (
    "Trying to backward through the graph a second time, after what it saved has been freed. "
    "Specify retain_graph=True the first time."
)
NOTHING_TO_COPY = ActivationCopy(None, 0, {})
# Emptying PyTorch's cache waits for the device, which is not worth doing for less than this.
MOST_IDLE_BYTES = 32 << 20


def release_idle_memory() -> None:
    if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > MOST_IDLE_BYTES:
        torch.cuda.empty_cache()


class SavedGroup(NamedTuple):
    """The tensors saved by the nodes on which exactly these `results` depend. Eager frees them together."""

    results: int
    regions: list[Region]
    checked: list[int]  # the call's results and arrays, in that order, that must not change in place
    is_freed_by_backward: bool  # False if only the attributes of custom functions need the memory


@dataclass(eq=False)
class FinishedTape:
    """The tape and the state that all replays of one forward graph share."""

    backward: TapeBackward
    cached_backward: Callable[..., Any]
    result_count: int
    runs_user_code: bool
    groups: list[SavedGroup]
    checked: list[int]  # the union of the groups' `checked`
    memory: ActivationMemory
    tensors: Tensors
    held: tuple[Any, ...]
    workspaces: TapeWorkspaces
    disable: Callable[[Uncacheable], None]
    runs: int = 0


class ReplayedCall:
    """One replay's PendingBackward. The autograd nodes of its results keep it alive."""

    def __init__(self, tape: FinishedTape, results: Sequence[Any], arrays: Sequence[Any]) -> None:
        self.tape, self.memory = tape, tape.memory
        self.copy: ActivationCopy | None = None
        self.arrays = tuple([arrays[position] for position in tape.backward.positions])
        # Weak references to the nodes that can start a backward pass, each with the results it stands for.
        self.roots: list[tuple[Callable[[], Any], int]] = []
        self._freed: set[int] = set()  # the `results` of the groups that a backward pass has freed
        self._rng_start = tape.backward.checkpoint_states.start_of_latest_replay()
        self._packed: PackedByUser | None = None
        self._checked: list[Any] = []
        self.memory.set_pending(self)
        if hooks := hooks_in_force():  # autograd does not check the versions of what hooks have packed
            saved = tape.backward.saved.in_order
            self._packed = PackedByUser(hooks, saved, arrays, tape.tensors, self.memory)
        else:
            values = [*results, *arrays]
            self._checked = [values[index] for index in tape.checked]
        self._versions = [each._version for each in self._checked]

    def regions(self) -> Iterable[Region]:
        if self._packed is None:
            yield from (region for group in self._needed_groups() for region in group.regions)

    def _needed_groups(self) -> list[SavedGroup]:
        alive = 0
        for node, results in self.roots:
            alive |= 0 if node() is None else results
        return [each for each in self.tape.groups if each.results & alive and each.results not in self._freed]

    def check(self, results: int, targets: Iterable[int]) -> None:
        """Raise eager's error if a pass from `results` would read a tensor that is freed or has changed.

        `targets` has, for each gradient that the pass is to compute, the results that lead to it.
        """
        versions = [each._version for each in self._checked]
        if versions == self._versions and not self._freed:
            return
        changed = {
            index: (tensor, then)
            for index, tensor, then in zip(self.tape.checked, self._checked, self._versions, strict=False)
            if tensor._version != then
        }
        targets = list(targets)
        for group in self.tape.groups:
            if group.results & results and any(not group.results & ~each for each in targets):
                if group.results in self._freed:
                    raise RuntimeError(SECOND_TIME)
                for index in changed.keys() & group.checked:
                    raise RuntimeError(_describe_change(*changed[index]))

    def free(self, results: int) -> None:
        """Free what a backward pass from `results` has used."""
        groups = self.tape.groups
        self._freed.update(
            [each.results for each in groups if each.results & results and each.is_freed_by_backward]
        )
        if self._freed and not self._needed_groups():
            self.arrays, self._checked, self._versions, self._packed = (), [], [], None
            self.copy = NOTHING_TO_COPY

    def run(self, function: Callable[..., Any], uncached: Callable[..., Any], *args: Any) -> Any:
        """Call a function that runs the tape, while the graph's memory holds this call's activations.

        `uncached` does the same without a graph, and is called if no graph could serve.
        """
        # Unpacking may run the forward pass again, so it has to come before the memory is restored.
        put_back = None if self._packed is None else self._packed.unpack()
        return self.memory.with_activations_of(self, self._run, put_back, function, uncached, args)

    def _run(
        self,
        put_back: Callable[[], object] | None,
        function: Callable[..., Any],
        uncached: Callable[..., Any],
        args: tuple[Any, ...],
    ) -> Any:
        tape = self.tape
        if put_back is not None:
            put_back()
            self._packed = self.copy = None
        tape.workspaces.renew()
        tape.runs += 1
        if tape.runs == 2:  # the first run was the warm-up, and this one is captured
            release_idle_memory()
        if self._rng_start is None:
            return function(*args)
        return tape.backward.checkpoint_states.run(self._rng_start, function, uncached, *args)


def _describe_change(tensor: Any, version: int) -> str:
    return (
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"[{tensor.type()} {list(tensor.shape)}] is at version {tensor._version}; "
        f"expected version {version} instead."
    )
