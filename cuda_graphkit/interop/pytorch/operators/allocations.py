"""The blocks that PyTorch's allocator hands out during a capture, an operator's own temporaries included."""

from __future__ import annotations

import bisect
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from cuda_graphkit.interop.base import Allocation, Region, Uncacheable

SIZE_CLASSES = ("small_pool", "large_pool")
INCOMPLETE = (
    "PyTorch's memory history lacks some of its allocations",
    "Stop recording it, or raise its max_entries",
)


class Counters(NamedTuple):
    """The allocator's running counts. `freed` has the blocks and the bytes of each size class."""

    allocations: int
    freed: list[tuple[int, int]]


def read_counters(device: int) -> Counters:
    stats = torch._C._cuda_memoryStats(device)
    blocks, sizes = stats["allocation"], stats["allocated_bytes"]
    freed = [(blocks[each]["freed"], sizes[each]["freed"]) for each in SIZE_CLASSES]
    return Counters(blocks["all"]["allocated"], freed)


def sizes_freed(before: Counters, after: Counters) -> list[int]:
    """Estimate the size of each block that was freed between two readings. Only their sum is known."""
    pairs = zip(before.freed, after.freed, strict=True)
    changes = [(later[0] - earlier[0], later[1] - earlier[1]) for earlier, later in pairs]
    return [size // count for count, size in changes for _ in range(count)]


def _record_history(stack: ExitStack) -> None:
    if not torch._C._cuda_isHistoryEnabled():
        torch.cuda.memory._record_memory_history("all", context=None, stacks="python")
        stack.callback(torch.cuda.memory._record_memory_history, None)


class PoolLog:
    """Lists what one capture allocates in its pool, from the allocator's history.

    That history also has other threads' events, and perhaps older ones. The capture's own follow those of a
    marker, which stays allocated so that its address identifies it.
    """

    def __init__(self, pool: tuple[int, int]) -> None:
        self._pool = pool
        self._marker: Any = None

    def record(self, stack: ExitStack) -> None:
        _record_history(stack)
        stack.callback(setattr, self, "_marker", None)

    def restart(self) -> None:
        self._marker = torch.UntypedStorage(1, device="cuda")

    def allocations(self) -> list[Allocation]:
        snapshot = torch.cuda.memory._snapshot()
        segments = [each for each in snapshot["segments"] if each["segment_pool_id"] == self._pool]
        bounds = sorted(each["address"] + end for each in segments for end in (0, each["total_size"]))
        blocks = (block for each in segments for block in each["blocks"])
        live = {block["address"] for block in blocks if block["state"] == "active_allocated"}
        found, marker = list[Allocation](), self._marker.data_ptr()
        for event in reversed(snapshot["device_traces"][self._marker.device.index]):
            if event["action"] == "alloc" and bisect.bisect_right(bounds, address := event["addr"]) % 2:
                if address == marker:
                    return found[::-1]
                found.append(Allocation(address, event["size"], address in live))
                live.discard(address)  # Earlier allocations at this address have been freed.
        raise Uncacheable(*INCOMPLETE)


class Allocations:
    """The allocations of one capture, from the allocator's history. `Counters.allocations` numbers them."""

    def __init__(self, device: int) -> None:
        self.device = device
        self._first = 0
        self._blocks: list[Region] | None = None
        self._segments: list[dict[str, Any]] = []
        self._handed_out: list[Region] = []  # sorted, and without those that a later one overlaps
        self._applied = 0

    def record(self, stack: ExitStack) -> None:
        _record_history(stack)
        self._first = read_counters(self.device).allocations
        stack.callback(self._read)

    def _read(self) -> None:
        count, snapshot = read_counters(self.device).allocations - self._first, torch.cuda.memory._snapshot()
        made = [each for each in snapshot["device_traces"][self.device] if each["action"] == "alloc"]
        if len(made) >= count and read_counters(self.device).allocations - self._first == count:
            self._blocks = [(each["addr"], each["addr"] + each["size"]) for each in made[len(made) - count :]]
        self._segments = sorted(snapshot["segments"], key=lambda each: each["address"])

    def between(self, start: int, stop: int) -> list[Region]:
        if self._blocks is None:
            raise Uncacheable(*INCOMPLETE)
        return self._blocks[start - self._first : stop - self._first]

    def block_around(self, address: int, count: int) -> Region | None:
        """Return the block that held `address` after `count` allocations. `count` must never go down."""
        blocks = self._handed_out
        for first, end in self.between(self._first + self._applied, count):
            start = bisect.bisect_right(blocks, first, key=lambda each: each[1])
            blocks[start : bisect.bisect_left(blocks, end, key=lambda each: each[0])] = [(first, end)]
            self._applied += 1
        index = bisect.bisect_right(blocks, address, key=lambda each: each[0]) - 1
        if index >= 0 and address < blocks[index][1]:
            return blocks[index]
        index = bisect.bisect_right(self._segments, address, key=lambda each: each["address"]) - 1
        for block in self._segments[index]["blocks"] if index >= 0 else ():
            if 0 <= address - block["address"] < block["size"]:
                size = block["size"] if block["state"] != "inactive" else 0
                return block["address"], block["address"] + size
        return None
