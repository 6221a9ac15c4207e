"""Extensions that launch nothing, which run once in every call.

Line 6 of the contract: A call is not replayed whole if it prints, sleeps, takes a lock, reads a clock or a
file, or calls compiled code that we do not know and that launches nothing.
"""

import ctypes
from functools import partial

import numpy as np
import pytest
from building import load_extension
from kernels import Vector, add, scale
from support import (
    against_eager,
    filled,
    first,
    replays,
)

CALLS = range(8)


DRAWS = {
    "a function": lambda ext: ext.draw,
    "a function without a module": lambda ext: ext.unowned_draw,
    "a partial": lambda ext: partial(ext.draw),
    "a bound method": lambda ext: ext.Reader().draw,
    "a method": lambda ext: partial(lambda reader: reader.draw(), ext.Reader()),
    "an instance": lambda ext: ext.Reader(),
    "ctypes": lambda ext: ctypes.CDLL(ext.__file__).draw_for_ctypes,
}


@pytest.mark.parametrize("synchronises", [False, True])
@pytest.mark.parametrize("way", DRAWS)
def test_code_that_launches_nothing_runs_once_in_every_call(stream, way, synchronises):
    def program(wrap):
        draw, x = DRAWS[way](load_extension()), Vector([1])

        @wrap
        def step():
            scale(x, x, 2, stream)
            add(x, draw(), stream)
            if synchronises:
                stream.sync()

        return [step() or x.read() for _ in CALLS]

    cached, warned = against_eager(program, stream=stream)
    assert replays(cached) == 0 and "adds nothing to the graph" in warned[0]


def test_code_that_launches_nothing_runs_once_among_arrays_that_move(stream):
    def program(wrap):
        def step(x):
            extension.fill(int(x.handle), 1, int(stream.handle))
            extension.fill(int(x.handle), extension.draw(), int(stream.handle))

        extension = load_extension()
        step, inputs = wrap(step, copy_inputs="x"), [filled(stream, 0) for _ in CALLS]
        return [step(x) or first(x) for x in inputs]

    assert replays(against_eager(program, stream=stream)[0]) == 0


def test_buckets_do_not_run_compiled_code_twice_for_a_comparison(stream):
    def program(wrap):
        extension = load_extension()
        step = wrap(lambda x: x + extension.draw(), buckets={"axes": "n", "n": [8]})
        return [step(np.ones(size)).tolist() for size in (5, 3, 3, 3, 2)]

    against_eager(program, stream=stream)
