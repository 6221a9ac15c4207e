"""The adapter for cuda.core."""

from __future__ import annotations

import inspect
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Set
from contextlib import ExitStack
from functools import partial
from typing import Any

from cuda import core

from cuda_graphkit._driver import calls
from cuda_graphkit.interop.base import (
    Allocation,
    ArrayInfo,
    AsArray,
    AsEvent,
    AsFields,
    AsIdentity,
    Blank,
    CaptureRequest,
    DeviceMemory,
    Handles,
    Region,
    Rule,
)
from cuda_graphkit.interop.library import Library, Scope
from cuda_graphkit.interop.versions import CUDA_CORE

ANY_STREAM = -1
SCALAR_FORMATS = {
    "bool": "?",
    "int64": "q",
    "float32": "f",
    "float64": "d",
    "complex64": "ff",
    "complex128": "dd",
}
# Read from the class, because new releases add fields.
LAUNCH_FIELDS = tuple(
    name
    for name, each in vars(core.LaunchConfig).items()
    if name[0] != "_" and inspect.isdatadescriptor(each)
)


def _describe(buffer: Any) -> ArrayInfo:
    return ArrayInfo(int(buffer.handle), (buffer.size,), None, "uint8", 1, max(buffer.device_id, 0))


def _is_a(obj: object, name: str) -> bool:
    # By name, because these classes have moved between cuda.core's modules.
    return any(
        cls.__name__ == name and str(cls.__module__).startswith("cuda.core") for cls in type(obj).__mro__
    )


class CaptureResource(core.MemoryResource):  # type: ignore[misc]
    """Replaces the device's memory resource during a capture, since that one refuses to allocate then.

    A freed block is reused only on the stream that allocated it, and is kept for as long as the graphs are.
    """

    is_device_accessible = True
    is_host_accessible = False
    is_managed = False

    def __init__(self, device_id: int) -> None:
        self._device_id = device_id
        self.blocks: dict[int, int] = {}
        self._unused: defaultdict[int, list[int]] = defaultdict(list)
        self._streams: dict[int, int] = {}
        self.in_use: set[int] = set()
        self.log: list[tuple[int, int]] = []  # the address and size of each of this capture's allocations
        self.scope_count = 0
        self._retired = False

    @property
    def device_id(self) -> int:
        return self._device_id

    def allocate(self, size: int, *, stream: Any) -> Any:
        handle = int(stream.__cuda_stream__()[1])
        unused = (
            (self.blocks[each], each, key) for key in (handle, ANY_STREAM) for each in self._unused[key]
        )
        if best := min((each for each in unused if each[0] >= size), default=None):
            _, address, key = best
            self._unused[key].remove(address)
        else:
            with calls.relaxed_capture_mode():
                address = int(calls.call("cuMemAlloc", max(size, 1)))
            self.blocks[address] = size
        self._streams[address] = handle
        self.in_use.add(address)
        self.log.append((address, size))
        return core.Buffer.from_handle(address, size, mr=self, stream=stream)

    def deallocate(self, ptr: Any, size: int, *, stream: Any = None) -> None:
        address = int(ptr)
        self.in_use.discard(address)
        if self._retired:
            self._free(address)
        elif stream is not None and int(stream.__cuda_stream__()[1]) == self._streams[address]:
            self._unused[self._streams[address]].append(address)

    def begin_capture(self) -> set[int]:
        """Return the idle blocks. Any stream may reuse them, as earlier graphs end before this starts."""
        idle = self.blocks.keys() - self.in_use
        self._unused.clear()
        self.log.clear()
        self._unused[ANY_STREAM] = list(idle)
        return idle

    def retire(self) -> None:
        """Free the idle blocks now, and the others when their buffers are closed."""
        self._retired = True
        for address in self.blocks.keys() - self.in_use:
            self._free(address)

    def _free(self, address: int) -> None:
        del self.blocks[address]
        with calls.relaxed_capture_mode():
            calls.bindings().cuMemFree(address)


class CoreScope(Scope):
    """Owns the buffers that a function takes from its Device during a capture."""

    def __init__(self, previous: CoreScope | None) -> None:
        self.device = core.Device()
        self.resource: CaptureResource = (
            previous.resource if previous else CaptureResource(self.device.device_id)
        )
        self.resource.scope_count += 1
        self._idle_before = self.resource.begin_capture()

    def has_survivors(self) -> bool:
        return not self.resource.in_use.isdisjoint(self._idle_before)

    def redirect(self, stack: ExitStack) -> None:
        # A Device object belongs to one thread, so other threads keep their resource.
        stack.callback(setattr, self.device, "memory_resource", self.device.memory_resource)
        self.device.memory_resource = self.resource

    def allocations(self) -> list[Allocation]:
        log, in_use = self.resource.log, self.resource.in_use
        latest = {address: number for number, (address, _) in enumerate(log)}
        return [
            Allocation(address, size, address in in_use and latest[address] == number)
            for number, (address, size) in enumerate(log)
        ]

    def regions(self) -> list[Region]:
        return [(address, address + size) for address, size in self.resource.blocks.items()]

    def release(self) -> None:
        self.resource.scope_count -= 1
        if not self.resource.scope_count:
            self.resource.retire()


class Adapter(Library):
    """The adapter for cuda.core."""

    name = "cuda.core"
    packages = CUDA_CORE.packages
    default_stream_names = ("default_stream", "legacy_default", "LEGACY_DEFAULT_STREAM")
    kernel_loading_names = ("get_kernel",)
    makes_scalars = True
    passed_stream_types = (core.Stream, getattr(core, "graph", core).GraphBuilder)

    def graph_handles(self, obj: Any) -> Handles | None:
        try:
            if _is_a(obj, "Graph"):
                return Handles(executable=int(obj.handle))
            if _is_a(obj, "GraphDefinition"):
                return Handles(graph=int(obj.handle) if obj.is_valid else 0)
            if _is_a(obj, "GraphBuilder"):
                return Handles(graph=int(obj.graph_definition.handle))
            if _is_a(obj, "GraphNode"):
                return Handles(int(obj.graph.handle), node=int(obj.handle)) if obj.is_valid else Handles()
        except RuntimeError:  # how cuda.core says "closed" or "still building"
            return Handles()
        return None

    def closed_flag(self, cls: type) -> str | None:
        return "is_closed" if cls is core.Stream else None

    def rule(self, cls: type) -> Rule | None:
        if issubclass(cls, core.Buffer):
            return AsArray(_describe)
        if issubclass(cls, core.Kernel | core.ObjectCode):
            return AsIdentity(owns_kernels=True)
        if issubclass(cls, core.Event):
            return AsEvent(lambda event: int(event.handle))
        return AsFields(LAUNCH_FIELDS) if issubclass(cls, core.LaunchConfig) else None

    def scope(self, request: CaptureRequest, previous: Scope | None) -> Scope | None:
        with calls.relaxed_capture_mode():
            return CoreScope(previous if isinstance(previous, CoreScope) else None)

    def storage_of(self, array: Any) -> Region:
        return _describe(array).span()

    def blank(self, array: Any, size: int, stream: int) -> Blank:
        device, target = core.Device(array.device_id), core.Stream.from_handle(stream)
        return Blank(partial(device.allocate, size, stream=target), size == array.size)

    def viewer(self, array: Any, offset: int) -> Callable[[Any], Any]:
        size = array.size
        return lambda base: core.Buffer.from_handle(int(base.handle) + offset, size, owner=base)

    def bytes_over(self, memory: DeviceMemory, array: Any, stream: int) -> Any:
        return core.Buffer.from_handle(memory.address, memory.size, owner=memory)

    def raw_kernel_sources(self, objects: Iterable[Any], code_names: Set[str]) -> list[str]:
        return [""]  # a Buffer has no arithmetic, so only a raw kernel can use one

    def scalar(self, value: complex, dtype: str, stream: int) -> Any:
        parts = (value.real, value.imag) if isinstance(value, complex) else (value,)
        data = struct.pack(SCALAR_FORMATS[dtype], *parts)
        buffer = core.Device().allocate(len(data), stream=core.Stream.from_handle(stream))
        # Memsets are used because a caller's own capture can hold them, unlike a copy from pageable memory.
        for offset in range(0, len(data), 4):
            word = data[offset : offset + 4]
            fill = "cuMemsetD32Async" if len(word) == 4 else "cuMemsetD8Async"
            calls.call(fill, int(buffer.handle) + offset, int.from_bytes(word, "little"), 1, stream)
        return buffer
