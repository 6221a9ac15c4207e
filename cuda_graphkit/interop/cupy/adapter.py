"""The adapter for CuPy: its arrays, streams and graphs, and the calls that cannot be replayed."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Set
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any

import cupy

from cuda_graphkit.interop import ranks
from cuda_graphkit.interop.base import (
    ASKS_ABOUT_MEMORY,
    USES_BARE_EVENTS,
    AsArray,
    AsEvent,
    Blank,
    CaptureRequest,
    DeviceMemory,
    Handles,
    Region,
    Rule,
    StreamHandle,
    Synchronizer,
    Uncacheable,
)
from cuda_graphkit.interop.cupy.scope import HOST_SEEDED, CupyScope
from cuda_graphkit.interop.cupy.transfers import describe, intercept_transfers, pointer_to
from cuda_graphkit.interop.library import Library, Scope
from cuda_graphkit.interop.padding import NdarrayPadding, Padding
from cuda_graphkit.interop.versions import CUPY

STREAM_TYPES = (cupy.cuda.Stream, cupy.cuda.ExternalStream)
CALLBACK_NAMES = frozenset({"launch_host_func", "launchHostFunc", "add_callback", "streamAddCallback"})
CALLS_BACK = Uncacheable(
    "it has a stream call a Python function, which CuPy cannot repeat", "Do that outside the function"
)
NCCL_METHODS = frozenset({"allReduce", "allGather", "reduceScatter", "bcast", "broadcast", "groupStart"})
# CuPy's thin wrappers of the runtime and the driver take streams and events as bare integers.
ENQUEUES = re.compile(r"mem(cpy|set)|\w*[lL]aunch|streamAddCallback|eventRecord|streamWaitEvent")
ENQUEUERS = {
    id(function)
    for module in (cupy.cuda.runtime, cupy.cuda.driver)
    for name, function in vars(module).items()
    if ENQUEUES.match(name) and callable(function)
}
MEMORY_QUERIES = frozenset({"memGetInfo", "used_bytes", "free_bytes", "total_bytes"})


def _external(stream: int) -> Any:
    if hasattr(cupy.cuda.Stream, "from_external"):  # from CuPy 14
        return cupy.cuda.Stream.from_external(StreamHandle(stream))
    return cupy.cuda.ExternalStream(stream)


class Adapter(Library):
    """The adapter for CuPy."""

    name = "CuPy"
    packages = CUPY.packages
    default_stream_names = ("null",)
    storage_names = ("base", "owndata", "OWNDATA", "mem", "as_strided")
    has_current_stream = makes_scalars = True

    def __init__(self) -> None:
        self.current_stream = cupy.cuda.get_current_stream  # type: ignore[method-assign]
        self.stream_on_device = cupy.cuda.get_current_stream

    def graph_handles(self, obj: Any) -> Handles | None:
        return Handles(obj.graph, obj.graphExec) if isinstance(obj, cupy.cuda.Graph) else None

    def stream_reader(self, cls: type) -> Callable[[Any], Any] | None:
        return operator.attrgetter("ptr") if issubclass(cls, STREAM_TYPES) else None

    def may_enqueue(self, function: Any) -> bool:
        return id(function) in ENQUEUERS

    def rule(self, cls: type) -> Rule | None:
        if issubclass(cls, cupy.ndarray):
            flag = "_c_contiguous" if cls is cupy.ndarray else None
            return AsArray(describe, data_pointer=cupy.cuda.MemoryPointer, row_major_flag=flag)
        return AsEvent(operator.attrgetter("ptr")) if issubclass(cls, cupy.cuda.Event) else None

    def is_noteworthy(self, builtin: Any) -> bool:
        return builtin.__name__ in MEMORY_QUERIES

    def refusal_for_call(self, called: Any, frame: FrameType) -> Uncacheable | None:
        if self.may_enqueue(called) and "event" in called.__name__.lower():
            return USES_BARE_EVENTS
        if getattr(called, "__name__", None) in MEMORY_QUERIES:
            return None if str(frame.f_globals.get("__name__")).startswith("cupy") else ASKS_ABOUT_MEMORY
        module = str(frame.f_globals.get("__name__")) if type(called) is CodeType else ""
        if module.startswith("cupyx.distributed"):
            return ranks.COMMUNICATES
        # cupy.random's functions pass each kernel a seed that they count up on the host.
        return HOST_SEEDED if module == "cupy.random._generator" else None

    def refusal_for_names(self, users_names: Collection[str]) -> Uncacheable | None:
        if not NCCL_METHODS.isdisjoint(users_names) and ranks.has_other_ranks():
            return ranks.COMMUNICATES
        return None if CALLBACK_NAMES.isdisjoint(users_names) else CALLS_BACK

    def needs_no_tracing(self, code: CodeType) -> bool:
        return code.co_name == "_compile_module_with_cache"

    def is_on_stream(self, stream: int) -> bool:
        return bool(cupy.cuda.get_current_stream().ptr == stream)

    @contextmanager
    def on_stream(self, stream: int) -> Iterator[None]:
        previous = cupy.cuda.get_current_stream()
        try:
            with _external(stream):
                yield
        finally:  # CuPy returns to the enclosing block's stream, and forgets one that use() made current
            previous.use()

    def synchronizers(self) -> Iterable[Synchronizer]:
        yield Synchronizer(cupy.cuda.runtime, "deviceSynchronize")
        yield Synchronizer(cupy.cuda, "Device", method="synchronize")

    def scope(self, request: CaptureRequest, previous: Scope | None) -> Scope | None:
        return CupyScope(request.is_used, previous if isinstance(previous, CupyScope) else None)

    def storage_of(self, array: Any) -> Region:
        return describe(array.base if isinstance(array.base, cupy.ndarray) else array).span()

    def is_view(self, array: Any) -> bool:
        return array.base is not None

    def blank(self, array: Any, size: int, stream: int) -> Blank:
        if self.is_copyable(array) and size == array.nbytes:
            for order in "CF":
                allocate = partial(cupy.ndarray, array.shape, array.dtype, order=order)
                if allocate(memptr=array.data).strides == array.strides:  # an axis of 1 can have any
                    return Blank(allocate, True)
        return Blank(partial(cupy.ndarray, (size,), "uint8"), False)

    def viewer(self, array: Any, offset: int) -> Callable[[Any], Any]:
        cls, shape, dtype, strides = type(array), array.shape, array.dtype, array.strides
        is_view = self.is_view(array)

        def view(base: Any) -> Any:
            if is_view:  # only view() sets `.base`, so make one and then change its layout
                plain = cupy.ndarray.view(base, type=cupy.ndarray)
                plain._shape = ()
                plain._init(shape, dtype, base.data + offset, strides)
            else:
                plain = cupy.ndarray(shape, dtype, base.data + offset, strides)
            return plain if cls is cupy.ndarray else plain.view(type=cls)

        return view

    def is_copyable(self, array: Any) -> bool:
        return type(array) is cupy.ndarray

    def bytes_over(self, memory: DeviceMemory, array: Any, stream: int) -> Any:
        return cupy.ndarray((memory.size,), "uint8", pointer_to(memory))

    def intercept_transfers(self, stack: ExitStack) -> None:
        intercept_transfers(stack)

    def scalar(self, value: complex, dtype: str, stream: int) -> Any:
        return cupy.full((), value, dtype)

    def raw_kernel_sources(self, objects: Iterable[Any], code_names: Set[str]) -> list[str]:
        sources = [each.code or "" for each in objects if type(each) in (cupy.RawKernel, cupy.RawModule)]
        return sources or ([] if code_names.isdisjoint(("RawKernel", "RawModule", "get_function")) else [""])

    def padding(self, array: Any) -> Padding | None:
        return NdarrayPadding(cupy) if type(array) is cupy.ndarray else None
