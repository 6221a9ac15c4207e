"""Keeps what a forward pass leaves in its graph's memory until the backward pass has read it.

In the usual loop that comes before the next forward pass, and nothing is copied. Otherwise the call that is
waiting is put aside in memory of its own, as much as eager would hold, and brought back when its turn comes.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from cuda_graphkit.cache.memory.leases import LeaseHolder
from cuda_graphkit.cache.memory.pools import Pool
from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.cache.replay._copies import copy_many
from cuda_graphkit.cache.replay._stream_lock import StreamLock
from cuda_graphkit.cache.replay.copy_kernel import copy_kernels
from cuda_graphkit.interop.autograd import Stash, Tenant
from cuda_graphkit.interop.base import Region, Uncacheable
from cuda_graphkit.interop.duties import Library

# A copy lies as its original does within this, since libraries choose kernels by alignment.
GRAIN = 256

CacheStage = Callable[[Callable[..., Any], bool], Callable[..., Any]]


def vacate(pool: Pool) -> bool:
    """Before anything writes to the pool. The caller holds its stream."""
    tenant = pool.tenant()
    if tenant is not None and tenant.stash is None:
        tenant.backing.put_aside(tenant)
    pool.tenant = _nobody
    return True


def _nobody() -> None:
    return None


class TapeBacking:
    """The Backing of interop/autograd.py. It holds the lease, so an eviction does not end a pass."""

    def __init__(
        self,
        lock: StreamLock,
        holder: LeaseHolder,
        library: Library,
        context: int,
        cached: CacheStage,
        give_up: Callable[[Refusal], None],
    ) -> None:
        self.lock, self.holder, self.library = lock, holder, library
        self.cached, self._give_up = cached, give_up
        self._pool, self._kernels = holder.lease.pool, copy_kernels(context)
        self._memory = holder.lease.temporaries
        # What foreign code has kept, other than through the library. All of it, until that is known.
        self.residue: list[Region] = list(self._memory)

    def give_up(self, objection: Uncacheable, /) -> None:
        self._give_up(Refusal.of(Kind.HISTORY, objection))

    def holds(self, address: int) -> bool:
        return address in self._memory

    def admit(self, tenant: Tenant) -> None:
        self._pool.tenant = weakref.ref(tenant)

    def copy_out(self, regions: Iterable[Region]) -> Stash:
        wanted = list(regions)
        merged, starts, size = Regions(wanted), {}, 0
        for first, end in merged:
            starts[first] = size + (first - size) % GRAIN
            size = starts[first] + end - first
        buffer, address = self.library.scratch(size)
        copies = [(address + starts[first], first, end - first) for first, end in merged]
        copy_many(copies, self._kernels, self.lock.stream)
        around = ((each, (merged.around(each[0]) or each)[0]) for each in wanted)
        return Stash(buffer, address, {each: starts[first] + each[0] - first for each, first in around})

    def put_aside(self, tenant: Tenant) -> None:
        tenant.stash = self.copy_out(Regions([*tenant.regions(), *self.residue]))

    def with_memory_of(self, tenant: Tenant, function: Callable[..., Any], *args: Any) -> Any:
        return self.lock.holding(self._run_in_memory, tenant, function, args)

    def _run_in_memory(self, tenant: Tenant, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if self._pool.tenant() is not tenant:
            vacate(self._pool)
            assert tenant.stash is not None
            address, offsets = tenant.stash.address, tenant.stash.offsets
            copies = [(first, address + offset, end - first) for (first, end), offset in offsets.items()]
            copy_many(copies, self._kernels, self.lock.stream)
            self.admit(tenant)
        return function(*args)
