"""The memory that the graphs of one stream share.

Those graphs run one at a time, and a call's results are copied out before the next call starts. So they can
all use the same memory for their temporaries. A graph whose memory must outlive its launch, for borrowed
outputs, saved activations or a marked function, uses a separate pool.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable

from cuda_graphkit.cache.memory.arena import Arena, Block
from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.interop.autograd import PendingBackward
from cuda_graphkit.interop.base import Region
from cuda_graphkit.interop.library import Library, Scope

TOLERATED_WASTE = 64 << 20
SMALL_FOOTPRINT = 4 << 20

_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_shared: weakref.WeakValueDictionary[Hashable, Pool] = weakref.WeakValueDictionary()


class PoolMember:
    """The part of a graph's resources that its pool needs: the capture scopes, and the memory in use."""

    def __init__(self) -> None:
        self.scopes: dict[Library, Scope] = {}
        self.temporaries = Regions()  # all the memory that it could use
        self.footprint = Regions()  # the blocks that it does use
        self.growth: set[Region] = set()  # the blocks that its capture added to the pool
        self.added_bytes = 0  # less than their size, if an existing block was only extended
        self.evict: Callable[[str], object] = lambda reason: None


class Pool:
    """The graphs that share their temporaries, and the memory that the libraries hold for them.

    A library frees that memory only as a whole, once the last graph has gone. Members join and leave only
    under the capture lock.
    """

    def __init__(self) -> None:
        self.arena = Arena()
        self.members: set[PoolMember] = set()
        # The scopes that have memory, oldest first.
        self._scopes: defaultdict[Library, dict[PoolMember, Scope]] = defaultdict(dict)
        self.is_open = True
        self.has_budget = True  # False if its cache has a `max_bytes` of its own
        self.replay_lock = threading.Lock()  # held for the whole of a call with marked functions
        # A weak reference to the call whose saved activations are in the pool.
        self.pending: Callable[[], PendingBackward | None] = _no_call
        self.spare_block: Block | None = None  # for the temporaries of the next fork
        self._held = Regions()
        _pools.add(self)

    def latest_scope(self, library: Library) -> Scope | None:
        return next(reversed(self._scopes[library].values()), None)

    def size(self) -> int:
        return self._held.size() + self.arena.size()

    def save_pending_activations(self) -> bool:
        """Copy out any activations that a backward pass still needs, before the pool is overwritten.

        The caller holds the stream's lock. The result is always True, so that this can be a precondition.
        """
        call = self.pending()
        if call is not None and call.copy is None:
            call.memory.save(call)
        self.pending = _no_call
        return True

    def note_growth(self, member: PoolMember) -> None:
        """Account for the blocks that a member's capture has added, whether or not it succeeded."""
        regions = [region for scope in member.scopes.values() for region in scope.regions()]
        for library, scope in member.scopes.items():
            if scope.regions():
                self._scopes[library][member] = scope
        member.growth = {
            each for each in regions if not (each[0] in self._held and each[1] - 1 in self._held)
        }
        before, self._held = self._held.size(), Regions([*self._held, *regions])
        member.added_bytes = self._held.size() - before

    def wanted_reserves(self, latest: PoolMember) -> dict[Library, int]:
        """Return the size of one block that would serve all members, for each library that is wasting memory.

        Rising input sizes leave behind blocks that are too small for the later graphs.
        """
        if not latest.growth:
            return {}
        reserves = {}
        for library, scope in latest.scopes.items():
            blocks = scope.regions() if scope.splits_blocks else []
            most = max(_bytes_touched(member, blocks) for member in self.members)
            if Regions(blocks).size() > 2 * most + TOLERATED_WASTE:
                reserves[library] = most
        return reserves

    def close(self, reason: str, spared: PoolMember | None = None) -> None:
        """Evict all members but `spared`. Later captures get a new pool."""
        self.is_open = False
        for member in [each for each in self.members if each is not spared]:
            member.evict(reason)

    def remove(self, member: PoolMember) -> None:
        """Remove a member. Close the pool if the rest need far less memory than it holds."""
        self.members.discard(member)
        for scopes in self._scopes.values():
            scopes.pop(member, None)
        if not self.members:
            self._held = Regions()
        elif (size := self.size()) > TOLERATED_WASTE and (
            member.growth or member.footprint.size() > SMALL_FOOTPRINT
        ):
            needed = Regions(region for each in self.members for region in each.footprint).size()
            if size > 2 * needed + TOLERATED_WASTE:
                self.close("its graph was evicted, so that the memory of a larger one could be given back")


def _no_call() -> None:
    return None


def _bytes_touched(member: PoolMember, blocks: list[Region]) -> int:
    return sum(end - first for first, end in blocks if first in member.footprint)


def shared_pool(owner: Hashable) -> Pool:
    """Return the open pool for `owner`, which is made if there is none."""
    pool = _shared.get(owner)
    if pool is None or not pool.is_open:
        pool = _shared[owner] = Pool()
    return pool


def bytes_in_pools(only_with_budget: bool = False) -> int:
    return sum(pool.size() for pool in list(_pools) if pool.has_budget or not only_with_budget)
