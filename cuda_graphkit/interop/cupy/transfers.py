"""Passes CuPy's reads, uploads and solvers, which it refuses under capture, to the cache."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import cupy
import numpy

from cuda_graphkit._driver.api import buffer_id
from cuda_graphkit.interop._intercept import intercept
from cuda_graphkit.interop.base import HOST, ArrayInfo, DeviceMemory
from cuda_graphkit.interop.transfers import this_thread

CONSTRUCTORS = ("array", "asanyarray", "asarray")
# These call cuSOLVER, which waits for the device.
SOLVERS = {
    "cupy.linalg": (
        *("cholesky", "det", "eigh", "eigvalsh", "inv", "lstsq", "matrix_rank", "pinv", "qr", "slogdet"),
        *("solve", "svd", "tensorinv", "tensorsolve"),
    ),
    "cupyx.scipy.linalg": ("lu", "lu_factor", "lu_solve", "solve_triangular"),
}
NUMBERS = (bool, int, float, complex, numpy.generic)


def describe(array: Any) -> ArrayInfo:
    return ArrayInfo(
        array.data.ptr, array.shape, array.strides, array.dtype, array.itemsize, array.data.device_id
    )


def pointer_to(memory: DeviceMemory) -> Any:
    """Return a CuPy pointer that keeps `memory` alive."""
    unowned = cupy.cuda.UnownedMemory(memory.address, memory.size, memory, cupy.cuda.get_device_id())
    return cupy.cuda.MemoryPointer(unowned, 0)


def _is_on_host(source: Any) -> bool:
    """Return whether `source` is pageable host data. The device could still be writing to pinned memory."""
    if type(source) is numpy.ndarray:
        return source.dtype.isnative and source.dtype.kind in "biufc" and not buffer_id(source.ctypes.data)
    return all(map(_is_on_host, source)) if type(source) in (list, tuple) else isinstance(source, NUMBERS)


def _construct(construct: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return what ``cupy.asarray`` would make of host data, but copied from device memory."""
    is_plain = 0 < len(args) <= 2 and kwargs.keys() <= {"dtype", "order", "blocking"} and _is_on_host(args[0])
    if this_thread.transfers is None or not is_plain:
        return construct(*args, **kwargs)
    dtype = args[1] if len(args) == 2 else kwargs.get("dtype")
    source = args[0] if type(args[0]) is numpy.ndarray else numpy.array(args[0], dtype)
    info = ArrayInfo(source.ctypes.data, source.shape, source.strides, None, source.itemsize, HOST)
    if not source.size or (memory := this_thread.transfers.upload(info)) is None:
        return construct(*args, **kwargs)
    start = pointer_to(memory) + (info.address - info.span()[0])
    is_columnar = source.flags.f_contiguous and not source.flags.c_contiguous
    order = kwargs.get("order") if kwargs.get("order") in ("C", "F") else "CF"[is_columnar]
    staged = cupy.ndarray(source.shape, source.dtype, start, source.strides)
    return staged.astype(source.dtype if dtype is None else dtype, order)


def _index(original: Callable[..., Any], array: Any, key: Any, *value: Any) -> Any:
    """Upload the lists and host arrays in an index, which CuPy would do in compiled code."""

    def uploaded(part: Any) -> Any:
        is_array = type(part) in (list, numpy.ndarray) and _is_on_host(part) and numpy.size(part)
        return cupy.asarray(part) if is_array else part

    if this_thread.transfers is not None:
        key = tuple(map(uploaded, key)) if type(key) is tuple else uploaded(key)
    return original(array, key, *value)


def _get(
    get: Callable[..., Any],
    array: Any,
    stream: Any = None,
    order: str = "C",
    out: Any = None,
    blocking: bool = True,
) -> Any:
    """Every read ends in this method, including those of `bool`, `float` and a boolean mask."""
    is_plain = stream is None and order == "C" and out is None and blocking and array.size
    if this_thread.transfers is not None and is_plain:
        dense = array if array.flags.c_contiguous else array.copy()
        answer = this_thread.transfers.read(describe(dense), cupy.cuda.get_current_stream().ptr)
        if isinstance(answer, bytes):
            return numpy.frombuffer(answer, array.dtype).reshape(array.shape).copy()
        if answer is not None:
            return numpy.full(array.shape, answer)
    return get(array, stream, order, out, blocking)


def _solve(solver: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if this_thread.call_eagerly is None:
        return solver(*args, **kwargs)
    return this_thread.call_eagerly(solver, args, kwargs, may_raise=True)


def intercept_transfers(stack: ExitStack) -> None:
    for name in CONSTRUCTORS:
        intercept(stack, cupy, name, _construct)
    for name, replacement in (("get", _get), ("__getitem__", _index), ("__setitem__", _index)):
        intercept(stack, cupy.ndarray, name, replacement)
    for module, names in SOLVERS.items():
        for name in names if module in sys.modules else ():
            intercept(stack, sys.modules[module], name, _solve)
