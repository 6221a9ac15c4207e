"""The assignments that a replay stores.

Line 5 of the contract: A replay repeats the call's own assignments. What other threads and signal handlers
do is never undone or repeated.
"""

import json
import tempfile
import types

import numpy as np
import pytest
from kernels import Vector, add
from support import (
    against_eager,
    filled,
    first,
    plus_one,
    replays,
)

import cuda_graphkit as gk


@pytest.mark.parametrize("options", [{}, {"check": "graph"}, {"audit": 2}])
@pytest.mark.parametrize("synchronises", [False, True])
def test_a_stored_array_is_computed_once_and_never_overwritten(stream, options, synchronises):
    def program(wrap):
        state, kept = types.SimpleNamespace(u=filled(stream, 0)), []

        @wrap
        def step():
            state.u = plus_one(state.u, stream)
            if synchronises:
                stream.sync()

        for _ in range(8):
            step()
            kept.append(state.u)
        return [first(each) for each in kept]

    cached, _ = against_eager(program, stream=stream, **options)
    assert cached.stats.eager == (8 if synchronises else 1)


def test_swapped_buffers_replay(stream):
    def program(wrap):
        pair = [Vector([0]), Vector([100])]

        @wrap
        def step():
            add(pair[0], 1, stream)
            pair.reverse()

        return [step() or [each.read() for each in pair] for _ in range(12)]

    assert replays(against_eager(program, stream=stream)[0]) >= 6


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


@pytest.mark.parametrize("module", [tempfile, np], ids=["standard", "library"])
@pytest.mark.parametrize("mark", [1, json], ids=["a number", "a module"])
def test_an_assignment_in_a_librarys_namespace_is_stored(stream, monkeypatch, module, mark):
    monkeypatch.setattr(module, "a_mark", 0, raising=False)

    def program(wrap):
        def step():
            module.a_mark = mark
            add(x, 1, stream)

        x, step = Vector([0]), wrap(step)
        return [(setattr(module, "a_mark", 0), step(), module.a_mark, x.read()) for _ in range(6)]

    cached, texts = against_eager(program, stream=stream)
    assert texts == [] and replays(cached) == 4
