"""Turns a node's parameters into the structs that cuda-bindings takes."""

from __future__ import annotations

import ctypes
from typing import Any

from cuda_graphkit._driver import calls
from cuda_graphkit.document.model import Copy, Fill, Kernel
from cuda_graphkit.graph.params import MEMORY_TYPES, CopyParams, FillParams, KernelParams


def kernel_struct(
    kernel: KernelParams | Kernel, function: Any, arguments: ctypes.Array[ctypes.c_char_p]
) -> Any:
    """The struct points into `arguments`, so the caller keeps those alive while it uses the struct."""
    struct = calls.bindings().CUDA_KERNEL_NODE_PARAMS()
    struct.func, struct.kernelParams = function, ctypes.addressof(arguments)
    struct.gridDimX, struct.gridDimY, struct.gridDimZ = kernel.grid
    struct.blockDimX, struct.blockDimY, struct.blockDimZ = kernel.block
    struct.sharedMemBytes = kernel.shared_memory
    return struct


def copy_struct(copy: CopyParams | Copy) -> Any:
    driver = calls.bindings()
    struct = driver.CUDA_MEMCPY3D()
    struct.WidthInBytes, struct.Height, struct.Depth = copy.extent
    for prefix, side in (("src", copy.source), ("dst", copy.destination)):
        fields = {
            "MemoryType": driver.CUmemorytype(MEMORY_TYPES[side.memory]),
            {"host": "Host", "array": "Array"}.get(side.memory, "Device"): side.address,
            **dict(zip(("XInBytes", "Y", "Z"), side.offset, strict=True)),
            "Pitch": side.pitch,
            "Height": side.height,
        }
        for name, value in fields.items():
            setattr(struct, prefix + name, value)
    return struct


def fill_struct(fill: FillParams | Fill) -> Any:
    struct = calls.bindings().CUDA_MEMSET_NODE_PARAMS()
    struct.dst, struct.value, struct.elementSize = fill.address, fill.value, fill.element_size
    struct.width, struct.height, struct.pitch = fill.width, fill.height, fill.pitch
    return struct
