"""Captures CuPy's matrix products, by calling cuBLAS and cuSPARSE directly.

CuPy refuses to call those libraries under capture, as a precaution, and no switch turns that off. So during a
capture its products are intercepted. They use CuPy's own handles, which the warm-up has created. Any call
that is not recognised goes to the original, which raises, and the function then runs eagerly.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import sys
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import byref, c_int, c_size_t, c_void_p
from functools import partial
from typing import Any

import cupy
import numpy

from cuda_graphkit.interop._intercept import intercept

Original = Callable[..., Any]

GEMMS = {"f": "cublasSgemm_v2", "d": "cublasDgemm_v2", "F": "cublasCgemm_v2", "D": "cublasZgemm_v2"}
HOST_POINTERS = 0
# Without a workspace of ours, cuBLAS would put allocations in the graph.
WORKSPACE = 4 << 20
LARGEST_AXIS = 2**31 - 1
# After the handle: i for an enumeration, p for a pointer.
SPARSE_PRODUCTS = {"spMV": "ipppppii", "spMM": "iipppppii"}


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    """Load the release of cuBLAS or cuSPARSE that CuPy is linked to, and that made its handles.

    PyTorch may have loaded another. A look-up through CuPy's extension searches only its own dependencies.
    """
    return ctypes.CDLL(importlib.import_module(f"cupy_backends.cuda.libs.{name}").__file__)


def _call(library: str, function: str, handle: int, *args: Any) -> None:
    if status := getattr(_library(library), function)(c_void_p(handle), *args):
        raise RuntimeError(f"{function} failed with status {status}")


def _stream() -> c_void_p:
    return c_void_p(cupy.cuda.get_current_stream().ptr)


def _as_operand(matrix: Any, dtype: Any) -> tuple[Any, c_int, c_int]:
    """Return `matrix` made contiguous, cuBLAS's operation that yields its transpose, and its pitch."""
    is_column_major = matrix.flags.f_contiguous and not matrix.flags.c_contiguous
    matrix = matrix.astype(dtype, "F" if is_column_major else "C", copy=False)
    return matrix, c_int(is_column_major), c_int(matrix.shape[0 if is_column_major else 1])


def _gemm(a: Any, b: Any, dtype: Any) -> Any:
    """Return ``a @ b``. cuBLAS is column-major, so it is asked for the transpose: ``b.T @ a.T``."""
    (rows, inner), columns = a.shape, b.shape[1]
    (a, operation_a, pitch_a), (b, operation_b, pitch_b) = _as_operand(a, dtype), _as_operand(b, dtype)
    product, workspace = cupy.empty((rows, columns), dtype), cupy.empty(WORKSPACE, "u1")
    one, zero, mode = numpy.ones(1, dtype), numpy.zeros(1, dtype), c_int()
    blas = partial(_call, "cublas")
    handle = cupy.cuda.device.get_cublas_handle()
    blas("cublasGetPointerMode_v2", handle, byref(mode))
    with ExitStack() as stack:
        stack.callback(blas, "cublasSetPointerMode_v2", handle, mode)
        stack.callback(blas, "cublasSetStream_v2", handle, None)  # which also drops the workspace
        blas("cublasSetPointerMode_v2", handle, HOST_POINTERS)
        blas("cublasSetStream_v2", handle, _stream())
        blas("cublasSetWorkspace_v2", handle, c_void_p(workspace.data.ptr), c_size_t(WORKSPACE))
        blas(
            GEMMS[dtype.char],
            handle,
            *(operation_b, operation_a, columns, rows, inner, c_void_p(one.ctypes.data)),
            *(c_void_p(b.data.ptr), pitch_b, c_void_p(a.data.ptr), pitch_a),
            *(c_void_p(zero.ctypes.data), c_void_p(product.data.ptr), columns),
        )
    return product


def _product(a: Any, b: Any, out: Any = None) -> Any:
    """Return ``a @ b``, or None unless it is a product that CuPy would use cuBLAS for."""
    if not all(type(each) is cupy.ndarray and each.ndim in (1, 2) and each.size for each in (a, b)):
        return None
    dtype, shape = numpy.promote_types(a.dtype, b.dtype), (*a.shape[:-1], *b.shape[1:])
    is_supported = (
        dtype.char in GEMMS and a.shape[-1] == b.shape[0] and max(*a.shape, *b.shape) <= LARGEST_AXIS
    )
    if not is_supported or a.size == b.size == b.shape[0]:  # CuPy has its own dot product
        return None
    if out is not None and not (
        type(out) is cupy.ndarray and (out.shape, out.dtype) == (shape, dtype) and out.flags.c_contiguous
    ):
        return None
    product = _gemm(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b, dtype).reshape(shape)
    if out is None:
        return product
    out[...] = product
    return out


def _dense(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    is_plain = len(args) >= 2 and len(args) + len(kwargs) <= 3 and kwargs.keys() <= {"out"}
    if is_plain and cupy.cuda.get_current_stream().is_capturing():
        product = _product(*args, **kwargs)
        if product is not None:
            return product
    return original(*args, **kwargs)


def _as_fortran_array(original: Original, /, a: Any, dtype: Any = None, **kwargs: Any) -> Any:
    """Replaces ``asfortranarray``, which would transpose a matrix through cuBLAS."""
    is_matrix = type(a) is cupy.ndarray and a.ndim == 2
    if is_matrix and not kwargs and cupy.cuda.get_current_stream().is_capturing():
        return a.astype(a.dtype if dtype is None else dtype, "F", copy=False)
    return original(a, dtype, **kwargs)


def _sparse(name: str, original: Original, handle: int, *args: int) -> int | None:
    """Replaces a cuSPARSE product, or the query for its buffer's size, which has one argument fewer."""
    if not cupy.cuda.get_current_stream().is_capturing():
        answer: int | None = original(handle, *args)
        return answer
    kinds, size = SPARSE_PRODUCTS[name.partition("_")[0]], c_size_t()
    typed = [c_void_p(each) if kind == "p" else c_int(each) for kind, each in zip(kinds, args, strict=False)]
    last = c_void_p(args[-1]) if len(args) > len(kinds) else byref(size)
    _call("cusparse", "cusparseSetStream", handle, _stream())
    try:
        _call("cusparse", f"cusparseS{name[1:]}", handle, *typed, last)
    finally:
        _call("cusparse", "cusparseSetStream", handle, None)
    return size.value


def intercept_products(stack: ExitStack) -> None:
    """Until `stack` closes, make this thread's products capturable. Other threads get the originals."""
    for target, name in ((cupy.ndarray, "__matmul__"), (cupy.ndarray, "dot"), (cupy._core, "matmul")):
        intercept(stack, target, name, _dense)
    intercept(stack, cupy.matmul._ops_register, "_default_func", _dense)
    intercept(stack, cupy, "asfortranarray", _as_fortran_array)
    if (cusparse := sys.modules.get("cupy_backends.cuda.libs.cusparse")) is not None:
        for name in (*SPARSE_PRODUCTS, *(f"{each}_bufferSize" for each in SPARSE_PRODUCTS)):
            intercept(stack, cusparse, name, partial(_sparse, name))
