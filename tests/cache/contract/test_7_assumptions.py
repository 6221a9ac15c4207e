"""Calls that replay only because of what we assume.

Line 7 of the contract: We assume that the interpreter and the standard library are not reconfigured, that
an extension which launches kernels launches the same ones for the same arguments, and that memory which is
reached only by its address stays alive.
"""

import ctypes
import weakref

import numpy as np
import pytest
from building import load_extension
from cuda.bindings import driver
from kernels import Vector, checked, enqueue
from support import (
    beside,
    replays,
    settle,
    until_replayed,
)

import cuda_graphkit as gk


def test_buckets_pad_once_an_extension_has_been_seen_to_launch(stream):
    extension = load_extension()
    out, handle = Vector([0]), int(stream.handle)
    cached = gk.graphed(
        lambda x: extension.fill(out.address, 7, handle), stream=stream, buckets={"axes": "n", "n": [8]}
    )
    cached.capture_buckets(np.ones(2))
    before = replays(cached)
    for size in (4, 5, 7):
        cached(np.ones(size))
    assert replays(cached) - before == 3


@pytest.mark.parametrize("neighbour", [None, "idle"])
@pytest.mark.parametrize("is_root", [False, True])
def test_code_that_launches_replays(stream, is_root, neighbour):
    extension = load_extension()
    x, handle = Vector([0]), int(stream.handle)
    cached = gk.graphed(extension.fill if is_root else lambda *args: extension.fill(*args), stream=stream)
    with beside(neighbour):
        seen = [(x.write([0]), cached(x.address, 7, handle), x.read())[2] for _ in range(8)]
    assert seen == [[7]] * 8 and replays(cached) == 6


def test_beside_a_busy_thread_an_extension_replays_with_the_guard_off(stream):
    extension = load_extension()
    x, handle = Vector([0]), int(stream.handle)
    careful, trusting = (
        gk.graphed(lambda: extension.fill(x.address, 7, handle), stream=stream, guard=each)
        for each in (None, False)
    )
    with beside("busy"), pytest.warns(gk.EagerFallbackWarning, match="guard=False"):
        seen = [(x.write([0]), each(), x.read())[2] for _ in range(8) for each in (careful, trusting)]
    assert seen == [[7]] * 16 and (replays(careful), replays(trusting)) == (0, 6)


def test_keep_alive(stream):
    hidden = Vector([0])
    reference, address = weakref.ref(hidden), hidden.address
    step = gk.graphed(
        lambda stream: enqueue("add", stream, address, np.float32(1), np.int32(1)), keep_alive=[hidden]
    )
    del hidden
    until_replayed(step, lambda step=step: step(stream=stream))
    assert reference().read() == [3]
    del step
    settle()
    assert reference() is None


def test_keep_alive_covers_only_what_it_names(stream):
    x, named, other = Vector([0]), np.ones(1, np.float32), []

    def upload(host):
        checked(driver.cuMemcpyAsync(x.address, host.ctypes.data, 4, stream.handle))

    def from_a_temporary():
        upload(np.full(1, 7, np.float32))

    cached = gk.graphed(from_a_temporary, stream=stream, keep_alive=[named])
    with pytest.warns(gk.EagerFallbackWarning, match="host memory that may not outlive the call"):
        for _ in range(4):
            cached()
            other.append(np.zeros(1, np.float32))
            assert x.read() == [7]

    address = ctypes.c_size_t(named.ctypes.data)
    cached = gk.graphed(
        lambda: checked(driver.cuMemcpyAsync(x.address, address.value, 4, stream.handle)),
        stream=stream,
        keep_alive=[named],
    )
    until_replayed(cached, cached)
    assert x.read() == [1]
