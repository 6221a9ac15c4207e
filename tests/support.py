"""Helpers that several test files use."""

import ctypes
import gc
import os
import subprocess
import sys
import textwrap

from backend import ROOT
from cuda.bindings import driver
from kernels import Vector, add, checked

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


def chain(stream, x, *amounts):
    with gk.capture(stream) as graph:
        for amount in amounts:
            add(x, amount, stream)
    return graph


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
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}


def run_python(*args, env=None, code=None):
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

    if "FAKECUDA_VERSION" in os.environ:
        pytest.skip(f"{name} needs a GPU", allow_module_level=True)
    return pytest.importorskip(name)
