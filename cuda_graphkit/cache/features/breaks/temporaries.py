"""Carries the temporaries that are alive at a break over to another capture of the same code.

The two captures have their temporaries at different addresses, but have made the same allocations in the same
order. So an allocation is identified by its library, its size, and the number of earlier ones like it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from cuda_graphkit.cache.memory.arena import Block
from cuda_graphkit.cache.memory.pools import Pool
from cuda_graphkit.cache.memory.resources import GraphResources
from cuda_graphkit.cache.replay._copies import copy_many
from cuda_graphkit.cache.replay.copy_kernel import copy_kernels
from cuda_graphkit.interop.library import Library

ALIGNMENT = 16
LARGEST_KEPT_BLOCK = 16 << 20

Key = tuple[Library, int, int]


class Temporaries(NamedTuple):
    """The allocations of a capture up to one break: how many there were of each size, and the live ones."""

    counts: Counter[tuple[Library, int]]
    addresses: dict[Key, int]

    @classmethod
    def of(cls, resources: GraphResources) -> Temporaries:
        found = cls(Counter(), {})
        for library, scope in resources.scopes.items():
            for address, size, is_live in scope.allocations():
                if is_live and size:
                    found.addresses[library, size, found.counts[library, size]] = address
                found.counts[library, size] += 1
        return found

    def can_be_filled_from(self, other: Temporaries) -> bool:
        return all(self.counts[key[:2]] == other.counts[key[:2]] for key in self.addresses)


class SavedTemporaries:
    """A copy of the live temporaries, which stays valid while other graphs use their pool."""

    def __init__(self, source: Temporaries, pool: Pool, context: int, stream: int) -> None:
        self.source, self._pool, self._stream = source, pool, stream
        self._kernels = copy_kernels(context)
        self._offsets: dict[Key, int] = {}
        size = 0
        for key in source.addresses:
            self._offsets[key], size = size, size + key[1] + -key[1] % ALIGNMENT
        block, pool.spare_block = pool.spare_block, None
        self._block = block if block is not None and block.size >= size else Block(max(size, 1))
        start = self._block.address
        self.copy((start + self._offsets[key], address, key[1]) for key, address in source.addresses.items())

    def copy(self, copies: Iterable[tuple[int, int, int]]) -> None:
        copy_many(copies, self._kernels, self._stream)

    def overwrite(self, address: int, source: int, size: int) -> None:
        """Replace the saved bytes of the temporary at `address`, if there is one, with those at `source`."""
        for key, first in self.source.addresses.items():
            if first <= address < first + key[1]:
                target = self._block.address + self._offsets[key] + address - first
                self.copy([(target, source, min(size, first + key[1] - address))])

    def restore(self, target: Temporaries) -> None:
        """Fill `target`, once. A temporary that was dead in the source is one that the code cannot reach."""
        start, offsets = self._block.address, self._offsets
        self.copy(
            (at, start + offsets[key], key[1]) for key, at in target.addresses.items() if key in offsets
        )
        if self._block.size <= LARGEST_KEPT_BLOCK:  # Freeing it would wait for the device.
            self._pool.spare_block = self._block
