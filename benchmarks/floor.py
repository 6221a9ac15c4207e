"""The least that a launch can cost: a C loop over cuGraphLaunch."""

from __future__ import annotations

import ctypes
import functools
import subprocess
import tempfile
from typing import Any

from cuda.bindings import driver
from timing import BURST, Case, warmed

SOURCE = """
#include <time.h>
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *);

double per_launch(int (*launch)(void *, void *), void *executable, void *stream, int count, int drop_gil) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int i = 0; i < count; i++) {
        void *state = drop_gil ? PyEval_SaveThread() : 0;
        launch(executable, stream);
        if (drop_gil) PyEval_RestoreThread(state);
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    return ((end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3) / count;
}
"""


@functools.cache
def _per_launch() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/floor.so"]
        subprocess.run(command, input=SOURCE, text=True, check=True)
        function = ctypes.PyDLL(f"{folder}/floor.so").per_launch
    function.restype, function.argtypes = ctypes.c_double, [ctypes.c_void_p] * 3 + [ctypes.c_int] * 2
    return function


def c_loop(executable: Any, stream: Any, drop_gil: bool = False) -> Case:
    launch = driver.cuGetProcAddress(b"cuGraphLaunch", 10000, 1)[1]
    handles = int(executable.handle), int(stream.handle)
    return warmed(lambda: _per_launch()(launch, *handles, BURST, drop_gil))


def c_query(name: str, version: int, handle: int) -> float:
    """Microseconds for a driver call that takes a handle and a place for its answer."""
    function, answer = driver.cuGetProcAddress(name.encode(), version, 1)[1], ctypes.c_uint64()
    return min(_per_launch()(function, handle, ctypes.addressof(answer), 20_000, False) for _ in range(5))
