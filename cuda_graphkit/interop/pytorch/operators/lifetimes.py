"""Finds the last node that can read each element-wise result, so that fusion need not store the others."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from torch.multiprocessing.reductions import StorageWeakRef

from cuda_graphkit.interop.elementwise import Step


class Lifetimes:
    """Follows the storages that the present run of element-wise operators has made.

    One that is still referenced when the run ends may be read by anything. `is_only_held` tells whether the
    log's own quarantine has the only reference to a storage.
    """

    def __init__(self, is_only_held: Callable[[int], bool]) -> None:
        self._is_only_held = is_only_held
        # By the address of each storage's object, which the weak reference keeps from being reused.
        self._made: dict[int, tuple[StorageWeakRef, list[Step]]] = {}
        self._last_uses: dict[int, int] = {}

    def note_step(self, step: Step, node: int, new_storage: Any) -> None:
        """Record a step that ends with this `node`. `new_storage` is None if it works in place."""
        if new_storage is not None:
            self._made[step.output.storage] = StorageWeakRef(new_storage), []
        if step.output.storage in self._made:
            self._made[step.output.storage][1].append(step)
        self._note_uses((each.storage for each in (step.output, *step.operands)), node)

    def _note_uses(self, storages: Iterable[int], node: int) -> None:
        self._last_uses.update((each, node) for each in storages if each in self._made)

    def end_run(self, is_observed: bool = True) -> None:
        """Call this before any other node can run. Unless that was `is_observed` in time, all is kept."""
        for storage, (reference, steps) in self._made.items():
            is_dead = is_observed and (reference.expired() or self._is_only_held(storage))
            for step in steps:
                step.last_use = self._last_uses[storage] if is_dead else math.inf
        self._made, self._last_uses = {}, {}
