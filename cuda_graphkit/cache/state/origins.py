"""Whose code is this: the user's, which is looked into, or a library's, which is trusted?"""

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
    """Installed packages count as the user's: only an adapter can vouch for one."""

    USER = auto()
    STANDARD = auto()
    LIBRARY = auto()
    OURS = auto()


def package_of(module: object) -> str:
    """`cuda` is a namespace that several projects share."""
    parts = module.split(".", 2) if isinstance(module, str) else [""]
    return "cuda.core" if parts[:2] == ["cuda", "core"] else parts[0]


@functools.cache
def _is_standard(package: str) -> bool:
    if package not in sys.stdlib_module_names:
        return package in LIKE_STANDARD
    # A user's own file can take the name of a standard module.
    file = getattr(sys.modules.get(package), "__file__", None) or STANDARD_FOLDER
    return file.startswith(STANDARD_FOLDER)


_settled: dict[str, Origin] = {}  # not the user's, since an adapter may yet be loaded for one of those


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
    """Whether the user's code called this, directly or through the standard library."""
    while frame is not None and (origin := origin_of_namespace(frame.f_globals)) is Origin.STANDARD:
        frame = frame.f_back
    return frame is not None and origin is not Origin.LIBRARY and origin is not Origin.OURS


def place(file: str, line: int | None) -> str:
    return f"{os.path.basename(file)}:{line}"


def place_of_definition(function: Any) -> str:
    """For a library's function, which the user would not edit, the place of the call."""
    code = definition_of(function)
    if code is not None and code.co_filename.startswith(INSTALLED_FOLDERS):
        return users_place(traceback.walk_stack(None))
    return (
        "" if code is None or code.co_filename == "<string>" else place(code.co_filename, code.co_firstlineno)
    )


def users_place(frames: Iterable[tuple[FrameType, int | None]]) -> str:
    """The line that the user would look at, among frames that are listed from the innermost."""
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
    """A class can be said to come from the module that made it, such as `abc` or `types`."""
    home = sys.modules.get(cls.__module__)
    return "." not in cls.__qualname__ and (home is None or vars(home).get(cls.__name__) is not cls)


def module_of(value: Any) -> object:
    """The name of the module that defines a module, a class, a function, or else the object's class."""
    if issubclass(type(value), ModuleType):
        return own_dict(value).get("__name__")
    if type(value) is FunctionType:
        return value.__globals__.get("__name__")
    is_compiled = type(value) is BuiltinFunctionType or "cython_function" in type(value).__name__
    return (value if is_compiled or issubclass(type(value), type) else type(value)).__module__
