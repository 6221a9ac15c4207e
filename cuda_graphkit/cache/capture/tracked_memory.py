"""Host memory that shows afterwards whether any code has read it or written to it.

Python has no hook for a read of an array's bytes, and a fault handler would compete with debuggers and crash
reporters. But the kernel maps a file's pages only when they are touched, and copies those of a private
mapping when they are written. /proc/self/smaps counts both for each mapping, also in sandboxes such as
gVisor, which lack ``pagemap`` and only pretend to have ``mincore``.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Sequence
from enum import IntEnum

# Python's own mmap keeps a file descriptor for each mapping, and a call can reach thousands of arrays.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


class Access(IntEnum):
    """The strongest kind of access that a piece of memory has had."""

    NONE = 0
    READ = 1
    WRITE = 2


# The lines of smaps that show an access unless they are zero. Swapped pages may have been written.
EVIDENCE = {b"Rss": Access.READ, b"Anonymous": Access.WRITE, b"Swap": Access.WRITE}


def tracked_copy(address: int, size: int) -> ctypes.Array[ctypes.c_char]:
    """Return a buffer with the `size` bytes at `address`, which counts as untouched so far."""
    with open(os.memfd_create("cuda_graphkit host input"), "wb") as file:
        file.write((ctypes.c_char * size).from_address(address))
        file.flush()
        first = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, file.fileno(), 0)
    if first == -1:
        raise OSError(ctypes.get_errno(), "could not map a copy of a host array")
    buffer = (ctypes.c_char * size).from_address(first)
    weakref.finalize(buffer, _libc.munmap, first, size).atexit = False
    return buffer


def accesses(buffers: Sequence[ctypes.Array[ctypes.c_char]]) -> list[Access]:
    """Return what has been done to each of these results of `tracked_copy`."""
    addresses = [ctypes.addressof(each) for each in buffers]
    found: dict[int, Access] = {}
    last = max(addresses)
    with open("/proc/self/smaps", "rb") as lines:
        for line in lines:
            name, value = line.split(maxsplit=2)[:2] if b" " in line else (line, b"")
            if b"-" in name:  # an address range begins each mapping's lines
                if (start := int(name.partition(b"-")[0], 16)) > last:
                    break
                found[start] = Access.NONE
            elif (access := EVIDENCE.get(name.rstrip(b":"))) and int(value):
                found[start] = max(found[start], access)
    return [found.get(address, Access.WRITE) for address in addresses]


@functools.cache
def is_tracking_available() -> bool:
    """Return whether this operating system distinguishes the three kinds of access."""
    sample = ctypes.create_string_buffer(b"sample")
    try:
        buffers = [tracked_copy(ctypes.addressof(sample), len(sample)) for _ in Access]
        buffers[Access.WRITE][0] = buffers[Access.READ][0]
        return accesses(buffers) == list(Access)
    except (AttributeError, OSError):  # no memfd_create, or no /proc
        return False
