"""The memory that the graphs of one stream share.

They run one at a time, and a call's results are copied out before the next can start. So a graph may use any
memory that the others only use for temporaries. Graphs that leave more behind have pools of their own kind.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable

from cuda_graphkit.cache.memory.arena import Arena
from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.interop.autograd import Tenant
from cuda_graphkit.interop.base import Region
from cuda_graphkit.interop.duties import Library, Scope

TOLERATED_WASTE = 64 << 20
SMALL_FOOTPRINT = 4 << 20

_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_shared: weakref.WeakValueDictionary[Hashable, Pool] = weakref.WeakValueDictionary()


class Share:
    """One graph's part in a pool: the libraries' scopes, and what it uses of their memory."""

    def __init__(self) -> None:
        self.scopes: dict[Library, Scope] = {}
        self.temporaries = Regions()  # all that it could use
        self.footprint = Regions()  # what it does
        self.growth: set[Region] = set()  # the blocks that its capture added to the pool
        self.added_bytes = 0  # less than those, where one has only been extended
        self.evict: Callable[[str], object] = lambda reason: None


class Pool:
    """Libraries give a pool's memory back only as a whole, once its last graph has gone.

    Its members change only under the capture lock.
    """

    def __init__(self) -> None:
        self.arena = Arena()
        self.members: set[Share] = set()
        self._scopes: defaultdict[Library, dict[Share, Scope]] = defaultdict(
            dict
        )  # with memory, oldest first
        self.is_open = True
        self.loan = threading.Lock()  # held for the whole of a call with marked functions
        self.tenant: Callable[[], Tenant | None] = lambda: None  # the call that waits for its backward pass
        self._held = Regions()
        _pools.add(self)

    def latest_scope(self, library: Library) -> Scope | None:
        return next(reversed(self._scopes[library].values()), None)

    def size(self) -> int:
        return self._held.size() + self.arena.size()

    def note_growth(self, member: Share) -> None:
        """After its capture, whether or not that succeeded."""
        regions = [region for scope in member.scopes.values() for region in scope.regions()]
        for library, scope in member.scopes.items():
            if scope.regions():
                self._scopes[library][member] = scope
        member.growth = {
            each for each in regions if not (each[0] in self._held and each[1] - 1 in self._held)
        }
        before, self._held = self._held.size(), Regions([*self._held, *regions])
        member.added_bytes = self._held.size() - before

    def wanted_reserves(self, latest: Share) -> dict[Library, int]:
        """If rising sizes have left many blocks that are too small, the size of one that would do for all."""
        if not latest.growth:
            return {}
        reserves = {}
        for library, scope in latest.scopes.items():
            blocks = scope.regions() if scope.splits_blocks else []
            most = max(_bytes_touched(member, blocks) for member in self.members)
            if Regions(blocks).size() > 2 * most + TOLERATED_WASTE:
                reserves[library] = most
        return reserves

    def close(self, reason: str, spared: Share | None = None) -> None:
        """Later captures get a new pool."""
        self.is_open = False
        for member in [each for each in self.members if each is not spared]:
            member.evict(reason)

    def remove(self, member: Share) -> None:
        """A few small graphs must not hold on to the room of a large one that has gone."""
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


def _bytes_touched(member: Share, blocks: list[Region]) -> int:
    return sum(end - first for first, end in blocks if first in member.footprint)


def shared_pool(owner: Hashable) -> Pool:
    pool = _shared.get(owner)
    if pool is None or not pool.is_open:
        pool = _shared[owner] = Pool()
    return pool


def bytes_in_pools() -> int:
    return sum(pool.size() for pool in list(_pools))
