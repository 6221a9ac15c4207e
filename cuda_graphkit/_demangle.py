"""C++ kernel names, made readable by the C++ runtime."""

from __future__ import annotations

import ctypes
import functools

# The demangler recurses on the stack, and names come from files too.
LONGEST_NAME = 4096


@functools.cache
def _runtime() -> ctypes.CDLL:
    return ctypes.CDLL("libstdc++.so.6")


@functools.lru_cache(maxsize=8192)
def demangle(name: str) -> str:
    if not name.startswith("_Z") or len(name) > LONGEST_NAME:
        return name
    function = _runtime()["__cxa_demangle"]
    function.restype = ctypes.c_void_p
    text = function(name.encode(), None, None, None)
    if not text:
        return name
    readable = ctypes.string_at(text).decode(errors="replace")
    ctypes.CDLL(None).free(ctypes.c_void_p(text))  # the process's own, which may be jemalloc's
    return readable


@functools.lru_cache(maxsize=8192)
def parameter_types(name: str) -> tuple[str, ...] | None:
    """The types of a function's parameters, or None if its name does not carry them."""
    readable = demangle(name)
    if readable == name or not readable.endswith(")"):
        return None
    types: list[str] = []
    depth, end = 0, len(readable) - 1
    for position in reversed(range(len(readable))):
        character = readable[position]
        depth += (character in ")>]}") - (character in "(<[{")
        if depth == 0 or (depth == 1 and character == ","):
            types.insert(0, readable[position + 1 : end].strip())
            end = position
        if depth == 0:
            return tuple(filter(None, types))
    return None
