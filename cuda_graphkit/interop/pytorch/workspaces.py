"""cuBLAS's workspaces, which PyTorch keeps for each thread and stream and lets go without telling anybody.

A graph that may use one is captured again after that. Some programs clear them often, as Lightning does
around each fit. From the first time on, ours are made in a pool that nothing else gets memory from.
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
from cuda_graphkit.interop.pytorch.clearings import Clearings
from cuda_graphkit.interop.pytorch.release import RESET_FREES_WORKSPACES

SMALLEST_BLOCK = 512  # such as a generator's state

_resets: Counter[int] = Counter()  # by stream


@functools.cache
def _clearings() -> Clearings:
    return Clearings(torch._C, "_cuda_clearCublasWorkspaces")


@functools.cache
def _lasting_pool() -> tuple[int, int]:
    pool: tuple[int, int] = torch.cuda.graph_pool_handle()
    return pool


def need_lasting_pool() -> bool:
    return RESET_FREES_WORKSPACES or bool(_clearings.cache_info().currsize and _clearings().count)


def make() -> None:
    """Those of this thread and the current stream, outside any capture."""
    with ExitStack() as stack:
        for mode in (torch._C.DisableTorchFunction(), torch.no_grad(), torch.autocast("cuda", enabled=False)):
            stack.enter_context(mode)
        if need_lasting_pool():  # the pool is never released
            place = torch.cuda.current_device(), _lasting_pool()
            torch._C._cuda_beginAllocateCurrentThreadToPool(*place)
            stack.callback(torch._C._cuda_endAllocateToPool, *place)
        square = torch.zeros(16, 16, device="cuda", dtype=torch.float32)
        torch.addmm(square[0], square.mm(square), square)


class TapeWorkspaces:
    """Those of the stream that a tape was recorded on.

    The warm-up of its backward pass runs there too, and would make ones that do not last for the capture.
    """

    def __init__(self) -> None:
        self._stream, self._clearings = torch.cuda.current_stream(), 0

    def renew(self) -> None:
        """On the thread of the backward pass, and before it."""
        if self._clearings != (count := _clearings().count) and not torch.cuda.is_current_stream_capturing():
            self._clearings, current = count, torch.cuda.current_stream()
            self._stream.wait_stream(current)  # a replay may be using the same memory
            with torch.cuda.stream(self._stream):
                make()
            current.wait_stream(self._stream)


def note_reset(stream: int) -> None:
    """Of a PyTorch graph that was captured on `stream`."""
    _resets[stream] += RESET_FREES_WORKSPACES


def recreate(stream: int) -> None:
    """The current stream's. Where one of our resets would free older ones under a graph, that comes first."""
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
    """`segments` could hold a workspace that `make` has not made to last. With None, any could."""
    if segments is None:
        return [_clearings().none_from_now()]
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

    return [_clearings().none_from_now(), none_was_reset] if at_risk else []
