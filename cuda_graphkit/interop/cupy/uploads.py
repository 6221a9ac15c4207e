"""CuPy's copies to the device, which it refuses under capture."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import cupy
import numpy

from cuda_graphkit._driver import calls
from cuda_graphkit.interop.base import (
    HOST,
    ArrayInfo,
    DeviceMemory,
    Stage,
)

CONSTRUCTORS = ("array", "asanyarray", "asarray")
LARGEST_CONSTANT = 64 << 10
NUMBERS = (bool, int, float, complex, numpy.generic)
WIDEST_NUMBER = 16


def pointer_to(memory: DeviceMemory) -> Any:
    unowned = cupy.cuda.UnownedMemory(memory.address, memory.size, memory, cupy.cuda.get_device_id())
    return cupy.cuda.MemoryPointer(unowned, 0)


def from_mirror(stage: Stage, construct: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What ``cupy.asarray`` makes of a NumPy array, but from its mirror on the device."""
    source = args[0] if args else None
    is_plain = type(source) is numpy.ndarray and source.dtype.isnative and len(args) <= 2
    if source is not None and is_plain and kwargs.keys() <= {"dtype", "order", "blocking"}:
        info = ArrayInfo(source.ctypes.data, source.shape, source.strides, None, source.itemsize, HOST)
        if cupy.cuda.get_current_stream().is_capturing() and (memory := stage(info)) is not None:
            start = pointer_to(memory) + (info.address - info.span()[0])
            is_columnar = source.flags.f_contiguous and not source.flags.c_contiguous
            order = kwargs.get("order") if kwargs.get("order") in ("C", "F") else "CF"[is_columnar]
            dtype = args[1] if len(args) == 2 else kwargs.get("dtype")
            mirror = cupy.ndarray(source.shape, source.dtype, start, source.strides)
            return mirror.astype(source.dtype if dtype is None else dtype, order)
    return construct(*args, **kwargs)


def _host_bytes(source: Any) -> float:
    """At most, and infinite for anything that could be on the device."""
    if type(source) is numpy.ndarray:
        return int(source.nbytes)
    if type(source) in (list, tuple):
        return sum(map(_host_bytes, source))
    return WIDEST_NUMBER if isinstance(source, NUMBERS) else math.inf


def from_constant(kept: list[object], construct: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Small host data follows from what the guards compare. It is uploaded once, and the graph copies it."""
    if (
        not args
        or _host_bytes(args[0]) > LARGEST_CONSTANT
        or not cupy.cuda.get_current_stream().is_capturing()
    ):
        return construct(*args, **kwargs)
    capturing = cupy.cuda.get_current_stream()
    with calls.relaxed_capture_mode(), cupy.cuda.using_allocator(None):
        aside = cupy.cuda.Stream(non_blocking=True)
        try:
            aside.use()
            constant = construct(*args, **kwargs)
            aside.synchronize()
        finally:
            capturing.use()
    kept.append((constant, aside))
    return constant.copy("K")
