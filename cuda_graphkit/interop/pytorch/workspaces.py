"""Keeps graphs from using a cuBLAS workspace that PyTorch has freed.

PyTorch allocates a workspace for each thread and stream, and a graph's matrix products have its address built
in. It frees them when they are cleared, as Lightning does around each fit, and in some releases whenever a
CUDAGraph is reset. A graph that may use a freed workspace is captured again. So that this does not happen
over and over, after the first time our streams' workspaces come from a "lasting" pool, which nothing else
allocates from. Their memory then stays safe to use even after PyTorch has freed it.
"""

from __future__ import annotations

import bisect
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from cuda_graphkit.interop.base import Usage
from cuda_graphkit.interop.pytorch.clear_counter import ClearCounter
from cuda_graphkit.interop.pytorch.plain_modes import plain_modes
from cuda_graphkit.interop.pytorch.release import RESET_FREES_WORKSPACES

SMALLEST_BLOCK = 512  # a block of this size is no workspace, but may be a generator's state

_resets: Counter[int] = Counter()  # how often a reset has freed each stream's workspaces


@functools.cache
def _clears() -> ClearCounter:
    return ClearCounter(torch._C, "_cuda_clearCublasWorkspaces")


@functools.cache
def _lasting_pool() -> tuple[int, int]:
    pool: tuple[int, int] = torch.cuda.graph_pool_handle()
    return pool


def need_lasting_pool() -> bool:
    """Return whether PyTorch is known to free workspaces in this process."""
    return RESET_FREES_WORKSPACES or bool(_clears.cache_info().currsize and _clears().count)


def make() -> None:
    """Make PyTorch allocate the workspaces of this thread and the current stream. No capture may be open."""
    with plain_modes(), ExitStack() as stack:
        if need_lasting_pool():  # the pool is never released
            place = torch.cuda.current_device(), _lasting_pool()
            torch._C._cuda_beginAllocateCurrentThreadToPool(*place)
            stack.callback(torch._C._cuda_endAllocateToPool, *place)
        square = torch.zeros(16, 16, device="cuda", dtype=torch.float32)
        torch.addmm(square[0], square.mm(square), square)


class TapeWorkspaces:
    """Allocates the workspaces of a tape's stream again after they have been cleared.

    Otherwise the warm-up of the backward pass, which runs on that stream, would put them outside the lasting
    pool.
    """

    def __init__(self) -> None:
        self._stream, self._clears = torch.cuda.current_stream(), 0

    def renew(self) -> None:
        """Call this before each backward pass, on the thread that runs it."""
        if self._clears != (count := _clears().count) and not torch.cuda.is_current_stream_capturing():
            self._clears, current = count, torch.cuda.current_stream()
            self._stream.wait_stream(current)  # a replay may be using the same memory
            with torch.cuda.stream(self._stream):
                make()
            current.wait_stream(self._stream)


def note_reset(stream: int) -> None:
    """Record that a CUDAGraph which was captured on `stream` has been reset."""
    _resets[stream] += RESET_FREES_WORKSPACES


def recreate(stream: int) -> None:
    """Put the workspaces of `stream`, which is current, in the lasting pool before a capture.

    Where a reset frees workspaces, the older ones are freed first, so that no later reset frees them under
    the graph.
    """
    if RESET_FREES_WORKSPACES:
        with warnings.catch_warnings(), torch.inference_mode(False):
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            empty = torch.cuda.CUDAGraph(keep_graph=True)
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
            empty.reset()
        note_reset(stream)
    make()


def _lies_in(addresses: Sequence[int], block: dict[str, Any]) -> bool:
    index = bisect.bisect_left(addresses, block["address"])
    return index < len(addresses) and addresses[index] < block["address"] + block["size"]


def tests_for(usage: Usage, segments: Iterable[dict[str, Any]] | None) -> list[Callable[[], bool]]:
    """Return tests of whether the workspaces that a graph may use are still allocated.

    `segments` are the allocator's segments that could hold one outside the lasting pool. None means that any
    could.
    """
    if segments is None:
        return [_clears().unchanged_test()]
    words, accounted = sorted(usage.words), sorted(usage.accounted)
    at_risk = {
        segment["stream"]: _resets[segment["stream"]]
        for segment in segments
        if segment["stream"] and segment["segment_pool_id"] != _lasting_pool()  # no capture is on stream 0
        for block in segment["blocks"]
        if block["state"] != "inactive" and block["size"] > SMALLEST_BLOCK
        if _lies_in(words, block) and not _lies_in(accounted, block)
    }

    def none_was_reset() -> bool:
        return all(_resets[stream] == count for stream, count in at_risk.items())

    return [_clears().unchanged_test(), none_was_reset] if at_risk else []
