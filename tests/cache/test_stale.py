"""Whatever changes between two calls, the second gives the eager result."""

import collections
import dataclasses
import functools
import math
import struct

import numpy as np
import pytest
from cuda.bindings import driver
from kernels import Vector, add, checked, negate, scale, square, total
from support import host_callback, replays, until_replayed, vectors

import cuda_graphkit as gk

FACTOR = 0
Pair = collections.namedtuple("Pair", "name factor")


@dataclasses.dataclass
class Settings:
    factor: float


def follows(cache, out, call, change):
    for factor in (2, 3):
        change(factor)
        assert set(until_replayed(cache, lambda: call() or out.read()[0])) == {3 * factor}


@pytest.mark.parametrize("part", [slice(96), slice(0, 128, 2), slice(1, 65)])
def test_another_view_of_one_buffer(stream, part):
    cached, out, x = gk.graphed(total), Vector([0]), Vector(range(128))
    for each in (slice(64), part):
        results = until_replayed(
            cached, lambda each=each: cached(out, x[each], stream=stream) or out.read()[0]
        )
        assert results == [sum(range(128)[each])] * 3


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda f: f, lambda f: f),
        (float, float),
        (np.float32, float),
        (str, float),
        (complex, lambda c: c.real),
        (lambda f: np.array([f]), lambda a: a[0]),
        (lambda f: [({"f": f},)], lambda nest: nest[0][0]["f"]),
        (lambda f: Pair("p", f), lambda pair: pair.factor),
        (Settings, lambda settings: settings.factor),
        (lambda f: 2**70 + f, lambda big: big - 2**70),
        (lambda f: {f}, max),
    ],
)
def test_a_changed_argument(stream, pack, unpack):
    (out, x), held = vectors(), {}
    cached = gk.graphed(lambda value, stream: scale(out, x, unpack(value), stream))
    follows(
        cached, out, lambda: cached(value=held["value"], stream=stream), lambda f: held.update(value=pack(f))
    )


def test_a_container_or_host_array_changed_in_place(stream):
    out, x = vectors()
    for held in ([0], np.zeros(1), {0: 0}, bytearray(1)):
        cached = gk.graphed(lambda held, stream: scale(out, x, held[0], stream))
        follows(
            cached,
            out,
            functools.partial(cached, held, stream=stream),
            functools.partial(held.__setitem__, 0),
        )


def test_a_changed_closure_variable(stream):
    (out, x), factor = vectors(), 0

    def change(value):
        nonlocal factor
        factor = value

    cached = gk.graphed(lambda stream: scale(out, x, factor, stream), stream=stream)
    follows(cached, out, cached, change)


def scale_by_global(out, x, stream):
    scale(out, x, FACTOR, stream)


@pytest.mark.parametrize(
    "function", [scale_by_global, lambda out, x, stream: scale_by_global(out, x, stream)]
)
def test_a_changed_global(stream, function):
    (out, x), cached = vectors(), gk.graphed(function, stream=stream)
    follows(cached, out, lambda: cached(out, x), lambda factor: globals().update(FACTOR=factor))


def test_a_changed_default(stream):
    def step(out, x, stream, factor=0):
        scale(out, x, factor, stream)

    (out, x), cached = vectors(), gk.graphed(step, stream=stream)
    follows(cached, out, lambda: cached(out, x), lambda factor: setattr(step, "__defaults__", (factor,)))


class Model:
    def __init__(self):
        self.scale = 0

    @property
    def factor(self):
        return self.scale

    def direct(self, out, x, stream):
        scale(out, x, self.scale, stream)

    def __call__(self, out, x, stream):
        scale(out, x, self.factor, stream)

    def indirect(self, out, x, stream):
        self.direct(out, x, stream)


@pytest.mark.parametrize("pick", [lambda m: m.direct, lambda m: m.indirect, lambda m: m, functools.partial])
def test_a_changed_attribute(stream, pick):
    (out, x), cache, model = vectors(), gk.GraphCache(), Model()
    follows(
        cache,
        out,
        lambda: cache.run(0, pick(model), out, x, stream=stream),
        lambda f: setattr(model, "scale", f),
    )


def passing_through(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.mark.parametrize("method", [Model.direct, passing_through(Model.indirect)])
def test_a_changed_attribute_of_an_unbound_methods_object(stream, method):
    (out, x), cached, model = vectors(), gk.graphed(method, stream=stream), Model()
    follows(cached, out, lambda: cached(model, out, x), lambda f: setattr(model, "scale", f))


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


def test_a_function_that_changes_its_own_inputs_does_so_in_a_replay(stream):
    def step(x, log, stream):
        log["calls"] += 1
        add(x, 1, stream)

    cached, x, log = gk.graphed(step, stream=stream), Vector([0]), {}
    for _ in range(4):
        log["calls"] = 0
        cached(x, log)
        assert log["calls"] == 1
    assert (x.read(), replays(cached)) == ([4], 2)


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


class Deep:
    def __init__(self):
        self.state = {"inner": [Settings(0)]}


def test_audit_names_the_node_and_argument_of_an_ignored_counter(stream):
    def step(x, deep, stream):
        add(x, 0, stream)
        add(x, deep.state["inner"][0].factor, stream)

    x, deep = Vector([0]), Deep()
    cached = gk.graphed(step, audit=2, stream=stream, ignore=[deep])
    for _ in range(8):
        cached(x, deep)
    assert (cached.stats.audits, replays(cached)) == (3, 6)
    deep.state["inner"][0].factor = 1
    cached(x, deep)
    with pytest.raises(
        gk.AuditError, match=rf"node 1 \(add\): argument 1 .* {struct.unpack('I', struct.pack('f', 1))[0]:#x}"
    ):
        cached(x, deep)
    cached(x, deep)
    assert x.read() == [1]


def test_audit_catches_a_false_generation(stream):
    cached, (out, x) = gk.graphed(scale, audit=1, stream=stream), vectors()
    for _ in range(4):
        cached(out, x, 2, generation=9)
    assert cached.stats.bypassed_replays == cached.stats.audits == 2
    with pytest.raises(gk.AuditError, match=r"(?s)argument 2.*factor changed from 2 to 3"):
        cached(out, x, 3, generation=9)


def test_audit_says_what_it_could_not_compare(stream):
    def step(x, stream):
        add(x, 1, stream)
        host_callback(stream)

    cached, x = gk.graphed(step, audit=1, stream=stream), Vector([0])
    until_replayed(cached, lambda: cached(x))
    assert "could not look inside nodes of type host" in cached.explain()
