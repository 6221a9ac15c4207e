"""Takes apart and rebuilds the containers that arguments and results come in."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

Rebuild = Callable[[list[Any]], Any]


def take_apart(value: Any) -> tuple[list[Any], Rebuild] | None:
    """Return a container's items and how to make one like it from other items, or None for a leaf."""
    cls = type(value)
    if isinstance(value, tuple | list):
        return list(value), getattr(cls, "_make", cls)
    if cls is dict:
        keys = tuple(value)
        return list(value.values()), lambda items: dict(zip(keys, items, strict=True))
    if isinstance(value, dict):
        return _through_copy(value, list(value), value.__getitem__, cls.__setitem__)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return _through_copy(value, names, value.__getattribute__, object.__setattr__)
    return None


def _through_copy(
    value: Any, names: list[Any], get: Callable[[Any], Any], put: Callable[[Any, Any, Any], None]
) -> tuple[list[Any], Rebuild]:
    """Constructors of subclasses take anything, so fill in a shallow copy."""
    model = copy.copy(value)

    def rebuild(items: list[Any]) -> Any:
        result = copy.copy(model)
        for name, item in zip(names, items, strict=True):
            put(result, name, item)
        return result

    for name in names:
        put(model, name, None)  # or the recipe would keep the first call's inputs alive
    return [get(name) for name in names], rebuild


def substitute(value: Any, replacements: dict[int, Any]) -> Any:
    """Swap leaves by ``id``, copying only the containers on the way to one."""
    if id(value) in replacements:
        return replacements[id(value)]
    parts = take_apart(value)
    if parts is None:
        return value
    items, rebuild = parts
    swapped = [substitute(item, replacements) for item in items]
    return value if all(a is b for a, b in zip(items, swapped, strict=True)) else rebuild(swapped)
