"""Runs a function that reads some state, and changes that state between two of its calls."""

import decimal
from functools import partial

import numpy as np
import pytest
from kernels import Vector, add
from support import against_eager, replays


class Cases(dict):
    """A decorator that collects functions by name."""

    def __call__(self, make):
        self[make.__name__] = make
        return make


class Plain:
    """It can be pickled."""

    gain = 1


def changing(make, stream, wrap):
    """`make(patch)` returns a function that reads a number, and one that changes what it will read."""
    with (
        pytest.MonkeyPatch.context() as patch,
        decimal.localcontext(),
        np.errstate(divide="ignore"),
    ):
        x, (read, change), seen = Vector([0]), make(patch), []
        step = wrap(lambda: add(x, read(), stream))
        for call in range(11):
            (change if call == 5 else step)()
            seen += x.read()
    assert seen[1] - seen[0] != seen[-1] - seen[-2]
    return seen


def assert_replays_on_both_sides(make, stream):
    cached, texts = against_eager(partial(changing, make, stream), stream=stream)
    assert texts == [] and cached.stats.captures == 2 and replays(cached) >= 4, (texts, cached.explain())
