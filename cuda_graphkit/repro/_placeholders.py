"""Keeps recorded addresses free while CUDA starts, since it takes wide ranges wherever there is room."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterable
from contextlib import ExitStack

# Below this the driver has ranges of its own, and hands them out itself.
RANDOMISED = 0x7000_0000_0000


def hold_addresses(blocks: Iterable[int], size: int) -> ExitStack:
    """Map nothing at each block that is free, until the result is closed."""
    libc, held = ctypes.CDLL(None), ExitStack()
    libc.mmap.restype, length = ctypes.c_void_p, ctypes.c_size_t(size)
    for block in blocks:
        if block >= RANDOMISED:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            address = libc.mmap(ctypes.c_void_p(block), length, 0, flags, -1, ctypes.c_long(0))
            held.callback(libc.munmap, ctypes.c_void_p(address), length)
    return held
