"""Changes to the graphed function's own arguments, closure, globals, defaults and `self`.

Line 2 of the contract: Before a replay we check the arguments, and all that the code which ran can reach
from them, its closures and its globals.
"""

import collections
import dataclasses
import functools

import numpy as np
import pytest
from kernels import scale
from support import until_replayed, vectors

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


def test_a_changed_global(stream):
    (out, x), cached = (
        vectors(),
        gk.graphed(lambda out, x, stream: scale(out, x, FACTOR, stream), stream=stream),
    )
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
