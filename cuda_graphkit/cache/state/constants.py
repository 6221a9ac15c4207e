"""Recognises and compares immutable values, which a guard can keep and compare by value."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Iterable
from typing import Any

from cuda_graphkit.cache.state.rules import SCALARS, rule_of

DEEPEST_CONSTANT, LONGEST_NESTED = 8, 1000
CONTAINERS = (tuple, frozenset)


def are_scalars(values: Iterable[object]) -> bool:
    return SCALARS.issuperset(map(type, values))


def is_constant(value: Any, depth: int = 0) -> bool:
    cls = type(value)
    if cls is tuple or cls is frozenset:
        return are_scalars(value) or (
            depth < DEEPEST_CONSTANT
            and len(value) <= LONGEST_NESTED
            and all(is_constant(each, depth + 1) for each in value)
        )
    if cls is dataclasses.Field:  # A model's output classes have hundreds, and nothing changes them.
        return not value.metadata and (value.default is dataclasses.MISSING or type(value.default) in SCALARS)
    if cls is types.BuiltinFunctionType:
        return not _holds_state(value.__self__)
    return rule_of(value).canonical is not None


def changeable_in(constant: Any) -> list[Any]:
    """Return the parts of a constant that may still change, such as the class of a class method."""
    if type(constant) in CONTAINERS and not are_scalars(constant):
        return [*constant]
    is_class_method = type(constant) is types.BuiltinFunctionType and isinstance(constant.__self__, type)
    return [constant.__self__] if is_class_method else []


def _holds_state(receiver: object) -> bool:
    """Return whether a builtin's ``__self__`` is an instance, and not a module or a binding's record."""
    name = type(receiver).__name__
    is_definition = receiver is None or issubclass(type(receiver), type | types.ModuleType)
    return not (is_definition or name == "PyCapsule" or name.startswith("pybind11_detail"))


def are_equal(old: Any, new: Any) -> bool:
    """Return whether `old` and `new` are one object, or constants of the same type and bits."""
    if old is new:
        return True
    cls = type(old)
    if cls is not type(new):
        return False
    if cls is tuple or cls is frozenset:
        return len(old) == len(new) and is_constant(old) and all(map(are_equal, old, new))
    if cls is types.BuiltinFunctionType:
        return is_constant(old) and bool(old == new)
    canonical = rule_of(old).canonical
    return canonical is not None and bool(canonical(old) == canonical(new))
