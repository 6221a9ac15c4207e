"""Values that cannot change, so that a guard may hold one and compare others with it."""

from __future__ import annotations

import dataclasses
import datetime
import types
import typing
from collections.abc import Iterable, Iterator
from typing import Any

from cuda_graphkit.cache.checks.rules import SCALARS, rule_of

DEEPEST_CONSTANT = 8
CONTAINERS = (tuple, frozenset)
SMALL_INTEGERS = range(-5, 257)  # Python has one object for each


def are_scalars(values: Iterable[object]) -> bool:
    return SCALARS.issuperset(map(type, values))


def is_constant(value: Any, depth: int = 0) -> bool:
    cls = type(value)
    if cls is tuple or cls is frozenset:
        return are_scalars(value) or (
            depth < DEEPEST_CONSTANT and all(is_constant(each, depth + 1) for each in value)
        )
    if cls is dataclasses.Field:  # a model's output classes have hundreds. finders.py has those that are read
        return not value.metadata and (value.default is dataclasses.MISSING or type(value.default) in SCALARS)
    if cls is types.BuiltinFunctionType:
        return not holds_state(value.__self__)
    return rule_of(value).canonical is not None


def can_have_equals(value: Any) -> bool:
    """Whether it is a constant that another object could equal."""
    cls = type(value)
    if value is None or cls is bool or (cls is tuple and not value):
        return False
    return value not in SMALL_INTEGERS if cls is int else is_constant(value)


def with_parts(constants: Iterable[Any]) -> Iterator[Any]:
    for constant in constants:
        yield constant
        if type(constant) in CONTAINERS:
            yield from with_parts(constant)


def changeable_in(constant: Any) -> list[Any]:
    """Such as a time's zone, the classes in ``list[Layer]``, or the class that a method is bound to."""
    if type(constant) in CONTAINERS and not are_scalars(constant):
        return [*constant]
    if isinstance(constant, types.GenericAlias | types.UnionType):
        return [typing.get_origin(constant), *constant.__args__]
    if type(constant) is types.BuiltinFunctionType and isinstance(constant.__self__, type):
        return [constant.__self__]
    if type(constant) is types.MemberDescriptorType:
        return [constant.__objclass__]
    if type(constant).__module__ == "numpy.dtypes":
        return [constant.metadata]
    return [constant.tzinfo] if isinstance(constant, datetime.datetime | datetime.time) else []


def holds_state(receiver: object) -> bool:
    """Whether a builtin's ``__self__`` is an object, rather than its module or a binding's own record."""
    name = type(receiver).__name__
    is_definition = receiver is None or issubclass(type(receiver), type | types.ModuleType)
    return not (is_definition or name == "PyCapsule" or name.startswith("pybind11_detail"))


def are_equal(old: Any, new: Any) -> bool:
    """Whether they are one object, or constants of the same type and bits."""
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
