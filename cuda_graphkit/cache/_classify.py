"""Decides, once per type and per code object, what a check looks at."""

from __future__ import annotations

import dataclasses
import dis
import functools
import operator
import site
import sys
import sysconfig
import types
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit.cache._layout import Kind, Layout, layout_of
from cuda_graphkit.interop.base import AsArray, AsFields, AsState, AsValue

INSTALLED_FOLDERS = (sysconfig.get_path("stdlib"), "<frozen", *site.getsitepackages())

PLAIN_KINDS: tuple[tuple[Any, Kind], ...] = (
    (int, Kind.INTEGER),
    (float, Kind.FLOAT),
    (str | bytes, Kind.TEXT),
    (tuple | list, Kind.SEQUENCE),
    (dict, Kind.MAPPING),
    (types.FunctionType, Kind.FUNCTION),
    (types.MethodType, Kind.METHOD),
)


def _partial_parts(partial: functools.partial[Any]) -> object:
    method = layout_of(partial.func).method
    function = partial.func if method is None else types.MethodType(method, partial.func)
    return function, partial.args, partial.keywords


STANDARD_VALUES: tuple[tuple[Any, Callable[[Any], object]], ...] = (
    (OrderedDict, lambda ordered: dict(ordered.items())),
    (UserDict | UserList, operator.attrgetter("data")),
    (set | frozenset | deque, tuple),
    (complex, operator.attrgetter("real", "imag")),
    (slice | range, operator.attrgetter("start", "stop", "step")),
    (functools.partial, _partial_parts),
    (types.BuiltinFunctionType, operator.attrgetter("__self__", "__qualname__")),
    (staticmethod, operator.attrgetter("__func__")),
)


def _exports_buffer(value: Any) -> bool:
    try:
        memoryview(value).release()
    except TypeError:
        return False
    except (ValueError, BufferError):  # it is an array, though this instance cannot be read
        pass
    return True


def _layout(value: object) -> Layout:
    from cuda_graphkit.cache._dispatch import Graphed

    cls = type(value)
    name = cls.__name__
    if isinstance(value, type | types.ModuleType):
        return Layout(Kind.IDENTITY, name)
    if isinstance(value, Enum):
        return Layout(Kind.VALUE, name, getter=operator.attrgetter("_value_"))
    if isinstance(value, Graphed):
        layout = Layout(Kind.VALUE, name, getter=operator.attrgetter("__wrapped__"))
        layout.is_wrapper = True
        return layout

    rule, library = interop.rule_for(value)
    if isinstance(rule, AsArray):
        return Layout(Kind.ARRAY, name, getter=rule.describe).for_array(cls, rule, library)
    if isinstance(rule, AsValue):
        return Layout(Kind.VALUE, name, getter=rule.getter)
    if isinstance(rule, AsFields):
        return Layout(Kind.FIELDS, name, rule.names)
    if isinstance(rule, AsState):
        return Layout(Kind.STATE, name, (rule.method,) if rule.method else ())
    if interop.stream_reader(cls):
        return Layout(Kind.STREAM, name)

    for bases, getter in STANDARD_VALUES:
        if issubclass(cls, bases):
            return Layout(Kind.VALUE, name, getter=getter)
    for bases, kind in PLAIN_KINDS:
        if issubclass(cls, bases):
            return Layout(kind, name, getattr(cls, "_fields", None))
    if dataclasses.is_dataclass(value):
        return Layout(Kind.FIELDS, name, tuple(field.name for field in dataclasses.fields(value)))
    return Layout(Kind.BUFFER if _exports_buffer(value) else Kind.IDENTITY, name)


def classify(value: object) -> Layout:
    layout = _layout(value)
    call = next((vars(base)["__call__"] for base in type(value).__mro__ if "__call__" in vars(base)), None)
    if layout.kind != Kind.STATE and isinstance(call, types.FunctionType):
        layout.method = call
    return layout


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def plan_code(code: types.CodeType) -> Layout:
    named = [
        (each.opname, sys.intern(each.argval)) for each in _instructions(code) if each.opcode in dis.hasname
    ]
    global_names = tuple(dict.fromkeys(name for op, name in named if op.endswith(("_GLOBAL", "_NAME"))))
    attribute_names = tuple(dict.fromkeys(name for op, name in named if op.endswith(("_ATTR", "_METHOD"))))
    labels = (
        "defaults",
        "keyword defaults",
        *(f"closure variable {name}" for name in code.co_freevars),
        *(f"global {name}" for name in global_names),
        *(f"self.{name}" for name in attribute_names),
    )
    # A lambda written inside a method reaches its object through a cell.
    self_cell = code.co_freevars.index("self") if "self" in code.co_freevars else -1
    # With no named parameter it may be a decorator's wrapper around a method.
    takes_self = code.co_argcount == 0 or code.co_varnames[0] in ("self", "cls")
    return Layout(Kind.FUNCTION, f"{code.co_name} (line {code.co_firstlineno})", labels).for_code(
        global_names, attribute_names, self_cell, code.co_filename.startswith(INSTALLED_FOLDERS), takes_self
    )
