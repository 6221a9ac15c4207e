"""Captures CuPy's calls of cuBLAS and cuSPARSE, by making the same calls directly.

CuPy's bindings refuse to run under capture, as a precaution, and no switch turns that off. So during a
capture they are intercepted. The arguments and the handle are CuPy's own, so the kernels are eager's. Any
other function of those libraries raises, and the call then runs eagerly.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import c_int64, c_size_t
from functools import partial
from typing import Any

import cupy

from cuda_graphkit.interop._intercept import intercept

Original = Callable[..., int | None]

BINDINGS = "cupy_backends.cuda.libs"
DENSE = (
    *(kind + name for name in ("axpy", "scal", "gemv", "geam", "gemm", "gemmBatched") for kind in "sdcz"),
    *("sdot", "ddot", "cdotu", "cdotc", "zdotu", "zdotc", "snrm2", "dnrm2", "scnrm2", "dznrm2"),
    *("gemmEx", "gemmStridedBatchedEx"),
)
SPARSE = ("spMV", "spMM")
# For a compute type, CuPy may pass a cudaDataType, which only an overload in cuBLAS's C++ header converts.
COMPUTE_TYPES = {0: 68, 1: 70, 4: 68, 5: 70}
# Without a workspace, cuBLAS would put allocations in the graph. Its size decides which kernels are chosen,
# so it is that of a handle's own.
WORKSPACE, WORKSPACE_FROM_HOPPER = 4 << 20, 32 << 20


@functools.cache
def _function(library: str, name: str) -> Any:
    """Find a function in the release of the library that CuPy is linked to, and that made its handles.

    PyTorch may have loaded another. A look-up through CuPy's extension searches only its own dependencies.
    """
    loaded = ctypes.CDLL(sys.modules[f"{BINDINGS}.{library}"].__file__)
    symbol = f"{library}{name[0].upper()}{name[1:]}"
    return getattr(loaded, f"{symbol}_v2", None) or getattr(loaded, symbol)


def _call(library: str, name: str, *args: int) -> None:
    """All these functions take only integers and pointers, and each of those is passed as a whole word."""
    if status := _function(library, name)(*map(c_int64, args)):
        raise RuntimeError(f"{library}'s {name} failed with status {status}")


def _on_current_stream(stack: ExitStack, library: str, handle: int) -> None:
    stack.callback(_call, library, "setStream", handle, 0)  # This also drops the workspace.
    _call(library, "setStream", handle, cupy.cuda.get_current_stream().ptr)


def _dense(name: str, original: Original, handle: int, *args: int) -> int | None:
    if not cupy.cuda.get_current_stream().is_capturing():
        return original(handle, *args)
    if name.endswith("Ex"):
        args = *args[:-2], COMPUTE_TYPES.get(args[-2], args[-2]), args[-1]
    size = WORKSPACE_FROM_HOPPER if int(cupy.cuda.device.get_compute_capability()) >= 90 else WORKSPACE
    with ExitStack() as stack:
        _on_current_stream(stack, "cublas", handle)
        workspace = cupy.cuda.alloc(size)
        _call("cublas", "setWorkspace", handle, workspace.ptr, size)
        _call("cublas", name, handle, *args)
    return None


def _sparse(name: str, original: Original, handle: int, *args: int) -> int | None:
    """Replace a product, or the query for its buffer's size, which takes a pointer for its result."""
    if not cupy.cuda.get_current_stream().is_capturing():
        return original(handle, *args)
    size = c_size_t()
    with ExitStack() as stack:
        _on_current_stream(stack, "cusparse", handle)
        _call("cusparse", name, handle, *args, *([] if name in SPARSE else [ctypes.addressof(size)]))
    return size.value


def intercept_products(stack: ExitStack) -> None:
    """Until `stack` closes, make this thread's products capturable. Other threads get the originals."""
    queries = [f"{each}_bufferSize" for each in SPARSE]
    for library, names, replacement in (
        ("cublas", DENSE, _dense),
        ("cusparse", [*SPARSE, *queries], _sparse),
    ):
        if (bindings := sys.modules.get(f"{BINDINGS}.{library}")) is not None:
            for name in names:
                intercept(stack, bindings, name, partial(replacement, name))
