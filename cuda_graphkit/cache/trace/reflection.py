"""Adds to a snapshot the attributes that a call uses without naming them in its code.

Guards cover only the attributes that some code names, so ``getattr(self, f"head{task}")`` or
``vars(options)`` would go unchecked. Such an object is *exposed*: all its attributes are guarded. Code uses
an object *whole* if it does more than read one attribute of it. Three rules err towards checking too much:

1. An object that is passed to a reflective builtin is exposed, unless the attribute's name is known.
2. If the object cannot be identified, as with ``map(getattr, ...)`` or a call of an extension, everything
   that the calling function uses whole, or that is returned to it, is exposed in depth.
3. `==` and `repr` read a SimpleNamespace without any event. So if the user's code compares or formats
   anything, each SimpleNamespace that it uses whole is exposed in depth.
"""

from __future__ import annotations

import operator
import re
from types import CodeType, FrameType, MethodWrapperType, SimpleNamespace, WrapperDescriptorType
from typing import Any

from cuda_graphkit.cache.state.accessors import ABSENT
from cuda_graphkit.cache.state.bytecode import facts_of, words_in
from cuda_graphkit.cache.state.constants import is_constant
from cuda_graphkit.cache.state.origins import (
    Origin,
    is_definition,
    is_on_behalf_of_user,
    origin_of_namespace,
)
from cuda_graphkit.cache.state.records import Exposure
from cuda_graphkit.cache.trace import call_sites
from cuda_graphkit.cache.trace._hooks import Hooks, Repeat
from cuda_graphkit.cache.trace.trace import TraceBuilder

# The position of the attribute's name among the arguments. A method may be called bound or not.
NAME_POSITIONS = {"getattr": 1, "hasattr": 1, "setattr": 1, "delattr": 1}
NAME_POSITIONS |= {"__getattribute__": -1, "__setattr__": -2, "__delattr__": -1}
ALL_ATTRIBUTES = frozenset(
    {"vars", "dir", "__dir__", "__reduce_ex__", "__reduce__", "__getstate__", "__replace__"}
)
OTHER_REFLECTIVE = frozenset(
    {"format", "format_map", "dump", "dumps", "id", "hash", "globals", "eval", "exec"}
)
GETTERS = (operator.attrgetter, operator.methodcaller)
FORMATTED_ATTRIBUTE = re.compile(r"\.(\w+)(?=[^{}]*})")


def is_reflective(function: Any, module: str) -> bool:
    name = function.__name__
    if name in NAME_POSITIONS or name in ALL_ATTRIBUTES:
        return module == "builtins" or name.startswith("__")
    return (name in OTHER_REFLECTIVE and module in ("builtins", "_pickle")) or any(
        function is each for each in GETTERS
    )


class Reflection:
    """Applies the three rules above to one traced call."""

    def __init__(self, builder: TraceBuilder, hooks: Hooks) -> None:
        self.builder, self.snapshot, self.trace, self.hooks = builder, builder.snapshot, builder.trace, hooks

    def on_frame(self, frame: FrameType) -> None:
        for name in facts_of(frame.f_code).dict_owners:
            self._expose_attributes(frame, call_sites.variable(frame, name))
        if facts_of(frame.f_code).reflects_on_unknown or id(frame.f_code) in self.trace.reflecting:
            self.expose_frame(frame)

    def on_result(self, result: object, code: CodeType) -> None:
        self.snapshot.expose(result, Exposure.DEEP)

    def on_call(self, frame: FrameType, function: Any, first: object) -> Repeat:
        """Handle a call, about to be made, of a function that `is_reflective`."""
        name, origin = function.__name__, origin_of_namespace(frame.f_globals)
        is_bound = type(function) is not WrapperDescriptorType and name.startswith("__")
        subject = function.__self__ if is_bound or type(function) is MethodWrapperType else first
        if origin is Origin.OURS:
            return Repeat.ELSEWHERE
        if origin is Origin.STANDARD and name not in NAME_POSITIONS and not is_on_behalf_of_user(frame):
            return Repeat.ALWAYS
        if name in NAME_POSITIONS:
            return self._on_attribute(frame, name, subject)
        if origin is Origin.LIBRARY:  # An adapter declares what its library reflects on.
            return Repeat.ELSEWHERE
        if name in ALL_ATTRIBUTES:
            self._expose_attributes(frame, subject)
        elif name.startswith("format"):
            if isinstance(text := function.__self__, str):
                self._add_names(frame, FORMATTED_ATTRIBUTE.findall(text))
        elif name in ("id", "hash"):
            # Inside `__hash__`, a hash only serves to find an entry, and equal objects find the same one.
            is_by_value = name == "hash" and (is_constant(first) or frame.f_code.co_name == "__hash__")
            self.trace.takes_identities |= origin is Origin.USER and not is_by_value
        elif name in ("globals", "eval", "exec"):
            if origin is Origin.USER:
                self.builder.expose_globals(frame.f_globals)
        elif function in GETTERS and call_sites.argument_count(frame) == 1:
            self._add_names(frame, [*words_in(first)])
        else:
            self.expose_frame(frame)
        return Repeat.ALWAYS

    def expose_frame(self, frame: FrameType) -> None:
        """Apply rule 2 to `frame`, and to later frames of the same code."""
        code, whole = frame.f_code, facts_of(frame.f_code).whole
        self.trace.reflecting.add(id(code))
        self.hooks.report_frames_of(code)
        self.hooks.report_results_to(code)
        self.snapshot.expose_under(whole.attributes)
        for name in whole.variables:
            self.snapshot.expose(call_sites.variable(frame, name), Exposure.DEEP)

    def expose_namespaces(self) -> None:
        """Apply rule 3. Neither `==` nor `repr` writes, so this can wait until the call has ended."""
        for record in [each for each in self.snapshot.records.values() if each.rule.base is SimpleNamespace]:
            if self.builder.may_compare_or_print and self.builder.is_used_whole(record):
                self.snapshot.expose(record.value, Exposure.DEEP)

    def _on_attribute(self, frame: FrameType, function: str, subject: object) -> Repeat:
        is_direct = subject is not ABSENT  # A partial's arguments are not those in the bytecode.
        name, is_literal = (
            call_sites.argument(frame, NAME_POSITIONS[function]) if is_direct else (None, False)
        )
        if type(name) is not str or name == "__dict__" or name in ALL_ATTRIBUTES - {"vars", "dir"}:
            if type(name) is not str or origin_of_namespace(frame.f_globals) is not Origin.LIBRARY:
                self._expose_attributes(frame, subject)
            return Repeat.ALWAYS
        self._add_names(frame, [name], are_assigned=function.strip("_") in ("setattr", "delattr"))
        return Repeat.ELSEWHERE if is_literal else Repeat.ALWAYS

    def _add_names(self, frame: FrameType, names: list[str], are_assigned: bool = False) -> None:
        is_users = origin_of_namespace(frame.f_globals) is Origin.USER
        self.builder.add_names(frozenset(names), frozenset(names if are_assigned else ()), is_users)

    def _expose_attributes(self, frame: FrameType, subject: object) -> None:
        if subject is ABSENT:
            self.expose_frame(frame)
        elif is_definition(subject) and origin_of_namespace(frame.f_globals) is Origin.USER:
            self.snapshot.expose_definition(subject)
        else:  # The class of an object that the call has made may still be state.
            is_known = self.snapshot.record_of(subject) is not None
            self.snapshot.expose(subject if is_known else type(subject), Exposure.ATTRIBUTES)
