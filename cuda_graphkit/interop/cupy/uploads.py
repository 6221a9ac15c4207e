"""Replaces CuPy's uploads, which it refuses under capture, with copies between device buffers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import cupy
import numpy

from cuda_graphkit._driver import calls
from cuda_graphkit._driver.api import buffer_id
from cuda_graphkit.interop.base import HOST, ArrayInfo, DeviceMemory, Staging

CONSTRUCTORS = ("array", "asanyarray", "asarray")
LARGEST_CONSTANT = 64 << 10
NUMBERS = (bool, int, float, complex, numpy.generic)
WIDEST_NUMBER = 16


def pointer_to(memory: DeviceMemory) -> Any:
    """Return a CuPy pointer that keeps `memory` alive."""
    unowned = cupy.cuda.UnownedMemory(memory.address, memory.size, memory, cupy.cuda.get_device_id())
    return cupy.cuda.MemoryPointer(unowned, 0)


def from_staging(staging: Staging, construct: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return what ``cupy.asarray`` would make of a static input, but copied from its staging buffer."""
    source = args[0] if args else None
    is_plain = type(source) is numpy.ndarray and source.dtype.isnative and len(args) <= 2
    if source is not None and is_plain and kwargs.keys() <= {"dtype", "order", "blocking"}:
        info = ArrayInfo(source.ctypes.data, source.shape, source.strides, None, source.itemsize, HOST)
        if cupy.cuda.get_current_stream().is_capturing() and (memory := staging.stage(info)) is not None:
            start = pointer_to(memory) + (info.address - info.span()[0])
            is_columnar = source.flags.f_contiguous and not source.flags.c_contiguous
            order = kwargs.get("order") if kwargs.get("order") in ("C", "F") else "CF"[is_columnar]
            dtype = args[1] if len(args) == 2 else kwargs.get("dtype")
            staged = cupy.ndarray(source.shape, source.dtype, start, source.strides)
            return staged.astype(source.dtype if dtype is None else dtype, order)
    return construct(*args, **kwargs)


def _host_bytes(source: Any) -> float:
    """Return an upper bound on the size of `source`, or infinity if the device could be writing to it."""
    if type(source) is numpy.ndarray:
        return math.inf if buffer_id(source.ctypes.data) else int(source.nbytes)
    if type(source) in (list, tuple):
        return sum(map(_host_bytes, source))
    return WIDEST_NUMBER if isinstance(source, NUMBERS) else math.inf


def from_constant(kept: list[object], construct: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Upload small host data once, and let the graph copy that. Guards cover what the data came from."""
    current = cupy.cuda.get_current_stream()
    if not args or _host_bytes(args[0]) > LARGEST_CONSTANT or not current.is_capturing():
        return construct(*args, **kwargs)
    with calls.relaxed_capture_mode(), cupy.cuda.using_allocator(None):
        side_stream = cupy.cuda.Stream(non_blocking=True)
        try:
            side_stream.use()
            constant = construct(*args, **kwargs)
            side_stream.synchronize()
        finally:
            current.use()
    kept.append((constant, side_stream))
    return constant.copy("K")
