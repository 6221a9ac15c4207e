"""PyTorch's part in one capture: the pool of the graph's temporaries, and the buffers that it borrows."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import torch

from cuda_graphkit.interop._intercept import intercept
from cuda_graphkit.interop.base import Allocation, CaptureRequest, Purpose, Region, Uncacheable, Usage
from cuda_graphkit.interop.library import Scope
from cuda_graphkit.interop.pytorch import (
    captures,
    collectives,
    library_buffers,
    pinned,
    release,
    transfers,
    workspaces,
)
from cuda_graphkit.interop.pytorch.operators.allocations import PoolLog
from cuda_graphkit.interop.pytorch.tensors import Tensors

DEFAULT_POOL = (0, 0)
RANDOM_KERNEL = re.compile("philox|distribution|dropout|rand|flash|fmha|sdpa|triton", re.I)
# Compiled and scripted functions keep their constant tensors alive, so a graph may use those.
HOLDS_CONSTANTS = frozenset({"compile_wrapper", "ScriptModule", "ScriptFunction", "ScriptMethod"})

Segment = dict[str, Any]  # one cudaMalloc of the caching allocator, as torch.cuda.memory_snapshot() lists it


def on_stream(stream: int) -> AbstractContextManager[object]:
    target = torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()
    context: AbstractContextManager[object] = torch.cuda.stream(target)
    return context


def _region(segment: Segment) -> Region:
    return segment["address"], segment["address"] + segment["total_size"]


def _segments() -> list[Segment]:
    # Given a pool, PyTorch 2.11's snapshot drops a reference to its ID, and corrupts the heap.
    segments: list[Segment] = torch.cuda.memory_snapshot(**release.SNAPSHOT_OPTIONS)
    return segments


def _is_capturing(original: Callable[[], bool]) -> bool:
    """Tell only PyTorch and this package about the capture.

    Other code that asks, such as transformers, then skips a read and so chooses other kernels than eager.
    """
    frame: Any = sys._getframe()
    while frame.f_code.co_name != "is_current_stream_capturing" and frame.f_back is not None:
        frame = frame.f_back
    caller = str((frame.f_back or frame).f_globals.get("__name__"))
    return caller.startswith(("torch.", "cuda_graphkit.")) and original()


class SharedPool:
    """A private pool of PyTorch's allocator, which the graphs of several scopes take temporaries from."""

    def __init__(self) -> None:
        self.id: tuple[int, int] = torch.cuda.graph_pool_handle()
        self.scope_count = self.size = 0
        # Each CUDAGraph also refers to a pinned pool with this ID. Once the last has been reset, another
        # capture_begin fails halfway and leaves the generator unusable. So one is kept.
        self.spare_capture: captures.GeneratorCapture | None = None


class TorchScope(Scope):
    """Sends one capture's allocations to a private pool, and keeps that pool alive for the graph."""

    splits_blocks = True

    def __init__(self, tensors: Tensors, request: CaptureRequest, previous: TorchScope | None) -> None:
        self.tensors, self.stream = tensors, request.stream
        self.pool: SharedPool = previous.pool if previous else SharedPool()
        self.capture = captures.choose(request, self.pool.id)
        self.pool.scope_count += 1
        self.has_begun, self.purpose = False, request.purpose
        self.log = PoolLog(self.pool.id) if request.has_breaks and request.is_used else None
        self.attention_seeds: list[Any] = []
        self.has_lasting_workspaces = workspaces.need_lasting_pool()
        self.buffers: library_buffers.LibraryBuffers | None = None
        # A generator that only compiled code holds joins a capture by itself, so we cannot see it move.
        self.may_use_hidden_generator = False

        self.pool_regions: list[Region] = []
        self.earlier_regions: list[Region] = previous.pool_regions if previous else []
        self.segments_outside: list[Segment] = []
        self.segments_on_other_streams: list[Segment] = []  # in the pool
        # The pool's allocated blocks, by address and size: now, and as earlier captures left them.
        self.live_blocks: set[tuple[int, int]] = set()
        self.accepted_blocks: set[tuple[int, int]] = previous.accepted_blocks if previous else set()

    def redirect(self, stack: ExitStack) -> None:
        # A cast cached outside the capture would be freed under the graph; one cached inside is not computed.
        torch.clear_autocast_cache()
        if self.purpose is not Purpose.RESUME:
            stack.callback(torch.clear_autocast_cache)
        if self.purpose is not Purpose.ENTRY:
            self.attention_seeds = transfers.collect_attention_seeds(stack)
        if self.log is not None:
            self.log.record(stack)
        intercept(stack, torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", _is_capturing)
        if not release.GENERATOR_STATE_IS_PER_CAPTURE:  # later releases are always captured with a CUDAGraph
            pinned.drop_captured_events_afterwards(stack)
        stack.push(self.capture.explain_failure)

    def begin(self) -> bool:
        is_first, self.has_begun = not self.has_begun, True
        if is_first and self.has_lasting_workspaces:
            workspaces.recreate(self.stream)
        elif is_first and self.log is not None:  # Otherwise only a stream's first capture would list them.
            workspaces.make()
        has_begun_capture = self.capture.begin()
        if is_first and self.log is not None:
            self.log.restart()
        return has_begun_capture

    def reserve(self, size: int) -> None:
        with suppress(torch.OutOfMemoryError):
            torch.UntypedStorage(size, device="cuda")
        if self.log is not None:
            self.log.restart()

    def allocations(self) -> list[Allocation]:
        return [] if self.log is None else self.log.allocations()

    def before_launch(self) -> None:
        self.capture.update_generators()

    def go_on_eagerly(self) -> None:
        # An eager backward pass reads these on the host: see autograd/seeds.py.
        while self.attention_seeds:
            seed = self.attention_seeds.pop()
            seed.data = seed.cpu()

    def pause(self) -> None:
        self.capture.end()

    def end(self) -> None:
        if not self.has_begun:
            return
        self.capture.end()
        segments = _segments()
        in_pool = [each for each in segments if each["segment_pool_id"] == self.pool.id]
        self.pool_regions = list(map(_region, in_pool))
        self.pool.size = sum(each["total_size"] for each in in_pool)
        self.segments_outside = [each for each in segments if each["segment_pool_id"] != self.pool.id]
        self.segments_on_other_streams = [each for each in in_pool if each["stream"] != self.stream]

    def regions(self) -> list[Region]:
        return self.pool_regions

    def cached_regions(self) -> list[Region]:
        return list(map(_region, self.segments_outside))

    def has_loaded_code(self) -> bool:
        return self.buffers is None or self.buffers.has_loaded_code()

    def has_survivors(self) -> bool:
        self.live_blocks = {
            (block["address"], block["requested_size"])
            for segment in (_segments() if self.pool_regions else ())
            if segment["segment_pool_id"] == self.pool.id
            for block in segment["blocks"]
            if block["state"] == "active_allocated"
        }
        new = self.live_blocks - self.accepted_blocks
        if any(first < at + size and at < end for at, size in new for first, end in self.earlier_regions):
            return True
        self.accepted_blocks = self.live_blocks
        return False

    def regions_in_use(self) -> list[Region]:
        return [(address, address + size) for address, size in self.live_blocks]

    def secure(self, usage: Usage) -> list[Callable[[], bool]]:
        collectives.refuse_nccl_kernels(usage.kernel_names)
        candidates = [*self.segments_outside, *self.segments_on_other_streams]
        self.buffers = library_buffers.LibraryBuffers(
            usage, candidates if self.has_lasting_workspaces else None
        )
        self.may_use_hidden_generator = release.GENERATORS_REGISTER_THEMSELVES and any(
            map(RANDOM_KERNEL.search, usage.kernel_names)
        )
        accounted = [*usage.accounted, *self.buffers.addresses]
        if HOLDS_CONSTANTS.isdisjoint(usage.code_names) and any(
            self._is_in_unknown_tensor(address, accounted) for address in usage.unexplained_addresses
        ):
            raise Uncacheable(
                "it uses a tensor that only compiled code holds, which could be freed under the graph",
                "Pass the tensor as an argument, or name it in keep_alive",
            )
        return self.buffers.tests

    def _is_in_unknown_tensor(self, address: int, accounted: list[int]) -> bool:
        """Return whether `address` lies in a block of the default pool with no `accounted` address."""
        for segment in self.segments_outside:
            first, end = _region(segment)
            # Blocks in a graph's pool or on the capture stream are PyTorch's own, such as workspaces.
            if first <= address < end and segment["segment_pool_id"] == DEFAULT_POOL:
                if segment["stream"] == self.stream:
                    return False
                block = next(each for each in segment["blocks"] if address - each["address"] < each["size"])
                return not any(0 <= each - block["address"] < block["size"] for each in accounted)
        return False

    def preparation(self) -> dict[int, Callable[[], object]]:
        self.segments_outside, self.segments_on_other_streams = [], []
        updates = self.capture.generator_updates(self.may_use_hidden_generator)
        if not (updates or self.pool_regions):  # PyTorch has no part in this graph
            self.capture.release()
        return updates

    def release(self) -> None:
        pool = self.pool
        pool.scope_count -= 1
        if pool.spare_capture is None and isinstance(self.capture, captures.GeneratorCapture):
            pool.spare_capture = self.capture if self.capture.has_graphs() else None
        if self.capture is not pool.spare_capture:
            self.capture.release()
        if not pool.scope_count:
            if pool.spare_capture is not None:
                pool.spare_capture.release()
            self.tensors.note_released_pool(pool.size)
