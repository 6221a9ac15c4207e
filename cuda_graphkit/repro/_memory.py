"""Reads and writes device memory, and follows the pointers that it holds."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Iterator

from cuda_graphkit._driver import calls
from cuda_graphkit.repro._numbers import words_near
from cuda_graphkit.repro.format import CHUNK, Allocation


def host_address(buffer: bytearray | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def download(address: int, size: int, stream: int = 0) -> bytearray:
    data = bytearray(size)
    if size:
        calls.call("cuMemcpyAsync", host_address(data), address, size, stream)
        calls.call("cuStreamSynchronize", stream)
    return data


def upload(address: int, data: bytes | bytearray) -> None:
    calls.call("cuMemcpyHtoD", address, data, len(data))


def read_chunks(allocation: Allocation, stream: int = 0) -> Iterator[bytearray]:
    for offset in range(0, allocation.size, CHUNK):
        yield download(allocation.address + offset, min(CHUNK, allocation.size - offset), stream)


def read_reachable(
    roots: Iterable[Allocation], find: Callable[[int], Allocation | None], stream: int = 0
) -> Iterator[tuple[Allocation, int, bytearray]]:
    """Yield each chunk, with its allocation and address, of the roots and of all that they point to.

    `find` gives the allocation that holds an address, as the same object each time.
    Any aligned word may be a pointer.
    """
    pending = list(roots)
    anchors = [each.address for each in pending]
    read, tried = set(map(id, pending)), set[int]()
    for allocation in pending:
        for index, chunk in enumerate(read_chunks(allocation, stream)):
            words = words_near(chunk, anchors) - tried
            tried |= words
            for target in filter(None, map(find, words)):
                if id(target) not in read:
                    read.add(id(target))
                    pending.append(target)
            yield allocation, allocation.address + index * CHUNK, chunk
