"""Runs a function that reads some state, and changes that state between two of its calls."""

import decimal
import sys
import time
from functools import partial

import numpy as np
import pytest
from kernels import Vector, add
from support import against_eager, replays


class Cases(dict):
    """A decorator that collects makers for `changing` by name."""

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
        np.printoptions(),
        np.errstate(divide="ignore"),
    ):
        limit, x, (read, change), seen = sys.getrecursionlimit(), Vector([0]), make(patch), []
        step = wrap(lambda: add(x, read(), stream))
        for call in range(11):
            (change if call == 5 else step)()
            seen += x.read()
    sys.setrecursionlimit(limit)
    time.tzset()
    assert seen[1] - seen[0] != seen[-1] - seen[-2]
    return seen


def assert_replays_on_both_sides(make, stream):
    cached, texts = against_eager(partial(changing, make, stream), stream=stream)
    assert texts == [] and cached.stats.captures == 2 and replays(cached) >= 4


def assert_runs_eagerly_and_says_so(make, stream):
    cached, texts = against_eager(partial(changing, make, stream), stream=stream)
    assert replays(cached) == 0 and "reaches outside the call" in texts[0]
