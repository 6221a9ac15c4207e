"""The kernels of kernels.cu through cuda.core, and a small vector type to run them on."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver
from cuda.core import Device, LaunchConfig, Program, ProgramOptions, launch

NAMES = ("negate", "square", "scale", "add", "total", "spin")
CONFIG = LaunchConfig(grid=1, block=128)


def checked(reply: tuple[Any, ...]) -> Any:
    status, *results = reply
    if status:
        raise RuntimeError(f"CUDA said {status!r}")
    return results[0] if len(results) == 1 else results


@functools.cache
def compiled() -> dict[str, Any]:
    source = Path(__file__).with_suffix(".cu").read_text()
    module = Program(source, "c++", ProgramOptions(arch=f"sm_{Device().arch}")).compile("cubin")
    return {name: module.get_kernel(name) for name in NAMES}


class Vector:
    """float32 values on the device. The cache reads it, like any array, through the CUDA array interface."""

    def __init__(self, values: Sequence[float]) -> None:
        self.size, self.step, self.base = len(values), 1, None
        self.address = int(checked(driver.cuMemAlloc(4 * self.size)))
        self.write(values)

    def __del__(self, free: Any = driver.cuMemFree) -> None:
        if self.base is None and hasattr(self, "address"):
            free(self.address)

    def __getitem__(self, part: slice) -> Vector:
        chosen, view = range(self.size)[part], Vector.__new__(Vector)
        view.size, view.step, view.base = len(chosen), self.step * chosen.step, self
        view.address = self.address + 4 * self.step * chosen.start
        return view

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        layout = {"shape": (self.size,), "strides": (4 * self.step,), "typestr": "<f4"}
        return {**layout, "data": (self.address, False), "version": 3}

    def write(self, values: Sequence[float]) -> None:
        host = np.asarray(values, np.float32)
        checked(driver.cuCtxSynchronize())
        checked(driver.cuMemcpyHtoD(self.address, host.ctypes.data, host.nbytes))
        checked(driver.cuCtxSynchronize())

    def read(self) -> list[float]:
        host = np.empty(self.size, np.float32)
        checked(driver.cuCtxSynchronize())
        checked(driver.cuMemcpyDtoH(host.ctypes.data, self.address, host.nbytes))
        return host.tolist()


def enqueue(name: str, stream: Any, *args: Any) -> None:
    launch(stream, CONFIG, compiled()[name], *args)


def negate(out: Vector, x: Vector, stream: Any) -> None:
    enqueue("negate", stream, out.address, x.address, np.int32(x.size))


def square(out: Vector, x: Vector, stream: Any) -> None:
    enqueue("square", stream, out.address, x.address, np.int32(x.size))


def scale(out: Vector, x: Vector, factor: float, stream: Any) -> None:
    enqueue("scale", stream, out.address, x.address, np.float32(factor), np.int32(x.size))


def add(x: Vector, amount: float, stream: Any) -> None:
    enqueue("add", stream, x.address, np.float32(amount), np.int32(x.size))


def total(out: Vector, x: Vector, stream: Any) -> None:
    enqueue("total", stream, out.address, x.address, np.int32(x.step), np.int32(x.size))
