"""Equal numbers, strings and tuples, to code that compares them with `is`."""

import operator
from functools import partial

import pytest
from changes import Plain, assert_replays_on_both_sides
from hypothesis import given
from hypothesis import strategies as st
from kernels import Vector, add
from support import against_eager, replays

MAKERS = {
    "tuples": lambda: tuple([1, 2]),
    "strings": lambda: " ".join("ab"),
    "floats": lambda: float("0.5"),
    "integers": lambda: int("1000"),
}


def remembering(state, one, other):
    is_same, state.last = one is state.last, other
    return is_same


COMPARISONS = {
    "arguments": lambda state, one, other: one is other,
    "operator.is_": lambda state, one, other: operator.is_(one, other),
    "an attribute": lambda state, one, other: one is state.last,
    "an item of a tuple": lambda state, one, other: one is state.pair[1],
    "what the last call stored": remembering,
}


@given(
    st.sampled_from(sorted(MAKERS)),
    st.sampled_from(sorted(COMPARISONS)),
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(1, 4)), min_size=2, max_size=6),
)
def test_which_of_them_are_one_object_counts(stream, kind, comparison, calls):
    def program(wrap):
        x, state, values, seen = Vector([0]), Plain(), [MAKERS[kind]() for _ in range(3)], []
        state.last, state.pair = values[0], (0, values[1])
        step = wrap(lambda one, other: add(x, 1 + compare(state, one, other), stream))
        for one, other, repeats in calls:
            seen += [(step(values[one], values[other]), x.read()) for _ in range(repeats)]
        return seen

    compare = COMPARISONS[comparison]
    against_eager(program, stream=stream)


@pytest.mark.parametrize("kind", MAKERS)
def test_new_ones_replay_while_they_are_shared_in_the_same_way(stream, kind):
    def program(wrap):
        x, make = Vector([0]), MAKERS[kind]
        step = wrap(lambda one, other: add(x, 1 + (one is other), stream))
        apart = [(step(make(), make()), x.read()) for _ in range(6)]
        return apart, [(step(*[make()] * 2), x.read()) for _ in range(6)]

    cached, texts = against_eager(program, stream=stream)
    assert texts == [] and cached.stats.captures == 2 and replays(cached) == 8
    assert "`is` could tell" in cached.explain()


def test_a_list_finds_a_nan_only_as_the_same_object(stream):
    def make(patch):
        missing, values = float("nan"), [float("nan")]
        return lambda: 1 + (missing in values), partial(values.__setitem__, 0, missing)

    assert_replays_on_both_sides(make, stream)
