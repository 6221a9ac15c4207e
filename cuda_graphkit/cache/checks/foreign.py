"""Compiled code that no adapter knows can take the dict of what it is given, without using any slot."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from functools import cached_property
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType

from cuda_graphkit.cache.checks._layouts import is_compiled_class, own_dict
from cuda_graphkit.cache.checks._tracer import Tracer
from cuda_graphkit.cache.checks.code import facts_of
from cuda_graphkit.cache.checks.origins import Origin, module_of, origin_of
from cuda_graphkit.cache.checks.rules import is_foreign_class, rule_of
from cuda_graphkit.cache.checks.snapshot import Snapshot


def is_foreign_builtin(function: BuiltinFunctionType) -> bool:
    if isinstance(function.__module__, str):
        return origin_of(function.__module__) is Origin.USER
    return is_foreign_class(type(function.__self__))


def _compiled_subclasses(cls: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(cls)
    for each in subclasses:
        if is_compiled_class(each):
            yield each
            yield from _compiled_subclasses(each)


class Handovers:
    """Exposes the objects that one call gives to such code."""

    def __init__(self, snapshot: Snapshot, tracer: Tracer) -> None:
        self.snapshot, self.tracer = snapshot, tracer
        self._naming: set[int] = set()  # the Python code that names some of it
        self._called_back: set[int] = set()  # the code of the functions that it was given
        snapshot.tap_foreign = self.tap
        for prototype in ctypes._CFuncPtr.__subclasses__():  # type: ignore[attr-defined]
            tracer.tap_foreign(prototype)

    @cached_property
    def _untapped_classes(self) -> dict[object, list[type]]:
        by_module: dict[object, list[type]] = {}
        for each in _compiled_subclasses(object):
            by_module.setdefault(module_of(each), []).append(each)
        return by_module

    def tap(self, owner: object) -> None:
        """And all classes of its extension, which can hand out instances of one that it does not export."""
        self.tracer.tap_foreign(owner)
        name = module_of(owner)
        if (module := sys.modules.get(str(name))) is not None and "__file__" in own_dict(module):
            for each in filter(is_foreign_class, self._untapped_classes.pop(name, ())):
                self.tracer.tap_foreign(each)

    def hear(self, value: object) -> None:
        self.snapshot.expose(value)
        function = value.__func__ if type(value) is MethodType else value
        if type(function) is FunctionType and id(function.__code__) not in self._called_back:
            self._called_back.add(id(function.__code__))
            self.tracer.ask_again(function.__code__)

    def wants_frames_like(self, frame: FrameType) -> bool:
        code, compiled_names = frame.f_code, self.snapshot.compiled_names
        if compiled_names and (
            not compiled_names.isdisjoint((*facts_of(code).names, *code.co_freevars, *code.co_varnames))
            or any(rule_of(each).is_foreign for each in frame.f_locals.values())
        ):
            self._naming.add(id(code))
        return id(code) in self._naming or id(code) in self._called_back

    def see_frame(self, frame: FrameType, result: object) -> None:
        if id(frame.f_code) in self._naming:
            self._expose_variables(frame)
        if id(frame.f_code) in self._called_back:
            self.hear(result)

    def _expose_variables(self, frame: FrameType) -> None:
        """It may be given these in a way that no tap hears, such as a class that names another module."""
        whole, variables = facts_of(frame.f_code).whole, frame.f_locals
        self.snapshot.expose_under(whole.attributes)
        for name in whole.variables:
            self.snapshot.expose(variables[name] if name in variables else frame.f_globals.get(name))
