"""Finds out what a callable calls its parameters."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from cuda_graphkit.cache._layout import Kind, layout_of

MOST_REMEMBERED = 4096


class Convention(NamedTuple):
    positional: tuple[str, ...] = ()
    keywords: frozenset[str] = frozenset()
    takes_any_keyword: bool = False

    def wants_stream(self, given: int) -> bool:
        return "stream" in self.keywords and "stream" not in self.positional[:given]


_known: dict[object, Convention] = {}


def convention_of(function: Callable[..., Any]) -> Convention:
    if (
        type(function) is FunctionType
        and not function.__dict__
        and (found := _known.get((function.__code__, False)))
    ):
        return found
    layout = layout_of(function)
    if layout.kind == Kind.STATE and layout.labels:
        function = getattr(function, layout.labels[0])
    elif layout.method is not None:
        function = MethodType(layout.method, function)
    plain = function.__func__ if isinstance(function, MethodType) else function
    is_bound = plain is not function
    while hasattr(plain, "__wrapped__"):
        plain = plain.__wrapped__
    if not isinstance(plain, FunctionType):
        return _inspect(function)
    key = plain.__code__, is_bound
    convention = _known.get(key)
    if convention is None:
        if len(_known) >= MOST_REMEMBERED:
            _known.clear()
        convention = _known[key] = _inspect(function)
    return convention


def _inspect(function: Callable[..., Any]) -> Convention:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # compiled code need not say
        return Convention(takes_any_keyword=True)
    return Convention(
        tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)),
        frozenset(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)),
        any(p.kind is p.VAR_KEYWORD for p in parameters),
    )
