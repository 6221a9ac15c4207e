"""Delays the reuse of memory, since an operator that takes over a block must wait for all that used it."""

from __future__ import annotations

from typing import Any

import torch

SWEEPS_PER_BUDGET = 4


class Quarantine:
    """Keeps up to `budget` bytes of dead storages allocated, and frees the least recently used first."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._held: dict[int, Any] = {}  # by identity, the least recently used first
        self._unswept = 0

    def mark_used(self, storage: Any) -> None:
        if storage._cdata in self._held:
            self._held[storage._cdata] = self._held.pop(storage._cdata)

    def hold(self, storage: Any) -> None:
        self._held[storage._cdata] = storage
        self._unswept += storage.nbytes()

    def is_only_holder(self, identity: int) -> bool:
        return identity in self._held and bool(torch._C._storage_Use_Count(identity) == 1)

    def hold_freed_block(self, size: int) -> None:
        """Hold a temporary that an operator has just freed, by allocating its size: it is the best fit."""
        if size <= self.budget // SWEEPS_PER_BUDGET:
            # Two captures' temporaries are matched by their exact sizes, so this one must not pass for one.
            self.hold(torch.UntypedStorage(max(size - 1, 1), device="cuda"))

    def sweep(self) -> None:
        """Free the storages that only we hold, beyond the budget. It is slow, so it runs at intervals."""
        interval = self.budget // SWEEPS_PER_BUDGET
        if self._unswept < interval:
            return
        self._unswept, room = 0, self.budget - interval
        for key, storage in reversed(list(self._held.items())):
            if torch._C._storage_Use_Count(storage._cdata) == 1:
                room -= storage.nbytes()
                if room < 0:
                    del self._held[key]

    def release(self) -> None:
        self._held.clear()
