"""Repairs PyTorch's allocator of pinned memory after a capture.

When a pinned tensor is freed, the allocator records an event on each stream that used it, and queries those
events in later allocations. An event that was recorded under capture cannot be queried, so some later and
unrelated allocation raises. Only a CUDAGraph of PyTorch 2.11 or later keeps such events apart.
"""

from __future__ import annotations

from contextlib import ExitStack, suppress

import torch


def _allocation_count() -> int:
    stats = torch._C._cuda_hostMemoryStats()
    return int((stats.get("active_requests") or stats["allocation"])["allocated"])


def drop_captured_events_afterwards(stack: ExitStack) -> None:
    """When `stack` closes, after the capture, remove the events of the pinned tensors that it allocated."""
    before = _allocation_count()

    def drop() -> None:
        if count := _allocation_count() - before:
            torch.cuda.synchronize()  # the allocator stops at the first event that is still pending
            for _ in range(count + 1):  # each failure removes one event
                with suppress(RuntimeError):
                    torch._C._host_emptyCache()
                    return

    stack.callback(drop)
