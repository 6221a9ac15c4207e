"""Calls whose state moves on at every call, such as counters, iterators and random numbers.

Line 1 of the contract: A graphed call returns what the eager call would, bit for bit, and leaves the same
device memory and Python objects. Otherwise it runs eagerly, and says why.
"""

import collections
import hashlib
import io
import itertools
import random
import types

import numpy as np
import pytest
from kernels import Vector, add
from support import (
    against_eager,
    line_of,
    replays,
)

import cuda_graphkit as gk

calls = 0


def counter():
    state = types.SimpleNamespace(count=0)

    def draw():
        state.count += 1
        return state.count

    return draw


def global_counter():
    globals()["calls"] = 0

    def draw():
        global calls
        calls += 1
        return calls

    return draw


def growing_list():
    history = []
    return lambda: history.append(None) or len(history)


def drawing(source, draw=next):
    return lambda: draw(source)


def seeded(module, draw):
    module.seed(0)
    return lambda: draw()


SOURCES = {
    "counter": counter,
    "global counter": global_counter,
    "growing list": growing_list,
    "count": lambda: drawing(itertools.count()),
    "cycle": lambda: drawing(itertools.cycle([1, 2, 3])),
    "list iterator": lambda: drawing(iter(list(range(99)))),
    "generator": lambda: drawing(each for each in range(99)),
    "zip": lambda: drawing(zip(range(99), range(99), strict=True), lambda each: next(each)[0]),
    "map": lambda: drawing(map(abs, range(99))),
    "deque": lambda: drawing(collections.deque(range(99)), collections.deque.popleft),
    "text buffer": lambda: drawing(io.StringIO("1234567890" * 9), lambda each: int(each.read(1))),
    "host array": lambda: drawing(np.zeros(1), lambda each: np.add(each, 1, out=each)[0]),
    "random": lambda: seeded(random, random.random),
    "own Random": lambda: drawing(random.Random(0), lambda each: each.randrange(99)),
    "numpy": lambda: seeded(np.random, np.random.rand),
    "numpy Generator": lambda: drawing(np.random.default_rng(0), lambda each: each.random()),
}


@pytest.mark.parametrize("check", ["arguments", "graph"])
@pytest.mark.parametrize("synchronises", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_state_that_moves_on(stream, source, synchronises, check):
    def program(wrap):
        draw, x = SOURCES[source](), Vector([0])

        @wrap
        def step():
            add(x, draw(), stream)
            if synchronises:
                stream.sync()

        return [step() or x.read() for _ in range(12)], draw()

    cached, warned = against_eager(program, stream=stream, check=check)
    assert replays(cached) == 0 and (warned or check == "graph")


@pytest.mark.parametrize("module", [random, np.random])
def test_reseeding_inside(stream, module):
    def program(wrap):
        x = Vector([0])
        step = wrap(lambda: (module.seed(3), add(x, 1, stream)))
        return [(step(), module.random()) for _ in range(8)], x.read()

    against_eager(program, stream=stream)


@pytest.mark.parametrize("is_kept", [False, True])
def test_an_object_of_the_standard_library_that_hides_its_state(stream, is_kept):
    def program(wrap):
        x, checksum = Vector([0]), hashlib.sha256()
        step = wrap(lambda: add(x, (checksum if is_kept else hashlib.sha256()).digest()[0], stream))
        for _ in range(2):
            for _ in range(4):
                step()
            checksum.update(b"more")
        return x.read()

    cached, _ = against_eager(program, stream=stream)
    assert bool(replays(cached)) != is_kept


def test_a_refusal_names_the_line_the_state_and_the_remedy(stream):
    class Trainer:
        steps = 0

        def step(self, x):
            add(x, 1, stream)
            self.steps += 1

    cached, x = gk.graphed(Trainer().step, stream=stream), Vector([0])
    with pytest.warns(gk.EagerFallbackWarning) as caught:
        for _ in range(1000):
            cached(x)
    (message,) = [str(each.message) for each in caught]
    assert line_of(Trainer.step, "+= 1") in message and "self.steps" in message and "`ignore=`" in message
    assert cached.explain().startswith(f"runs eagerly: {line_of(Trainer.step, '+= 1')}")
