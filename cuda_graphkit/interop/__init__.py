"""Adapters for other CUDA libraries. One is loaded only after the user has imported its library."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from cuda_graphkit.interop import protocols, versions
from cuda_graphkit.interop.base import Handles, Rule
from cuda_graphkit.interop.bindings import Bindings, handle_type
from cuda_graphkit.interop.decimal import Decimal
from cuda_graphkit.interop.library import Library
from cuda_graphkit.interop.versions import REQUIREMENTS

__all__ = ["Library", "handle_type"]

_loaded: dict[str, Library] = {"cuda.bindings": Bindings(), "decimal": Decimal()}


def libraries() -> list[Library]:
    """Return the adapters of the libraries that have been imported. The list only grows, at its end."""
    for module, required in REQUIREMENTS.items():
        if module not in _loaded and sys.modules.get(module) is not None:
            _loaded.setdefault(module, versions.load(required))
    return list(_loaded.values())


def model_of(function: Any, args: Sequence[Any] = ()) -> tuple[Library, Any] | None:
    """Return the model that `function` is or is a method of, after its library."""
    found = ((each, each.model_of(function, args)) for each in libraries())
    return next((each for each in found if each[1] is not None), None)


def graph_handles(obj: object) -> Handles | None:
    return next((found for each in libraries() if (found := each.graph_handles(obj)) is not None), None)


def ownership_probe(owner: object, executable: bool, address: int) -> Callable[[], bool] | None:
    """If `owner` is a library's object that holds `address`, return a test of whether it still does."""
    if owner is None or handle_type(owner):
        return None
    for library in libraries():

        def holds(library: Library = library) -> bool:
            handles = library.graph_handles(owner)
            return handles is not None and (handles.executable if executable else handles.graph) == address

        if holds():
            break
    else:
        return None
    token = library.capture_token(owner)
    return lambda: holds() and library.capture_token(owner) == token


def stream_reader(cls: type) -> Callable[[Any], Any] | None:
    """Return a function that gets an instance's handle or ``__cuda_stream__`` tuple, if `cls` is a stream."""
    for library in libraries():
        if reader := library.stream_reader(cls):
            return reader
    protocol = getattr(cls, "__cuda_stream__", None)
    if protocol is None:
        return None
    return protocol if callable(protocol) else operator.attrgetter("__cuda_stream__")


def closed_flag(cls: type) -> str | None:
    return next(filter(None, (library.closed_flag(cls) for library in libraries())), None)


def rule_for(cls: type) -> tuple[Rule | None, Library | None]:
    for library in libraries():
        if rule := library.rule(cls):
            return rule, library
    return protocols.rule(cls), None


def on_stream(stream: int) -> ExitStack:
    """Make `stream` the current stream of every library that has one."""
    with ExitStack() as stack:
        for library in libraries():
            if not library.is_on_stream(stream):
                stack.enter_context(library.on_stream(stream))
        return stack.pop_all()
