"""What makes two values the same to a guard.

Line 3 of the contract: Arrays are checked by shape, strides, dtype and device. Numbers, strings and tuples
are checked by value. Other objects are checked by type, contents and aliasing.
"""

import math
import types

import numpy as np
import pytest
from kernels import Vector, add, negate, scale, square, total
from support import (
    replays,
    until_replayed,
    vectors,
)

import cuda_graphkit as gk


def test_one_object_in_two_places_is_not_two_equal_objects(stream):
    x, a, b = Vector([0]), types.SimpleNamespace(), types.SimpleNamespace()
    cached = gk.graphed(lambda first, second: add(x, 1 if first is second else 100, stream), stream=stream)
    for pair in [(a, b)] * 4 + [(a, a)] * 4 + [(a, b), (b, b)]:
        cached(*pair)
    assert x.read() == [505] and replays(cached) >= 5


@pytest.mark.parametrize("part", [slice(96), slice(0, 128, 2), slice(1, 65)])
def test_another_view_of_one_buffer(stream, part):
    cached, out, x = gk.graphed(total), Vector([0]), Vector(range(128))
    for each in (slice(64), part):
        results = until_replayed(
            cached, lambda each=each: cached(out, x[each], stream=stream) or out.read()[0]
        )
        assert results == [sum(range(128)[each])] * 3


def test_scalars_count_by_type_and_bits(stream):
    cached, x = gk.graphed(add, stream=stream), Vector([0])
    values = (1, 1.0, True, np.float32(1), np.int32(1), 0.0, -0.0, math.nan)
    for value in values * 3:
        cached(x, value)
    assert cached.stats.captures == replays(cached) == len(values)


def test_a_new_lambda_on_every_call_replays(stream):
    cache, (out, x) = gk.GraphCache(), vectors()
    for _ in range(5):
        cache.run("k", lambda stream: negate(out, x, stream), stream=stream)
    assert (out.read(), replays(cache)) == ([-3] * 16, 3)


def test_a_function_that_takes_a_collected_ones_address(stream):
    cache, (out, x) = gk.GraphCache(), vectors()
    for name, expected in (("negate", -3), ("square", 9)) * 3:
        function = eval(
            f"lambda out, x, stream: {name}(out, x, stream)", {"negate": negate, "square": square}
        )
        results = until_replayed(
            cache, lambda f=function: cache.run(0, f, out, x, stream=stream) or out.read()[0]
        )
        assert set(results) == {expected}
        del function


@pytest.mark.parametrize("slots", [("factor",), ("factor", "__weakref__")])
def test_an_object_that_takes_a_collected_ones_address(stream, slots):
    opaque, (out, x) = type("Opaque", (), {"__slots__": slots}), vectors()
    cached = gk.graphed(lambda held, stream: scale(out, x, held.factor, stream), stream=stream)
    for factor in range(5):
        held = opaque()
        held.factor = factor
        for _ in range(3):
            cached(held)
            assert out.read()[0] == 3 * factor
        del held
    assert replays(cached) == 5


def test_an_array_that_takes_a_collected_ones_address(stream):
    cached, out = gk.graphed(total, stream=stream), Vector([0])
    for value, size in ((1, 16), (2, 16), (2, 8)):
        x = Vector([value] * size)
        for _ in range(3):
            cached(out, x)
            assert out.read() == [value * size]
        del x
    assert replays(cached) >= 3


def test_an_array_on_another_device(stream):
    from cuda.core import Buffer, MemoryResource

    class Elsewhere(MemoryResource):
        is_device_accessible, is_host_accessible, device_id = True, False, 1

        def deallocate(self, ptr, size, *, stream=None):
            pass

    x = Vector([0])
    remote = Buffer.from_handle(x.address, 4, mr=Elsewhere(), stream=stream)
    cached = gk.graphed(lambda remote, stream: add(x, 1, stream), stream=stream)
    with pytest.warns(gk.EagerFallbackWarning, match="on device 1"):
        for _ in range(3):
            cached(remote)
    assert x.read() == [3]
