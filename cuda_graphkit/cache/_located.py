"""Where the arrays of a call lie, including those that hide inside objects."""

from __future__ import annotations

from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from cuda_graphkit.cache._arrays import locate_array
from cuda_graphkit.cache._layout import Kind, layout_of
from cuda_graphkit.cache._walk import read_value
from cuda_graphkit.cache._words import Role, Signature
from cuda_graphkit.interop.base import Library, Region, Uncacheable

MOST_HIDDEN_OBJECTS = 20_000


class Located(NamedTuple):
    array: Any
    first: int
    end: int
    device: int
    position: int  # in the signature's values
    offset: int  # in the signature's words

    @property
    def library(self) -> Library | None:
        return layout_of(self.array).library

    def overlaps(self, regions: Iterable[Region]) -> bool:
        return any(self.first < end and first < self.end for first, end in regions)


def arrays_in(signature: Signature, role: Role = Role.ARRAY_IN_PLACE) -> list[Located]:
    return [
        Located(array, *locate_array(signature, offset), position, offset)
        for position, offset, array in signature.find(role)
    ]


def locate(array: Any) -> Located:
    return arrays_in(read_value(array))[0]


def look_inside(signature: Signature) -> tuple[list[Located], list[object]]:
    """Search the objects that a check compares by identity. Too slow for a hit; fine for a capture.

    Return the arrays in them, and the extension objects, among which are kernels and their modules.
    """
    pending = [value for _, _, value in signature.find(Role.OPAQUE)]
    visited = {id(value) for _, _, value in signature.find(Role.ARRAY_IN_PLACE)}
    found, resources = [], []
    for value in pending:
        if id(value) in visited or isinstance(value, type | ModuleType | FunctionType):
            continue
        visited.add(id(value))
        if len(visited) > MOST_HIDDEN_OBJECTS:
            break
        if layout_of(value).kind == Kind.ARRAY:
            try:
                found.append(locate(value))
            except (Uncacheable, RuntimeError):  # closed or exotic: the function may never touch it
                continue
        elif isinstance(value, dict | list | tuple):
            items = value.values() if isinstance(value, dict) else value
            pending.extend(item for item in list(items) if type(item) not in (str, int, float, bool))
        elif type(value).__dictoffset__:
            pending.append(vars(value))
        elif type(value).__module__ != "builtins":
            resources.append(value)
    return found, resources
