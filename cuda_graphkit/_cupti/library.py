"""Finds CUPTI and calls it."""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path

from cuda_graphkit.errors import UnavailableError

INSTALL_HINT = (
    "install CUPTI with `pip install nvidia-cuda-cupti` (`nvidia-cuda-cupti-cu12` on a CUDA 12 driver)"
)
# CUDA 12 counted its API versions up. Later ones are the release, and two more digits.
CUDA_12_RELEASES = {22: 1204, 23: 1205, 24: 1206, 26: 1208, 28: 1209}
# The releases whose record layouts have been compared with ours.
ACCEPTED_RELEASES = (*CUDA_12_RELEASES.values(), *range(1300, 1306))
HELD_BY_ANOTHER = 39


@functools.cache
def open_cupti() -> ctypes.CDLL:
    from cuda import pathfinder

    # Without a driver, CUPTI 13.2 crashes at the first call. A recording must not start CUDA this early.
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise UnavailableError("CUPTI needs a CUDA driver. Install an NVIDIA driver first.") from error
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cupti").abs_path)
    except (pathfinder.DynamicLibNotFoundError, OSError) as error:
        raise UnavailableError(f"CUPTI was not found: {INSTALL_HINT}.") from error


def loaded_copies() -> list[str]:
    """Nsight brings a CUPTI of its own, and while it is attached only that copy answers."""
    paths = (
        line.split(maxsplit=5)[-1] for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    )
    return sorted({path for path in paths if Path(path).name.startswith("libcupti.so")})


def address_of(name: str, path: str | None = None) -> int:
    try:
        return (
            ctypes.cast(getattr(ctypes.CDLL(path) if path else open_cupti(), name), ctypes.c_void_p).value
            or 0
        )
    except AttributeError:
        raise UnavailableError(f"This CUPTI lacks {name}: {INSTALL_HINT}.") from None


def call(name: str, *args: object) -> None:
    status = ctypes.CFUNCTYPE(ctypes.c_int)(address_of(name))(*args)
    if status == HELD_BY_ANOTHER:
        raise UnavailableError(
            "Another profiler, such as torch.profiler or Nsight, holds CUPTI. Run without it, "
            "or use its trace with save_graphs() and `cuda-graphkit report`."
        )
    if status:
        raise UnavailableError(
            f"{name} failed with CUptiResult {status}. Check that CUPTI matches the driver, "
            "and that no other profiler is attached."
        )


def release() -> int:
    version = ctypes.c_uint32()
    call("cuptiGetVersion", ctypes.byref(version))
    found = CUDA_12_RELEASES.get(version.value, version.value // 100)
    if found not in ACCEPTED_RELEASES:
        raise UnavailableError(
            f"The records of CUPTI API version {version.value} have a layout that we have not checked. "
            "Install CUPTI 12.4 to 13.5, or upgrade cuda_graphkit."
        )
    return found
