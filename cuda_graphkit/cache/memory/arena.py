"""Device memory for static inputs.

Each launch fills its static inputs anew, so all the graphs of a pool use the same blocks.
"""

from __future__ import annotations

import weakref
from contextlib import suppress

from cuda_graphkit._driver import calls
from cuda_graphkit.errors import GraphKitError
from cuda_graphkit.interop.base import DeviceMemory, Region

SMALLEST_BLOCK = 1 << 20
ALIGNMENT = 256


def _free(function: str, address: int) -> None:
    with suppress(GraphKitError), calls.relaxed_capture_mode():  # a forked child has no driver
        calls.call(function, address)


class Block:
    """One device allocation. It is freed once no graph and no array uses a piece of it."""

    ALLOCATE, FREE = "cuMemAlloc", "cuMemFree"

    def __init__(self, size: int) -> None:
        with calls.relaxed_capture_mode():
            self.address, self.size = int(calls.call(self.ALLOCATE, size)), size
        weakref.finalize(self, _free, self.FREE, self.address).atexit = False


class PinnedBlock(Block):
    """An allocation of pinned host memory."""

    ALLOCATE, FREE = "cuMemAllocHost", "cuMemFreeHost"

    def whole(self) -> DeviceMemory:
        return DeviceMemory(self.address, self.size, self)


class Arena:
    """The blocks that a pool's graphs use."""

    def __init__(self) -> None:
        self.blocks: weakref.WeakSet[Block] = weakref.WeakSet()

    def size(self) -> int:
        return sum(block.size for block in self.blocks)


class ArenaAllocator:
    """Allocates one capture's static inputs from an arena. Each capture starts at the blocks' beginnings."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self._used: dict[Block, int] = {}
        self._pieces: weakref.WeakSet[DeviceMemory] = weakref.WeakSet()

    def take(self, size: int, smallest_block: int = SMALLEST_BLOCK) -> DeviceMemory:
        fitting = (each for each in self.arena.blocks if self._used.get(each, 0) + size <= each.size)
        block = min(fitting, key=lambda each: (each.size, each.address), default=None)
        if block is None:
            # The spare room keeps a series of rising sizes from taking a block each.
            block = Block(max(size, smallest_block, min(self.arena.size(), 2 * size)))
            self.arena.blocks.add(block)
        offset = self._used.get(block, 0)
        self._used[block] = offset + -(-size // ALIGNMENT) * ALIGNMENT
        piece = DeviceMemory(block.address + offset, size, block)
        self._pieces.add(piece)
        return piece

    def regions_in_use(self) -> list[Region]:
        """Return the pieces that some array still uses."""
        return [each.span() for each in self._pieces]
