"""cuda.core."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from cuda import core

from cuda_graphkit._driver import calls
from cuda_graphkit.interop.base import (
    ArrayInfo,
    AsArray,
    AsFields,
    AsIdentity,
    Blank,
    Handles,
    Library,
    Region,
    Rule,
    Scope,
)

LAUNCH_FIELDS = (
    "grid",
    "cluster",
    "block",
    "shmem_size",
    "is_cooperative",
    "programmatic_stream_serialization",
)


def _describe(buffer: Any) -> ArrayInfo:
    return ArrayInfo(int(buffer.handle), (buffer.size,), None, "uint8", 1, max(buffer.device_id, 0))


def _is_a(obj: object, name: str) -> bool:
    # By name, because these classes have moved between cuda.core's modules.
    return any(cls.__name__ == name and cls.__module__.startswith("cuda.core") for cls in type(obj).__mro__)


class Arena(core.MemoryResource):  # type: ignore[misc]
    """Stands in for the device's memory resource, which refuses to allocate during a capture."""

    is_device_accessible = True
    is_host_accessible = False
    is_managed = False

    def __init__(self, device_id: int) -> None:
        self._device_id = device_id
        self.blocks: dict[int, int] = {}
        self._unused: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        self._streams: dict[int, int] = {}
        self._in_use: set[int] = set()
        self._retired = False

    @property
    def device_id(self) -> int:
        return self._device_id

    def allocate(self, size: int, *, stream: Any) -> Any:
        handle = int(stream.__cuda_stream__()[1])
        if unused := self._unused[size, handle]:
            address = unused.pop()
        else:
            with calls.relaxed_capture_mode():
                address = int(calls.call("cuMemAlloc", max(size, 1)))
            self.blocks[address], self._streams[address] = size, handle
        self._in_use.add(address)
        return core.Buffer.from_handle(address, size, mr=self, stream=stream)

    def deallocate(self, ptr: Any, size: int, *, stream: Any = None) -> None:
        address = int(ptr)
        self._in_use.discard(address)
        if self._retired:
            self._free(address)
        elif stream is not None and int(stream.__cuda_stream__()[1]) == self._streams[address]:
            self._unused[size, self._streams[address]].append(address)

    def retire(self) -> None:
        self._retired = True
        for address in self.blocks.keys() - self._in_use:
            self._free(address)

    def _free(self, address: int) -> None:
        del self.blocks[address]
        with calls.relaxed_capture_mode():
            calls.bindings().cuMemFree(address)


class CoreScope(Scope):
    """Owns the buffers that a function takes from its Device during a capture."""

    def __init__(self) -> None:
        self.device = core.Device()
        self.arena = Arena(self.device.device_id)

    def redirect(self, stack: ExitStack) -> None:
        # A Device object belongs to one thread, so other threads keep their resource.
        stack.callback(setattr, self.device, "memory_resource", self.device.memory_resource)
        self.device.memory_resource = self.arena

    def regions(self) -> list[Region]:
        return [(address, address + size) for address, size in self.arena.blocks.items()]

    def release(self) -> None:
        self.arena.retire()


class Adapter(Library):
    """The adapter for cuda.core."""

    name = "cuda.core"
    packages = ("cuda",)
    default_stream_names = ("default_stream", "legacy_default", "LEGACY_DEFAULT_STREAM")
    kernel_loading_names = ("get_kernel",)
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
        return AsFields(LAUNCH_FIELDS) if issubclass(cls, core.LaunchConfig) else None

    def scope(self, stream: int, previous: Scope | None) -> Scope | None:
        with calls.relaxed_capture_mode():
            return CoreScope()

    def storage_of(self, array: Any) -> Region:
        return _describe(array).span()

    def blank(self, array: Any, size: int, stream: int) -> Blank:
        device, target = core.Device(array.device_id), core.Stream.from_handle(stream)
        return Blank(partial(device.allocate, size, stream=target), size == array.size)

    def viewer(self, array: Any, offset: int) -> Callable[[Any], Any]:
        size = array.size
        return lambda base: core.Buffer.from_handle(int(base.handle) + offset, size, owner=base)
