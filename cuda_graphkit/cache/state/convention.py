"""Finds the names of a callable's parameters, and the code that defines it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Set
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from cuda_graphkit import interop

MOST_REMEMBERED = 4096


class Convention(NamedTuple):
    """The names under which a callable takes its arguments."""

    positional: tuple[str, ...] = ()
    keywords: frozenset[str] = frozenset()
    takes_any_keyword: bool = False

    def check_names(self, option: str, names: Set[str], key: object) -> None:
        unknown = names - self.keywords - set(self.positional)
        if unknown and not self.takes_any_keyword:
            raise TypeError(f"{option} names {sorted(unknown)}, but {key!r} has no such parameter.")

    def wants_stream(self, given: int) -> bool:
        return "stream" in self.keywords and "stream" not in self.positional[:given]


_known: dict[object, Convention] = {}


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the method that does a callable object's work, such as a model's `forward`."""
    if type(function) in (FunctionType, MethodType):
        return function
    for library in interop.libraries():
        if (forward := library.forward_of(function)) is not None:
            return forward
    call = inspect.getattr_static(type(function), "__call__", None)
    return MethodType(call, function) if isinstance(call, FunctionType) else function


def _unwrapped(function: Callable[..., Any]) -> object:
    return inspect.unwrap(function.__func__ if isinstance(function, MethodType) else function)


def definition_of(function: Callable[..., Any]) -> CodeType | None:
    """Return the code of `function`, looking through partials, decorators and callable objects."""
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(_unwrapped(_as_method(function)), "__code__", None)
    return code if isinstance(code, CodeType) else None


def convention_of(function: Callable[..., Any]) -> Convention:
    if (
        type(function) is FunctionType
        and not function.__dict__
        and (found := _known.get((function.__code__, False)))
    ):
        return found
    function = _as_method(function)
    plain, is_bound = _unwrapped(function), isinstance(function, MethodType)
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
    except (TypeError, ValueError):  # Compiled code may have no signature.
        return Convention(takes_any_keyword=True)
    return Convention(
        tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)),
        frozenset(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)),
        any(p.kind is p.VAR_KEYWORD for p in parameters),
    )
