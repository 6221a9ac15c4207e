"""Which bytes of a kernel's arguments mean something.

C++ structs are passed with whatever their padding and unused fields held on the stack, so two captures
of the same work differ there.
"""

from __future__ import annotations

import functools
import re

from cuda_graphkit import interop
from cuda_graphkit._demangle import parameter_types
from cuda_graphkit.graph.params import KernelParams

PLAIN_TYPE = re.compile(
    r".*\*( const| restrict)*"
    r"|((un)?signed |long |short )*(bool|char|short|int|long|float|double|__int128)"
    r"|__half|__nv_bfloat16|c10::(Half|BFloat16)|cutlass::(half|bfloat16)_t"
    r"|std::array<char\*, \d+ul>"
)
LARGEST_SCALAR = 8
PLAUSIBLE_ADDRESSES = range(1 << 16, 1 << 57)


def meaningful_bytes(kernel: KernelParams) -> tuple[slice | None, ...]:
    """For each argument, the part that is known to be free of padding, or None."""
    return _by_name(kernel.name, tuple(len(data) for data in kernel.arguments))


@functools.lru_cache(maxsize=4096)
def _by_name(name: str, sizes: tuple[int, ...]) -> tuple[slice | None, ...]:
    types = parameter_types(name)
    if types is None or len(types) != len(sizes):
        return tuple(slice(0, size) if size <= LARGEST_SCALAR else None for size in sizes)
    return tuple(_by_type(type_name, size) for type_name, size in zip(types, sizes, strict=True))


def _by_type(type_name: str, size: int) -> slice | None:
    if PLAIN_TYPE.fullmatch(type_name.removesuffix(" const")):
        return slice(0, size)
    parts = (library.meaningful_bytes(type_name, size) for library in interop.libraries())
    return next(filter(None, parts), None)


def aligned_words(data: bytes) -> memoryview:
    return memoryview(data)[: len(data) // 8 * 8].cast("Q")
