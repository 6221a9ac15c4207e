"""The least that a launch can cost: a C loop over cuGraphLaunch, or a C function that Python calls."""

from __future__ import annotations

import ctypes
import functools
import struct
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import driver
from timing import BURST, Case, warmed

DESCRIPTOR_GET_SLOT = 54


class Step(NamedTuple):
    """A C call to make before the launch. The caller keeps alive whatever its arguments point to."""

    function: int
    first: int = 0
    second: int = 0
    third: int = 0
    returns_object: bool = False


@functools.cache
def _library() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        options = ["-O2", "-shared", "-fPIC", "-I", sysconfig.get_path("include")]
        subprocess.run(["cc", *options, Path(__file__).with_suffix(".c"), "-o", f"{folder}/c.so"], check=True)
        library = ctypes.PyDLL(f"{folder}/c.so")
    library.per_launch.restype, library.as_function.restype = ctypes.c_double, ctypes.py_object
    return library


def driver_function(name: str, version: int) -> int:
    return int(driver.cuGetProcAddress(name.encode(), version, 1)[1])


def _python_function(name: str) -> int:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


def calling(function: Callable[..., object], arguments: tuple[object, ...] = ()) -> Step:
    return Step(_python_function("PyObject_Call"), id(function), id(arguments), returns_object=True)


def reading(instance: object, name: str) -> Step:
    """Straight through the attribute's descriptor, if it has one, so that no look-up is timed."""
    if not hasattr(type(instance), name):
        return Step(_python_function("PyObject_GetAttr"), id(instance), id(name), returns_object=True)
    descriptor, get_slot = getattr(type(instance), name), ctypes.pythonapi.PyType_GetSlot
    get_slot.restype = ctypes.c_void_p
    getter = get_slot(ctypes.py_object(type(descriptor)), DESCRIPTOR_GET_SLOT)
    return Step(getter, id(descriptor), id(instance), id(type(instance)), returns_object=True)


def _packed(executable: Any, stream: Any, steps: Sequence[Step] = ()) -> bytes:
    head = driver_function("cuGraphLaunch", 10000), int(executable.handle), int(stream.handle), len(steps)
    return b"".join(struct.pack(f"{len(words)}Q", *words) for words in (head, *steps))


def c_loop(executable: Any, stream: Any, drop_gil: bool = False) -> Case:
    work = _packed(executable, stream)
    return warmed(lambda: _library().per_launch(work, BURST, drop_gil))


def c_function(executable: Any, stream: Any, steps: Sequence[Step]) -> Callable[..., None]:
    """Ignores its arguments, takes the steps, and launches without the GIL."""
    return _library().as_function(ctypes.py_object(_packed(executable, stream, steps)))
