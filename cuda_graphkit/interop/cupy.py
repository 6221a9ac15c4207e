"""CuPy."""

from __future__ import annotations

import functools
import gc
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CodeType, FrameType
from typing import Any

import cupy
import numpy

from cuda_graphkit._driver import calls
from cuda_graphkit._interrupts import report_handled_error
from cuda_graphkit.interop._intercept import intercept
from cuda_graphkit.interop.base import (
    HOST,
    ArrayInfo,
    AsArray,
    Blank,
    DeviceMemory,
    Handles,
    Region,
    Rule,
    Stage,
    StreamHandle,
    Uncacheable,
    Usage,
)
from cuda_graphkit.interop.duties import Library, Scope
from cuda_graphkit.interop.padding import NdarrayPadding, Padding

STREAM_TYPES = (cupy.cuda.Stream, cupy.cuda.ExternalStream)
OUT_OF_MEMORY = 2
CURAND_HOST_KERNELS = ("gen_sequenced", "gen_mtgp", "gen_quasi", "gen_mt19937")
HOST_SEEDED = Uncacheable(
    "it draws from cupy.random's host-side state, which a replay would not advance",
    "Use a generator from cupy.random.default_rng()",
)


def _describe(array: Any) -> ArrayInfo:
    return ArrayInfo(
        array.data.ptr, array.shape, array.strides, array.dtype, array.itemsize, array.data.device_id
    )


@functools.lru_cache(maxsize=1)
def _memos(modules_loaded: int) -> list[dict[Any, Any]]:
    """The tables behind ``cupy.memoize``, which only the closures of the memoised functions lead to."""
    sample = cupy._core.raw._get_raw_module
    closure_type = type(gc.get_referents(sample)[0])
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("cupy") and module]
    functions = [
        each for module in modules for each in list(vars(module).values()) if type(each) is type(sample)
    ]
    closures = [each for each in gc.get_referents(*functions) if type(each) is closure_type]
    return [each for each in gc.get_referents(*closures) if type(each) is dict]


def _grow(blocks: list[Any], size: int) -> Any:
    with calls.relaxed_capture_mode():
        blocks.append(cupy.cuda.Memory(size))  # held here, since a pool frees idle blocks when it runs short
    return cupy.cuda.MemoryPointer(blocks[-1], 0)


def _pointer_to(memory: DeviceMemory) -> Any:
    unowned = cupy.cuda.UnownedMemory(memory.address, memory.size, memory, cupy.cuda.get_device_id())
    return cupy.cuda.MemoryPointer(unowned, 0)


def _upload(stage: Stage, construct: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What ``cupy.asarray`` makes of a NumPy array, but from its mirror on the device."""
    source = args[0] if args else None
    is_plain = type(source) is numpy.ndarray and source.dtype.isnative and len(args) <= 2
    if source is not None and is_plain and kwargs.keys() <= {"dtype", "order", "blocking"}:
        info = ArrayInfo(source.ctypes.data, source.shape, source.strides, None, source.itemsize, HOST)
        if cupy.cuda.get_current_stream().is_capturing() and (memory := stage(info)) is not None:
            start = _pointer_to(memory) + (info.address - info.span()[0])
            is_columnar = source.flags.f_contiguous and not source.flags.c_contiguous
            order = kwargs.get("order") if kwargs.get("order") in ("C", "F") else "CF"[is_columnar]
            dtype = args[1] if len(args) == 2 else kwargs.get("dtype")
            mirror = cupy.ndarray(source.shape, source.dtype, start, source.strides)
            return mirror.astype(source.dtype if dtype is None else dtype, order)
    return construct(*args, **kwargs)


def _on_error(give_back: Callable[[], object], error: Any) -> None:
    """Before CuPy's pool gives up, it collects garbage while it handles the runtime's error."""
    if isinstance(error, cupy.cuda.runtime.CUDARuntimeError) and error.status == OUT_OF_MEMORY:
        give_back()


class CupyScope(Scope):
    """A pool for graphs alone. In the usual one, later arrays would take memory that a graph writes."""

    splits_blocks = True

    def __init__(self, previous: CupyScope | None) -> None:
        self.blocks: list[Any] = previous.blocks if previous else []
        self.pool: Any = previous.pool if previous else cupy.cuda.MemoryPool(partial(_grow, self.blocks))
        self.sharers: set[int] = previous.sharers if previous else set()
        self.sharers.add(id(self))
        self.borrowed: list[object] = []
        self._earlier = self.regions()
        self._in_use: weakref.WeakSet[DeviceMemory] = weakref.WeakSet()

    def redirect(self, stack: ExitStack) -> None:
        stack.enter_context(cupy.cuda.using_allocator(self._allocate))

    def _allocate(self, size: int) -> Any:
        pointer = self.pool.malloc(size)
        if not size:
            return pointer
        self._in_use.add(memory := DeviceMemory(pointer.ptr, size, pointer))
        return _pointer_to(memory)

    def reserve(self, size: int) -> None:
        with suppress(MemoryError):
            self.pool.malloc(size)

    def has_survivors(self) -> bool:
        return any(first <= each.address < end for each in self._in_use for first, end in self._earlier)

    def regions_in_use(self) -> list[Region]:
        return [each.span() for each in self._in_use]

    def secure(self, usage: Usage) -> list[Callable[[], bool]]:
        if any(part in name for name in usage.kernel_names for part in CURAND_HOST_KERNELS):
            raise Uncacheable(HOST_SEEDED.detail, HOST_SEEDED.remedy)
        # The plan cache drops old plans with their workspaces, and clear_memo() unloads kernels.
        self.borrowed = [node.plan for _, node in cupy.fft.config.get_plan_cache()]
        self.borrowed += [each for memo in _memos(len(sys.modules)) for each in list(memo.values())]
        return []

    def regions(self) -> list[Region]:
        return [(block.ptr, block.ptr + block.size) for block in self.blocks]

    def release(self) -> None:
        self.borrowed = []
        self.sharers.discard(id(self))
        if not self.sharers:  # a dropped pool would keep its blocks until the collector finds it
            self.blocks.clear()
            self.pool.free_all_blocks()


class Adapter(Library):
    """The adapter for CuPy."""

    name = "CuPy"
    packages = ("cupy", "cupyx", "cupy_backends")
    default_stream_names = ("null",)
    storage_names = ("base", "owndata", "OWNDATA", "mem", "as_strided")
    has_current_stream = makes_scalars = True
    _hears_of_shortage = False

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
        return None

    def reseeding(self, called: Any, frame: FrameType) -> Uncacheable | None:
        # Its functions pass each kernel a seed that they count up on the host.
        is_legacy = type(called) is CodeType and frame.f_globals.get("__name__") == "cupy.random._generator"
        return HOST_SEEDED if is_legacy else None

    def is_housekeeping(self, code: CodeType) -> bool:
        return code.co_name == "_compile_module_with_cache"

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

    def scope(self, stream: int, previous: Scope | None) -> Scope | None:
        return CupyScope(previous if isinstance(previous, CupyScope) else None)

    def storage_of(self, array: Any) -> Region:
        return _describe(array.base if isinstance(array.base, cupy.ndarray) else array).span()

    def blank(self, array: Any, size: int, stream: int) -> Blank:
        if self.can_stand_in_for(array) and size == array.nbytes:
            for order, has_it in (("C", array.flags.c_contiguous), ("F", array.flags.f_contiguous)):
                if has_it and 1 not in array.shape:  # an axis of 1 can have any stride
                    return Blank(partial(cupy.ndarray, array.shape, array.dtype, order=order), True)
        return Blank(partial(cupy.ndarray, (size,), "uint8"), False)

    def viewer(self, array: Any, offset: int) -> Callable[[Any], Any]:
        cls, shape, dtype, strides = type(array), array.shape, array.dtype, array.strides

        def view(base: Any) -> Any:
            plain = cupy.ndarray(shape, dtype, base.data + offset, strides)
            return plain if cls is cupy.ndarray else plain.view(type=cls)

        return view

    def can_stand_in_for(self, array: Any) -> bool:
        return type(array) is cupy.ndarray

    def bytes_over(self, memory: DeviceMemory, array: Any, stream: int) -> Any:
        return cupy.ndarray((memory.size,), "uint8", _pointer_to(memory))

    def divert_uploads(self, stack: ExitStack, stage: Stage) -> None:
        for name in ("array", "asanyarray", "asarray"):
            intercept(stack, cupy, name, partial(_upload, stage))

    def scalar(self, value: complex, dtype: str, stream: int) -> Any:
        return cupy.full((), value, dtype)

    def padding(self, array: Any) -> Padding | None:
        return NdarrayPadding(cupy) if type(array) is cupy.ndarray else None

    def call_on_shortage(self, give_back: Callable[[], object]) -> None:
        if not self._hears_of_shortage:
            self._hears_of_shortage = True
            gc.callbacks.append(partial(report_handled_error, partial(_on_error, give_back)))
