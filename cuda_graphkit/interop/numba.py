"""The adapter for Numba. Numba has no current stream, so a capture redirects work on the default one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from types import CodeType
from typing import Any

import numpy
from numba import cuda

from cuda_graphkit._driver import calls
from cuda_graphkit.interop._intercept import intercept
from cuda_graphkit.interop.base import (
    UNKNOWN_DEVICE,
    Allocation,
    ArrayInfo,
    AsArray,
    AsEvent,
    AsIdentity,
    Blank,
    CaptureRequest,
    DeviceMemory,
    Region,
    Rule,
    Synchronizer,
    Uncacheable,
    Usage,
)
from cuda_graphkit.interop.library import Library, Scope
from cuda_graphkit.interop.versions import NUMBA

DEFAULT_STREAMS = (0, 1, 2)  # the null stream, and the handles of the legacy and the per-thread one
# The driver's synchronous functions that Numba calls. Each has a form that takes a stream.
TRANSFERS = ("cuMemcpyHtoD", "cuMemcpyDtoD", "cuMemcpyDtoH", "cuMemsetD8")


def _describe(array: Any) -> ArrayInfo:
    address = int(array.gpu_data.device_pointer_value or 0)
    return ArrayInfo(address, array.shape, array.strides, array.dtype, array.dtype.itemsize, UNKNOWN_DEVICE)


def _is_idle(memory: Any) -> bool:
    """Return whether no array uses this allocation. Numba counts its views, and the scope holds one."""
    return bool(memory.owner.refct == 1)


class UnusedScope(Scope):
    """The scope of a call whose warm-up did not reach Numba. None of Numba's functions is replaced."""

    def secure(self, usage: Usage) -> list[Callable[[], bool]]:
        if not set(NUMBA.packages).isdisjoint(usage.packages):
            raise Uncacheable("it used Numba under capture, and not in its warm-up")
        return []


class NumbaScope(Scope):
    """Owns the arrays that a capture allocates, and the kernels that it launches."""

    def __init__(self, stream: int, previous: NumbaScope | None) -> None:
        self.stream = stream
        self.blocks: list[Any] = list(previous.blocks) if previous else []
        self._idle = sorted(filter(_is_idle, self.blocks), key=lambda each: each.size)
        self._reused: list[Any] = []
        self._log: list[Allocation] = []
        self.kernels: set[object] = set()

    def redirect(self, stack: ExitStack) -> None:
        # Numba frees memory in batches at any time, and a free would invalidate the capture.
        stack.enter_context(cuda.defer_cleanup())
        intercept(stack, cuda.current_context(), "memalloc", self._allocate)
        for name in TRANSFERS:
            intercept(stack, cuda.cudadrv.driver.driver, name, partial(self._transfer, name))
            intercept(stack, cuda.cudadrv.driver.driver, f"{name}Async", partial(self._transfer_async, name))
        intercept(stack, cuda.dispatcher, "launch", self._launch)

    def _allocate(self, memalloc: Callable[[int], Any], size: int) -> Any:
        memory = next((each for each in self._idle if each.size >= size), None)
        if memory is None:
            with calls.relaxed_capture_mode():
                self.blocks.append(memory := memalloc(size))
        else:
            self._idle.remove(memory)
            self._reused.append(memory)
        self._log.append(Allocation(int(memory.device_pointer_value), size, True))
        return memory.view(0, size)

    def allocations(self) -> list[Allocation]:
        return list(self._log)

    def has_survivors(self) -> bool:
        return not all(map(_is_idle, self._reused))

    def _transfer(self, name: str, original: Callable[..., None], *args: Any) -> None:
        getattr(cuda.cudadrv.driver.driver, f"{name}Async")(*args, 0)

    def _transfer_async(self, name: str, original: Callable[..., None], *args: Any) -> None:
        *operands, stream = args
        if int(stream) in DEFAULT_STREAMS:
            if name == "cuMemcpyDtoH":  # the caller would read the host's memory before the graph has run
                raise RuntimeError("Numba cannot copy to the host on the default stream during a capture")
            stream = self.stream
        original(*operands, stream)

    def _launch(self, launch: Callable[..., None], stream: Any, config: Any, kernel: Any, *args: Any) -> None:
        self.kernels.add(kernel)
        if int(stream.handle) in DEFAULT_STREAMS:
            stream = type(stream).from_handle(self.stream)
        launch(stream, config, kernel, *args)

    def regions(self) -> list[Region]:
        starts = [int(memory.device_pointer_value) for memory in self.blocks]
        return [(start, start + memory.size) for start, memory in zip(starts, self.blocks, strict=True)]

    def release(self) -> None:
        self.blocks, self._idle, self._reused, self.kernels = [], [], [], set()


class Adapter(Library):
    """The adapter for Numba."""

    name = "Numba"
    packages = NUMBA.packages
    makes_scalars = True

    def may_enqueue(self, function: Any) -> bool:
        """Treat a function compiled for the host as an extension, since it may change state unseen."""
        return type(function).__name__ == "CPUDispatcher"

    def rule(self, cls: type) -> Rule | None:
        if getattr(cls, "__cuda_ndarray__", False):
            return AsArray(_describe, has_attributes=False)
        if issubclass(cls, cuda.cudadrv.driver.Event):
            return AsEvent(lambda event: int(event.handle))
        if hasattr(cls, "__cuda_stream__") or str(cls.__module__).partition(".")[0] not in self.packages:
            return None
        # A kernel freezes the globals that it names when it is compiled.
        return AsIdentity()

    def needs_no_tracing(self, code: CodeType) -> bool:
        is_compiler = code.co_name == "compile" and code.co_filename.endswith("cuda/dispatcher.py")
        return is_compiler or code.co_filename.endswith("core/errors.py")  # colours Numba's warnings

    def synchronizers(self) -> Iterable[Synchronizer]:
        context = cuda.cudadrv.driver.Context
        return [Synchronizer(context, "synchronize", context.synchronize.__code__)]

    def scope(self, request: CaptureRequest, previous: Scope | None) -> Scope | None:
        if not cuda.is_available():
            return None
        if not request.is_used:
            return UnusedScope()
        return NumbaScope(request.stream, previous if isinstance(previous, NumbaScope) else None)

    def storage_of(self, array: Any) -> Region:
        return _describe(array).span()  # nothing leads from a view to its base

    def blank(self, array: Any, size: int, stream: int) -> Blank:
        target, info = cuda.external_stream(stream) if stream else 0, _describe(array)
        if info.is_dense() and size == array.nbytes:
            return Blank(
                partial(cuda.device_array, info.shape, info.dtype, info.strides, stream=target), True
            )
        return Blank(partial(cuda.device_array, size, "uint8", stream=target), False)

    def viewer(self, array: Any, offset: int) -> Callable[[Any], Any]:
        cls, (_, shape, strides, dtype, *_), size = type(array), _describe(array), array.alloc_size
        return lambda base: cls(shape, strides, dtype, base.stream, base.gpu_data.view(offset, offset + size))

    def bytes_over(self, memory: DeviceMemory, array: Any, stream: int) -> Any:
        whole = cuda.from_cuda_array_interface(memory.__cuda_array_interface__, memory, sync=False)
        whole.stream = cuda.external_stream(stream) if stream else 0
        return whole

    def scalar(self, value: complex, dtype: str, stream: int) -> Any:
        return cuda.to_device(numpy.array(value, dtype), stream=cuda.external_stream(stream) if stream else 0)
