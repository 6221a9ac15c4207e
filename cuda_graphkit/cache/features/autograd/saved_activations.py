"""Keeps the activations that a replayed forward pass saves, until its backward pass has read them.

They lie in the graph's pool, which the next replay overwrites. In the usual loop the backward pass comes
first, and nothing is copied. Otherwise the activations are copied to a buffer of their own, about as large as
what eager would hold, and copied back for the backward pass.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.cache.memory.resources import ResourceOwner
from cuda_graphkit.cache.replay._copies import copy_many
from cuda_graphkit.cache.replay._stream_lock import StreamLock
from cuda_graphkit.cache.replay.copy_kernel import copy_kernels
from cuda_graphkit.interop.autograd import ActivationCopy, PendingBackward
from cuda_graphkit.interop.base import Region
from cuda_graphkit.interop.library import Library

# A copy is aligned like its original up to this, because libraries choose kernels by alignment.
ALIGNMENT = 256


class SavedActivations:
    """The ActivationMemory of one forward graph.

    It shares ownership of the graph's resources, so a backward pass can still run after an eviction.
    """

    def __init__(self, lock: StreamLock, owner: ResourceOwner, library: Library, context: int) -> None:
        self.library = library
        self._lock, self._owner, self._pool = lock, owner, owner.resources.pool
        self._kernels = copy_kernels(context)
        # The memory that hooks and custom functions have kept by themselves. None means all of the graph's.
        self.kept_by_user_code: list[Region] | None = None

    def holds(self, address: int) -> bool:
        return address in self._owner.resources.temporaries

    def set_pending(self, call: PendingBackward) -> None:
        self._pool.pending = weakref.ref(call)

    def copy_out(self, regions: Iterable[Region]) -> ActivationCopy:
        wanted = list(regions)
        merged, starts, size = Regions(wanted), {}, 0
        for first, end in merged:
            starts[first] = size + (first - size) % ALIGNMENT
            size = starts[first] + end - first
        buffer, address = self.library.scratch(size)
        copies = [(address + starts[first], first, end - first) for first, end in merged]
        copy_many(copies, self._kernels, self._lock.stream)
        around = ((each, (merged.around(each[0]) or each)[0]) for each in wanted)
        offsets = {each: starts[first] + each[0] - first for each, first in around}
        return ActivationCopy(buffer, address, offsets)

    def save(self, call: PendingBackward) -> None:
        kept = self._owner.resources.temporaries if self.kept_by_user_code is None else self.kept_by_user_code
        call.copy = self.copy_out(Regions([*call.regions(), *kept]))

    def with_activations_of(self, call: PendingBackward, function: Callable[..., Any], *args: Any) -> Any:
        return self._lock.holding(self._restore_and_run, call, function, args)

    def _restore_and_run(
        self, call: PendingBackward, function: Callable[..., Any], args: tuple[Any, ...]
    ) -> Any:
        if self._pool.pending() is not call:
            self._pool.save_pending_activations()
            assert call.copy is not None
            address, offsets = call.copy.address, call.copy.offsets
            copies = [(first, address + offset, end - first) for (first, end), offset in offsets.items()]
            copy_many(copies, self._kernels, self._lock.stream)
            self.set_pending(call)
        return function(*args)
