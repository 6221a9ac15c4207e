"""Recognises calls of compiled code that no adapter knows.

Such code may launch kernels, which a graph repeats, or work on the host, which it does not. Only a capture
can tell the two apart: see features/extensions.py.
"""

from __future__ import annotations

import _ctypes
import gc
import inspect
from types import BuiltinFunctionType, FunctionType, MethodWrapperType, WrapperDescriptorType
from typing import Any, Protocol

from cuda_graphkit.cache.state.origins import Origin, origin_of
from cuda_graphkit.cache.state.rules import CYTHON_FUNCTIONS, is_foreign_class


class ExtensionListener(Protocol):
    """Called around each extension call during a capture. Either method may raise to stop the capture."""

    def before_call(self, name: str, place: str) -> None: ...

    def after_call(self, has_raised: bool) -> None: ...


def is_extension(function: Any) -> bool:
    cls = type(function)
    if issubclass(cls, type):
        return is_foreign_class(function)
    if cls is WrapperDescriptorType or cls is MethodWrapperType:
        return is_foreign_class(function.__objclass__)
    if issubclass(cls, BuiltinFunctionType) or cls.__name__ in CYTHON_FUNCTIONS:
        if isinstance(function.__module__, str):
            return origin_of(function.__module__) is Origin.USER
        # `__self__` hides the class of a static method. OpenCV's functions have no owner at all.
        owner = next(iter(gc.get_referents(function)), None)
        return owner is None or is_foreign_class(owner if isinstance(owner, type) else type(owner))
    if issubclass(cls, _ctypes.CFuncPtr):
        return True
    return is_foreign_class(cls) and type(inspect.getattr_static(cls, "__call__", None)) is not FunctionType


def name_of_extension(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))
