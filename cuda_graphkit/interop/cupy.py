"""CuPy."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import cupy

from cuda_graphkit._driver import calls
from cuda_graphkit.interop.base import (
    ArrayInfo,
    AsArray,
    AsFields,
    Handles,
    Library,
    Region,
    Rule,
    Scope,
    StreamHandle,
)

STREAM_TYPES = (cupy.cuda.Stream, cupy.cuda.ExternalStream)
CURAND_HOST_KERNELS = ("gen_sequenced", "gen_mtgp", "gen_quasi", "gen_mt19937")


def _describe(array: Any) -> ArrayInfo:
    return ArrayInfo(
        array.data.ptr, array.shape, array.strides, array.dtype, array.itemsize, array.data.device_id
    )


def _host_seeds() -> list[object]:
    """cupy.random's functions pass each kernel a seed that they count up on the host."""
    states = getattr(sys.modules.get("cupy.random._generator"), "_random_states", {})
    return [getattr(state, "_rk_seed", None) for state in states.values()]


def _grow(blocks: list[Region], size: int) -> Any:
    with calls.relaxed_capture_mode():
        memory = cupy.cuda.Memory(size)
    blocks.append((memory.ptr, memory.ptr + size))
    return cupy.cuda.MemoryPointer(memory, 0)


class CupyScope(Scope):
    """A private pool. In the shared one, later arrays would take memory that the graph still writes."""

    def __init__(self, previous: CupyScope | None) -> None:
        self.blocks: list[Region] = previous.blocks if previous else []
        self.pool: Any = previous.pool if previous else cupy.cuda.MemoryPool(partial(_grow, self.blocks))
        self.sharers: set[int] = previous.sharers if previous else set()
        self.sharers.add(id(self))
        self.seeds = _host_seeds()
        self.fft_plans: list[object] = []

    def redirect(self, stack: ExitStack) -> None:
        stack.enter_context(cupy.cuda.using_allocator(self.pool.malloc))

    def end(self) -> None:
        # CuPy's plan cache drops old plans, and their workspaces with them.
        self.fft_plans = [node.plan for _, node in cupy.fft.config.get_plan_cache()]

    def objection(self, kernel_names: Iterable[str]) -> str | None:
        if self.seeds != _host_seeds() or any(
            k in name for name in kernel_names for k in CURAND_HOST_KERNELS
        ):
            return (
                "it draws from cupy.random's host-side state, which a replay would not advance. "
                "Use a generator from cupy.random.default_rng()"
            )
        return None

    def regions(self) -> list[Region]:
        return list(self.blocks)

    def release(self) -> None:
        self.fft_plans = []
        self.sharers.discard(id(self))
        if not self.sharers:  # a dropped pool would keep its blocks until the collector finds it
            self.pool.free_all_blocks()


class Adapter(Library):
    name = "CuPy"
    has_current_stream = True

    def __init__(self) -> None:
        self.current_stream = cupy.cuda.get_current_stream  # type: ignore[method-assign]
        self.stream_on_device = cupy.cuda.get_current_stream

    def graph_handles(self, obj: Any) -> Handles | None:
        return Handles(obj.graph, obj.graphExec) if isinstance(obj, cupy.cuda.Graph) else None

    def stream_reader(self, cls: type) -> Callable[[Any], Any] | None:
        return operator.attrgetter("ptr") if issubclass(cls, STREAM_TYPES) else None

    def rule(self, cls: type) -> Rule | None:
        if issubclass(cls, cupy.ndarray):
            flag = "_c_contiguous" if cls is cupy.ndarray else None
            return AsArray(_describe, data_pointer=cupy.cuda.MemoryPointer, row_major_flag=flag)
        return AsFields(("_rk_seed",)) if issubclass(cls, cupy.random.RandomState) else None

    def is_on_stream(self, stream: int) -> bool:
        return bool(cupy.cuda.get_current_stream().ptr == stream)

    @contextmanager
    def on_stream(self, stream: int) -> Iterator[None]:
        previous = cupy.cuda.get_current_stream()
        try:
            with cupy.cuda.Stream.from_external(StreamHandle(stream)):
                yield
        finally:  # CuPy returns to the enclosing block's stream, and forgets one that use() made current
            previous.use()

    def scope(self, stream: int, arrays: Sequence[Any], previous: Scope | None) -> Scope | None:
        return CupyScope(previous if isinstance(previous, CupyScope) else None)

    def copier(self, array: Any, stream: int) -> Callable[[], Any]:
        return partial(array.copy, "K")
