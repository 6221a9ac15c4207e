"""The least that a launch can cost: a C loop over cuGraphLaunch."""

from __future__ import annotations

import ctypes
import functools
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from cuda.bindings import driver
from timing import BURST, Case, warmed


@functools.cache
def _per_launch() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        options = ["-O2", "-shared", "-fPIC", "-I", sysconfig.get_path("include")]
        subprocess.run(["cc", *options, Path(__file__).with_suffix(".c"), "-o", f"{folder}/c.so"], check=True)
        function = ctypes.PyDLL(f"{folder}/c.so").per_launch
    function.restype = ctypes.c_double
    return function


def driver_function(name: str, version: int) -> int:
    return int(driver.cuGetProcAddress(name.encode(), version, 1)[1])


def c_loop(executable: Any, stream: Any, drop_gil: bool = False) -> Case:
    addresses = driver_function("cuGraphLaunch", 10000), int(executable.handle), int(stream.handle)
    return warmed(functools.partial(_per_launch(), *map(ctypes.c_void_p, addresses), BURST, drop_gil))
