"""Helpers that several test files use."""

import contextlib
import ctypes
import gc
import hashlib
import inspect
import os
import subprocess
import sys
import textwrap
import threading
import warnings

import faketorch
import numpy as np
from backend import ROOT
from cuda.bindings import driver
from cuda.core import Buffer, Device
from kernels import Vector, add, checked, enqueue

import cuda_graphkit as gk


def settle():
    """Collect garbage, and release what dropped caches held."""
    gc.collect()
    gk.GraphCache().clear()


def vectors(value=3, size=16):
    return Vector([0] * size), Vector([value] * size)


def replays(cached):
    return cached.stats.checked_replays + cached.stats.bypassed_replays


def until_replayed(cached, call):
    """Call until a replay has taken place, and return every result."""
    before, results = replays(cached), []
    while replays(cached) == before:
        assert len(results) < 6, f"never replayed: {cached.stats}"
        results.append(call())
    return results


@contextlib.contextmanager
def beside(neighbour):
    """Run the block beside a thread that is "idle" or "busy", or with None alone."""

    def work():
        while not over.is_set():
            hashlib.pbkdf2_hmac("sha256", b"a", b"b", 2000)

    over = threading.Event()
    threads = [threading.Thread(target=work if neighbour == "busy" else over.wait)] if neighbour else []
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        over.set()
        for thread in threads:
            thread.join()


def chain(stream, x, *amounts):
    with gk.capture(stream) as graph:
        for amount in amounts:
            add(x, amount, stream)
    return graph


def with_edge_data(name):
    """The driver function of this name that takes edge data. In cuda-bindings 12 it has a suffix."""
    return getattr(driver, f"{name}_v2", None) or getattr(driver, name)


def raw_graph(nodes=1):
    graph = checked(driver.cuGraphCreate(0))
    for _ in range(nodes):
        checked(driver.cuGraphAddEmptyNode(graph, None, 0))
    return graph


def host_callback(stream):
    """Not through cuda-bindings, whose wrapper around a callback lasts for only one run."""
    launch = ctypes.CFUNCTYPE(ctypes.c_int)(driver.cuGetProcAddress(b"cuLaunchHostFunc", 10000, 1)[1])
    assert launch(ctypes.c_void_p(int(stream.handle)), ctypes.CDLL(None).getpid, None) == 0


def child_environment():
    paths = [str(ROOT / "examples"), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    # The threads of NumPy's BLAS spin as they start, which takes a quarter of a short program's CPU time.
    return {"OPENBLAS_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(paths)}


def run_python(*args, env=None, code=None):
    if code and "backward" in code:
        # Recent PyTorch aborts if Python exits while autograd's thread still waits to free the last pass.
        code = textwrap.dedent(code) + "\nimport time; time.sleep(0.2)"
    return subprocess.run(
        [sys.executable, *(["-c", textwrap.dedent(code)] if code else []), *map(str, args)],
        env={**child_environment(), **(env or {})},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=300,
    )


def gpu_library(name):
    """Import an array library, or skip the calling module."""
    import pytest

    if "FAKECUDA_VERSION" in os.environ and not (faketorch.IS_ACTIVE and name in ("torch", "transformers")):
        pytest.skip(f"{name} needs a GPU", allow_module_level=True)
    return pytest.importorskip(name)


def against_eager(program, **options):
    """Run `program(wrap)` plainly and through the cache, and check that it sees the same.

    Returns the last wrapper that it made, and the texts of the warnings.
    """
    if faketorch.IS_ACTIVE and "torch" in program.__globals__:
        from faketorch.oracle import launches_like_eager

        def in_one_step(wrap):
            yield seen.append(program(wrap))

        seen = []
        made, texts = launches_like_eager(in_one_step, **options)
        assert seen[1] == seen[0]
        return made[-1], texts
    made = []

    def wrap(function, **more):
        made.append(gk.graphed(function, **options, **more))
        return made[-1]

    wanted = program(lambda function, **more: function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gk.EagerFallbackWarning)
        assert program(wrap) == wanted
    return made[-1], [str(each.message) for each in caught if each.category is gk.EagerFallbackWarning]


def line_of(function, text):
    """The place of the line in `function` that has `text`, as a refusal names it."""
    lines, first = inspect.getsourcelines(function)
    index = next(index for index, line in enumerate(lines) if text in line)
    return f"{os.path.basename(inspect.getsourcefile(function))}:{first + index}: "


def filled(stream, value, count=16):
    buffer = Device().allocate(4 * count, stream=stream)
    buffer.fill(np.float32(value).tobytes(), stream=stream)
    return buffer


def window_on(buffer, offset, count=16):
    return Buffer.from_handle(int(buffer.handle) + 4 * offset, 4 * count, owner=buffer)


def values_of(buffer):
    host = np.empty(buffer.size // 4, np.float32)
    checked(driver.cuCtxSynchronize())
    checked(driver.cuMemcpyDtoH(host.ctypes.data, buffer.handle, host.nbytes))
    return host.tolist()


def first(buffer):
    return values_of(buffer)[0]


def bump(x, stream, amount=1):
    enqueue("add", stream, x, np.float32(amount), np.int32(16))


def negated(x, stream):
    out = Device().allocate(64, stream=stream)
    enqueue("negate", stream, out, x, np.int32(16))
    return out


def plus_one(buffer, stream):
    out = Device().allocate(buffer.size, stream=stream)
    enqueue("scale", stream, out, buffer, np.float32(1), np.int32(16))
    enqueue("add", stream, out, np.float32(1), np.int32(16))
    return out


def negated_square(x, stream, size=64):
    """The square is kept in a temporary of `size` bytes."""
    scratch = Device().allocate(size, stream=stream)
    enqueue("square", stream, scratch, x, np.int32(16))
    return negated(scratch, stream)


def upload(out, host, stream):
    checked(driver.cuMemcpyAsync(out.handle, host.ctypes.data, out.size, stream.handle))
