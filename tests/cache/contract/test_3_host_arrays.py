"""Host arrays, which are compared if the call reads them and copied if it only uploads them.

Line 3 of the contract: Arrays are checked by shape, strides, dtype and device. Numbers, strings and tuples
are checked by value. Other objects are checked by type, contents and aliasing.
"""

import ctypes
import hashlib

import numpy as np
import pytest
from cuda.bindings import driver
from kernels import Vector, checked, enqueue, scale
from support import (
    against_eager,
    bump,
    filled,
    first,
    replays,
    upload,
    values_of,
    vectors,
)

import cuda_graphkit as gk
from cuda_graphkit.cache.capture import input_analysis


def test_a_large_host_array_runs_eagerly_and_says_why(stream):
    (out, x), table = vectors(), np.zeros(100_000)
    cached = gk.graphed(lambda stream: scale(out, x, table[0], stream), stream=stream)
    with pytest.warns(gk.EagerFallbackWarning, match="host array of 800000 bytes"):
        for table[0] in (1, 1, 1, 2):
            cached()
    assert out.read()[0] == 6


def test_a_copy_from_a_host_temporary_is_not_replayed(stream):
    def upload(x, stream):
        host = np.ones(1, np.float32)
        checked(driver.cuMemcpyAsync(x.address, host.ctypes.data, 4, stream.handle))

    cached, x = gk.graphed(upload, stream=stream), Vector([0])
    with pytest.warns(gk.EagerFallbackWarning, match="host memory"):
        for _ in range(4):
            x.write([0])
            cached(x)
            assert x.read() == [1]


@pytest.mark.parametrize("check", ["arguments", "graph"])
@pytest.mark.parametrize("writes", [False, True])
def test_a_host_buffer_that_is_filled_copied_and_put_back(stream, check, writes):
    def program(wrap):
        host, out = (ctypes.c_float * 1)(1), Vector([0])

        def upload():
            checked(driver.cuMemcpyAsync(out.address, ctypes.addressof(host), 4, stream.handle))

        def borrow_and_upload():
            host[0] = 5
            upload()
            host[0] = 1

        cached = wrap(borrow_and_upload if writes else upload, stream=stream)
        return [(cached(), out.read()) for _ in range(5)]

    cached, _ = against_eager(program, check=check)
    assert (cached.stats.captures > 0) != writes


@pytest.mark.parametrize("size", [16, 1 << 18])
def test_a_host_array_that_is_only_uploaded_gets_a_static_input(stream, size):
    cached, out = gk.graphed(upload, stream=stream), filled(stream, 0, count=size)
    for value in range(6):
        cached(out, np.full(size, value, np.float32))
        assert set(values_of(out)) == {value}
    assert (cached.stats.captures, replays(cached)) == (1, 4)


@pytest.mark.parametrize("size", [16, 1 << 20])
def test_a_host_array_that_is_also_read_is_compared(stream, size):
    def program(wrap):
        def step(out, host, stream):
            upload(out, host[:16], stream)
            bump(out, stream, host[-1])

        step, out = wrap(step), filled(stream, 0)
        inputs = [np.full(size, value, np.float32) for value in (1, 2, 3, 3, 3, 3, 4)]
        return [step(out, host, stream=stream) or first(out) for host in inputs]

    cached, warned = against_eager(program)
    assert replays(cached) == 2 if size == 16 else "`host` is a host array of 4194304 bytes" in warned[0]


READERS = {
    "an index": lambda host: float(host[-1]),
    "a reduction": lambda host: float(host.max()),
    "a buffer": lambda host: memoryview(host)[0],
    "a view": lambda host: float(np.asarray(host).view(np.int32)[3] % 5),
    "compiled code": lambda host: hashlib.md5(host).digest()[0],
}


@pytest.mark.filterwarnings("ignore::cuda_graphkit.errors.EagerFallbackWarning")
@pytest.mark.parametrize("can_track", [True, False])
@pytest.mark.parametrize("reader", READERS)
def test_any_read_of_a_host_array_is_noticed(monkeypatch, stream, reader, can_track):
    monkeypatch.setattr(input_analysis, "is_tracking_available", lambda: can_track)
    read = READERS[reader]

    def program(wrap):
        step = wrap(lambda out, host, stream: (upload(out, host, stream), bump(out, stream, read(host)))[0])
        out, inputs = filled(stream, 0), [np.full(16, value, "f") for value in (1, 1, 1, 2.5, 3.3, 1, 4.7)]
        return [step(out, host, stream=stream) or first(out) for host in inputs]

    against_eager(program)


def test_host_arrays_too_large_to_duplicate_run_eagerly(monkeypatch, stream):
    monkeypatch.setattr(input_analysis, "MOST_DUPLICATED_BYTES", 1 << 19)
    cached, out = gk.graphed(upload, stream=stream), filled(stream, 0)
    with pytest.warns(gk.EagerFallbackWarning, match="`host` is a host array of 1048576 bytes"):
        assert [cached(out, np.full(1 << 18, value, "f")) or first(out) for value in range(4)] == [0, 1, 2, 3]


def test_an_upload_from_pinned_memory_behind_a_pending_download(stream):
    address = checked(driver.cuMemAllocHost(64))
    pinned = np.ctypeslib.as_array((ctypes.c_float * 16).from_address(address))
    cached = gk.graphed(
        lambda out, host, stream: upload(out, host, stream) or bump(out, stream), stream=stream
    )
    outs, pinned[:] = [filled(stream, 0) for _ in range(8)], 0
    for out in outs:
        cached(out, pinned)
        enqueue("spin", stream, np.int64(2 * 10**7))
        checked(driver.cuMemcpyAsync(address, out.handle, 64, stream.handle))
    assert list(map(first, outs)) == list(range(1, 9)) and replays(cached) == 6
    checked(driver.cuMemFreeHost(address))


def test_a_staging_buffer_that_ends_as_it_began(stream):
    def program(wrap):
        host, outs = np.zeros(16, np.float32), [filled(stream, 0), filled(stream, 0)]

        def step(stream):
            for value, out in enumerate(outs, 1):
                host[:] = value
                upload(out, host, stream)

        step = wrap(step)
        return [step(stream=stream) or list(map(first, outs)) for _ in range(8)]

    cached, warned = against_eager(program)
    assert replays(cached) == 0 and "it changes `host`" in warned[0]


def test_a_large_host_array_that_is_changed(stream):
    def program(wrap):
        def step(out, host, stream):
            host[-1] += 1
            upload(out, host[-16:], stream)

        step, out, host = wrap(step), filled(stream, 0), np.zeros(1 << 20, np.float32)
        return [step(out, host, stream=stream) or values_of(out)[-1] for _ in range(6)], host[-1]

    assert replays(against_eager(program)[0]) == 0
