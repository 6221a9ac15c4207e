"""PyTorch's part in a capture."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import torch

from cuda_graphkit._driver import calls
from cuda_graphkit.interop.base import Region, Uncacheable, Usage
from cuda_graphkit.interop.duties import Scope
from cuda_graphkit.interop.pytorch import internals, release, workspaces
from cuda_graphkit.interop.pytorch.tensors import Tensors

DEFAULT_POOL = (0, 0)
RANDOM_KERNEL = re.compile("philox|distribution|dropout|rand|flash|fmha|sdpa|triton", re.I)
# Compiled and scripted code holds its constants for as long as it lives itself.
HOLDS_CONSTANTS = frozenset({"compile_wrapper", "ScriptModule", "ScriptFunction", "ScriptMethod"})


def on_stream(stream: int) -> AbstractContextManager[object]:
    target = torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()
    context: AbstractContextManager[object] = torch.cuda.stream(target)
    return context


def _region(segment: dict[str, Any]) -> Region:
    return segment["address"], segment["address"] + segment["total_size"]


def _segments() -> list[dict[str, Any]]:
    # Given a pool, PyTorch 2.11's snapshot drops a reference to its ID, and corrupts the heap.
    segments: list[dict[str, Any]] = torch.cuda.memory_snapshot(**release.SNAPSHOT_OPTIONS)
    return segments


class PoolTally:
    """The scopes that share one of PyTorch's pools, and its bytes."""

    sharers = size = 0


class TorchScope(Scope):
    """A PyTorch graph that holds the pool and the random-number state, but none of the work.

    PyTorch begins the capture, so that its allocator and generator know of it. We end it and keep the
    graph, then let PyTorch end an empty one. That leaves PyTorch in order even after a failed capture.
    """

    splits_blocks = True
    may_draw_unseen = False  # from a generator that only compiled code holds

    def __init__(self, tensors: Tensors, stream: int, previous: TorchScope | None) -> None:
        self.tensors, self.stream = tensors, stream
        self.pool: Any = previous.pool if previous else torch.cuda.graph_pool_handle()
        self.tally: PoolTally = previous.tally if previous else PoolTally()
        self.tally.sharers += 1
        self.earlier: list[Region] = previous.own if previous else []
        self.lasting: set[tuple[int, int]] = (
            previous.lasting if previous else set()
        )  # blocks that stay in use
        self.shells: list[Any] = []  # one for each segment
        self.is_open = False
        self.generators = [torch.cuda.default_generators[torch.cuda.current_device()]]
        self.in_use: set[tuple[int, int]] = set()
        self.buffers: internals.LibraryBuffers | None = None
        self.own: list[Region] = []
        self.others: list[dict[str, Any]] = []
        self.has_lasting_workspaces = workspaces.are_made_to_last()
        self.on_other_streams: list[dict[str, Any]] = []  # of its own segments

    def redirect(self, stack: ExitStack) -> None:
        # A cast cached outside the capture would be freed under the graph; one cached inside is not computed.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)

    def include(self, generators: Iterable[Any]) -> None:
        own = (
            each for each in generators if isinstance(each, torch.Generator) and each.device.type == "cuda"
        )
        self.generators += [
            each for each in own if each.device.index in (None, self.generators[0].device.index)
        ]

    def begin(self) -> bool:
        if self.has_lasting_workspaces and not self.shells:
            workspaces.make_anew(self.stream)
        shell = torch.cuda.CUDAGraph(keep_graph=True)
        # The generator's device state is made here, and later captures outside inference mode write to it.
        with torch.inference_mode(False):
            for generator in () if release.GENERATORS_REGISTER_THEMSELVES else self.generators[1:]:
                shell.register_generator_state(generator)
            shell.capture_begin(pool=self.pool, capture_error_mode="thread_local")
        self.shells.append(shell)
        self.is_open = True
        return True

    def reserve(self, size: int) -> None:
        with suppress(torch.OutOfMemoryError):
            torch.UntypedStorage(size, device="cuda")

    def pause(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        calls.begin_capture(self.stream)
        with warnings.catch_warnings(), on_stream(self.stream):
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            self.shells[-1].capture_end()

    def end(self) -> None:
        if not self.shells:
            return
        self.pause()
        segments = _segments()
        self.own = [_region(each) for each in segments if each["segment_pool_id"] == self.pool]
        self.tally.size = sum(end - first for first, end in self.own)
        self.others = [each for each in segments if each["segment_pool_id"] != self.pool]
        self.on_other_streams = [
            each
            for each in segments
            if each["segment_pool_id"] == self.pool and each["stream"] != self.stream
        ]

    def regions(self) -> list[Region]:
        return self.own

    def cached_regions(self) -> list[Region]:
        return [_region(each) for each in self.others]

    def has_its_code(self) -> bool:
        return self.buffers is None or self.buffers.has_its_code()

    def has_survivors(self) -> bool:
        segments = [each for each in _segments() if each["segment_pool_id"] == self.pool] if self.own else []
        blocks = (
            block for each in segments for block in each["blocks"] if block["state"] == "active_allocated"
        )
        in_use = self.in_use = {(block["address"], block["requested_size"]) for block in blocks}
        new = in_use - self.lasting
        if any(
            first < address + size and address < end for address, size in new for first, end in self.earlier
        ):
            return True
        self.lasting = in_use
        return False

    def regions_in_use(self) -> list[Region]:
        return [(address, address + size) for address, size in self.in_use]

    def secure(self, usage: Usage) -> list[Callable[[], bool]]:
        doubtful = [*self.others, *self.on_other_streams] if self.has_lasting_workspaces else None
        buffers = self.buffers = internals.LibraryBuffers(usage, doubtful)
        self.may_draw_unseen = release.GENERATORS_REGISTER_THEMSELVES and any(
            map(RANDOM_KERNEL.search, usage.kernel_names)
        )
        accounted = [*usage.accounted, *buffers.addresses]
        if HOLDS_CONSTANTS.isdisjoint(usage.code_names) and any(
            self._is_unaccounted(address, accounted) for address in usage.strays
        ):
            raise Uncacheable(
                "it uses a tensor that only compiled code holds, which could be freed under the graph",
                "Pass the tensor as an argument, or name it in keep_alive",
            )
        return buffers.tests

    def _is_unaccounted(self, address: int, accounted: list[int]) -> bool:
        for segment in self.others:
            first, end = _region(segment)
            # What lies in a graph's pool, or was made for our own stream, is PyTorch's own.
            if first <= address < end and segment["segment_pool_id"] == DEFAULT_POOL:
                if segment["stream"] == self.stream:
                    return False
                block = next(each for each in segment["blocks"] if address - each["address"] < each["size"])
                return not any(0 <= each - block["address"] < block["size"] for each in accounted)
        return False

    def preparation(self) -> dict[int, Callable[[], object]]:
        self.others, self.on_other_streams = [], []
        drawing = {
            index: shell.replay
            for index, shell in enumerate(self.shells)
            if self.may_draw_unseen or self._draws(shell)
        }
        self.generators = []
        # PyTorch had no part in this graph. Even once reset, a shell holds the generator's device memory.
        if not (drawing or self.own):
            self.shells, self.pool = [], None
            workspaces.note_reset(self.stream)
        return drawing

    def _draws(self, shell: Any) -> bool:
        """Only its replay tells the graph's kernels where the generators are, and moves those on."""
        offsets = {each: each.get_offset() for each in self.generators}
        shell.replay()
        moved = {each: offset for each, offset in reversed(offsets.items()) if each.get_offset() != offset}
        for generator, offset in moved.items():
            generator.set_offset(offset)
        return bool(moved)

    def release(self) -> None:
        for shell in self.shells:
            shell.reset()
        workspaces.note_reset(self.stream)
        self.tally.sharers -= 1
        if not self.tally.sharers:
            self.tensors.note_released_pool(self.tally.size)
