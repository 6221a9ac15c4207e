"""Finds and opens CUPTI."""

from __future__ import annotations

import ctypes
import functools

from cuda_graphkit.errors import UnavailableError

INSTALL_HINT = (
    "install CUPTI with `pip install nvidia-cuda-cupti` (`nvidia-cuda-cupti-cu12` on a CUDA 12 driver)"
)


@functools.cache
def open_cupti() -> ctypes.CDLL:
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cupti").abs_path)
    except (pathfinder.DynamicLibNotFoundError, OSError) as error:
        raise UnavailableError(f"CUPTI was not found: {INSTALL_HINT}.") from error


def address_of(name: str) -> int:
    try:
        return ctypes.cast(getattr(open_cupti(), name), ctypes.c_void_p).value or 0
    except AttributeError:
        raise UnavailableError(f"This CUPTI lacks {name}: {INSTALL_HINT}.") from None
