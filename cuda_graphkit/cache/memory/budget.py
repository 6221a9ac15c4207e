"""Limits the device memory that all graphs together keep, so that the rest of the program does not run out.

Eager code returns its temporaries to the allocator, and a graph keeps them. PyTorch reports a failed
allocation only after it has given up, which is too late to evict a graph for it. So graphs have to leave room
in advance: for the program's peak so far, and for larger inputs that are still to come. A graph that would
need more than that gains little anyway, since kernels on that much data take longer than their launches.
"""

from __future__ import annotations

from cuda_graphkit import interop
from cuda_graphkit.cache.memory.pools import bytes_in_pools
from cuda_graphkit.cache.memory.resources import GraphResources
from cuda_graphkit.cache.reasons import Kind, Refusal

SHARE_OF_CAPACITY = 1 / 8
SHARE_OF_SPARE = 1 / 2  # the rest is for fragmentation, and for a peak that rises
# Capturing also costs memory outside the pools: libraries make workspaces for our stream, and keep them.
WORKSPACE_BYTES = 128 << 20
REMEDY = "Set max_bytes to choose the limit yourself"


def _budget() -> int | None:
    """Return the bytes that all pools may hold, or None if no library needs room to be left."""
    uses = filter(None, (library.memory_use() for library in interop.libraries()))
    limits = (
        min(SHARE_OF_CAPACITY * use.capacity, SHARE_OF_SPARE * (use.capacity - use.peak - WORKSPACE_BYTES))
        for use in uses
    )
    return min(map(int, limits), default=None)


def refusal_to_capture() -> Refusal | None:
    """Refuse to begin a capture if the program has needed nearly all of its memory."""
    if (budget := _budget()) is None or budget > 0:
        return None
    return Refusal(Kind.OUT_OF_MEMORY, "the program's peak leaves no device memory for graphs", remedy=REMEDY)


def refusal_to_keep(captured: GraphResources) -> Refusal | None:
    """Refuse a graph whose capture has taken the pools over the budget."""
    if not (captured.added_bytes or captured.arena_regions) or (budget := _budget()) is None:
        return None
    if (held := bytes_in_pools(only_with_budget=True)) <= budget:
        return None
    detail = (
        f"graphs would keep {held >> 20} MiB of device memory, and {max(budget, 0) >> 20} MiB can be spared"
    )
    return Refusal(Kind.OUT_OF_MEMORY, detail, remedy=REMEDY)
