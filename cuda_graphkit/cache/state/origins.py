"""Classifies code as the user's, which is guarded in full, or a library's, which is largely trusted."""

from __future__ import annotations

import functools
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit.cache.state._layouts import own_dict
from cuda_graphkit.cache.state.convention import definition_of

STANDARD_FOLDER = sysconfig.get_path("stdlib")
INSTALLED_FOLDERS = (*site.getsitepackages(), site.getusersitepackages())
# Host libraries whose code is followed like the standard library's.
LIKE_STANDARD = frozenset({"numpy", "typing_extensions", "_frozen_importlib", "_frozen_importlib_external"})


class Origin(Enum):
    """The owner of some code. An installed package counts as the user's unless it has an adapter."""

    USER = auto()
    STANDARD = auto()
    LIBRARY = auto()
    OURS = auto()


def package_of(module: object) -> str:
    """Return a module's top-level package. `cuda.core` counts as one, since `cuda` is a shared namespace."""
    parts = module.split(".", 2) if isinstance(module, str) else [""]
    return "cuda.core" if parts[:2] == ["cuda", "core"] else parts[0]


@functools.cache
def _is_standard(package: str) -> bool:
    if package not in sys.stdlib_module_names:
        return package in LIKE_STANDARD
    # A user's own file can take the name of a standard module.
    file = getattr(sys.modules.get(package), "__file__", None) or STANDARD_FOLDER
    return file.startswith(STANDARD_FOLDER)


_settled: dict[str, Origin] = {}  # USER is never cached, since an adapter may be loaded later.


def origin_of(module: object) -> Origin:
    name = module if type(module) is str else ""
    origin = _settled.get(name) or _origin_of_package(package_of(module))
    if name and origin is not Origin.USER:
        _settled[name] = origin
    return origin


def _origin_of_package(package: str) -> Origin:
    if package == "cuda_graphkit":
        return Origin.OURS
    if _is_standard(package):
        return Origin.STANDARD
    return Origin.LIBRARY if any(package in each.packages for each in interop.libraries()) else Origin.USER


def origin_of_namespace(namespace: Mapping[str, Any]) -> Origin:
    return origin_of(namespace.get("__name__"))


def is_on_behalf_of_user(frame: FrameType | None) -> bool:
    """Return whether `frame` is the user's, or was called by the user's through the standard library."""
    while frame is not None and (origin := origin_of_namespace(frame.f_globals)) is Origin.STANDARD:
        frame = frame.f_back
    return frame is not None and origin is not Origin.LIBRARY and origin is not Origin.OURS


def place(file: str, line: int | None) -> str:
    return f"{os.path.basename(file)}:{line}"


def place_of_definition(function: Any) -> str:
    """Return where `function` is defined, or the user's calling line if it is in an installed package."""
    code = definition_of(function)
    if code is not None and code.co_filename.startswith(INSTALLED_FOLDERS):
        return users_place(traceback.walk_stack(None))
    return (
        "" if code is None or code.co_filename == "<string>" else place(code.co_filename, code.co_firstlineno)
    )


def users_place(frames: Iterable[tuple[FrameType, int | None]]) -> str:
    """Return the innermost of the user's lines, preferring uninstalled code. `frames` go outwards."""
    lines = [
        (frame.f_code.co_filename, line)
        for frame, line in frames
        if origin_of_namespace(frame.f_globals) is Origin.USER and frame.f_code.co_filename != "<string>"
    ]
    own = [each for each in lines if not each[0].startswith(INSTALLED_FOLDERS)]
    return place(*(own or lines)[0]) if lines else ""


def is_definition(value: object) -> bool:
    return issubclass(type(value), type | ModuleType)


def was_made_for_user(cls: type) -> bool:
    """Return whether `cls` only carries the name of a module that built it, such as `abc` or `types`."""
    home = sys.modules.get(cls.__module__)
    return "." not in cls.__qualname__ and (home is None or vars(home).get(cls.__name__) is not cls)


def module_of(value: Any) -> object:
    """Return the name of the module that defines `value`, or that defines its class if it is an instance."""
    if issubclass(type(value), ModuleType):
        return own_dict(value).get("__name__")
    if type(value) is FunctionType:
        return value.__globals__.get("__name__")
    is_compiled = type(value) is BuiltinFunctionType or "cython_function" in type(value).__name__
    return (value if is_compiled or issubclass(type(value), type) else type(value)).__module__
