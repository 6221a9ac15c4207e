"""Equal numbers, strings and tuples, where `is` could tell them apart: inside a call, or after it."""

import operator
from functools import partial

import pytest
from changes import Plain, assert_replays_on_both_sides
from hypothesis import given
from hypothesis import strategies as st
from kernels import Vector, add
from support import against_eager, replays

import cuda_graphkit as gk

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


@gk.eager
def marked(value):
    return value


def storing(state, one, other):
    state.last = other


# None of these uses `is`, so new equal values go on replaying.
HANDING_ON = {
    "an argument": lambda state, one, other: other,
    "both": lambda state, one, other: (other, one),
    "in new containers": lambda state, one, other: [{"a": ((one, 0), 1)}, {other: None}],
    "an attribute": lambda state, one, other: state.last,
    "a list's item": lambda state, one, other: state.items[0],
    "a tuple's item": lambda state, one, other: state.pair[1][0],
    "a set's member": lambda state, one, other: [*state.members],
    "a key": lambda state, one, other: [*state.table],
    "stored": storing,
    "stored in a new tuple": lambda state, one, other: setattr(state, "pair", (0, (other,))),
    "stored in a list": lambda state, one, other: state.items.__setitem__(0, one),
    "stored as a key": lambda state, one, other: (state.table.clear(), state.table.update({one: 0})),
    "through a marked function": lambda state, one, other: [marked(other), one],
}


def warm_ups(way):
    """A second one shows that a marked function's value stays the same."""
    return 1 + ("marked" in way)


def fill(state, value):
    state.last, state.items, state.pair = value, [value], (0, (value,))
    state.members, state.table = frozenset([value]), {value: 0}


def positions(value, among):
    """`value`, with each of the objects in `among` replaced by its position there."""
    found = [at for at, each in enumerate(among) if each is value]
    if isinstance(value, dict):
        value = [*value.items()]
    if found or not isinstance(value, list | tuple | frozenset):
        return found or value
    return [positions(each, among) for each in value]


def handing_on(stream, way, values, calls, wrap):
    x, state, seen, hand_on = Vector([0]), Plain(), [], HANDING_ON[way]
    step = wrap(lambda one, other: (add(x, 1, stream), hand_on(state, one, other))[1])
    for held, one, other in calls:
        fill(state, values[held])
        result = step(values[one], values[other])
        seen.append(positions([result, vars(state)], values))
    return seen, x.read()


@pytest.mark.parametrize("way", HANDING_ON)
@pytest.mark.parametrize("kind", MAKERS)
def test_a_replay_hands_on_the_object_of_its_own_call(stream, kind, way):
    values, calls = [MAKERS[kind]() for _ in range(24)], [range(at, at + 3) for at in range(0, 24, 3)]
    cached, texts = against_eager(partial(handing_on, stream, way, values, calls), stream=stream)
    assert texts == [] and cached.stats.captures == 1 and replays(cached) == 7 - warm_ups(way)


@pytest.mark.parametrize("way", HANDING_ON)
def test_one_object_in_several_places_hides_where_it_came_from(stream, way):
    values = [MAKERS["strings"]() for _ in range(3)]
    calls = [(0, 0, 0)] * 4 + [(1, 1, 1)] * 2 + [(0, 1, 2)] * 4
    cached, texts = against_eager(partial(handing_on, stream, way, values, calls), stream=stream)
    assert texts == [] and cached.stats.captures == 2 and replays(cached) == 8 - 2 * warm_ups(way)


@given(
    st.sampled_from(sorted(MAKERS)),
    st.sampled_from(sorted(HANDING_ON)),
    st.lists(st.tuples(st.tuples(*[st.integers(0, 2)] * 3), st.integers(1, 4)), min_size=2, max_size=6),
)
def test_they_are_handed_on_however_they_are_shared(stream, kind, way, runs):
    values = [MAKERS[kind]() for _ in range(3)]
    calls = [call for call, repeats in runs for _ in range(repeats)]
    against_eager(partial(handing_on, stream, way, values, calls), stream=stream)


def test_an_argument_that_a_marked_function_returns_is_still_itself(stream):
    def program(wrap):
        x = Vector([0])
        step = wrap(lambda value: add(x, 1 + (marked(value) is value), stream))
        return [(step(MAKERS["strings"]()), x.read()) for _ in range(7)]

    cached, texts = against_eager(program, stream=stream)
    assert texts == [] and replays(cached) == 4


def test_what_a_marked_function_makes_is_handed_on(stream):
    def program(wrap):
        x, made = Vector([0]), []
        make = gk.eager(lambda: (made.append(MAKERS["strings"]()), made[-1])[1])
        step = wrap(lambda: (value := make(), add(x, len(value), stream)))
        return [step()[0] is made[-1] for _ in range(7)]

    cached, texts = against_eager(program, stream=stream)
    assert texts == [] and replays(cached) == 4


def test_a_marked_function_may_store_an_equal_value_over_one_that_is_handed_on(stream):
    def program(wrap):
        x, state, seen = Vector([0]), Plain(), []
        store = gk.eager(lambda: setattr(state, "last", MAKERS["strings"]()))
        step = wrap(lambda value: (add(x, 1, stream), state.last, store(), value)[1])
        for _ in range(6):
            state.last = value = MAKERS["strings"]()
            seen.append((step(value) is value, state.last is value))
        return seen

    cached, texts = against_eager(program, stream=stream)
    assert texts == [] and replays(cached) == 4


@pytest.mark.parametrize("other", ["an argument", "another marked function's"])
@pytest.mark.parametrize("parting", [2, 3, 4, 6])
def test_what_a_marked_function_returns_may_stop_being_an_object_that_the_call_has(stream, other, parting):
    def program(wrap):
        x, shared, latest, seen = Vector([0]), MAKERS["strings"](), [], []
        first, second = gk.eager(lambda: shared), gk.eager(lambda: latest[-1])

        def work(value):
            one, two = value if other == "an argument" else first(), second()
            return add(x, len(one + two), stream), one, two

        step = wrap(work)
        for call in range(12):
            latest.append(shared if call < parting else MAKERS["strings"]())
            _, one, two = step(shared if other == "an argument" else None)
            seen.append((one is shared, two is latest[-1]))
        return seen, x.read()

    cached, _ = against_eager(program, stream=stream)
    assert replays(cached)


RETURNING = {
    "alone": (lambda value: value, lambda result: result),
    "in a tuple": (lambda value: (0, value, value), lambda result: result[2]),
    "in a list": (lambda value: [value], lambda result: result[0]),
}


def comparing_a_result(stream, kind, form, is_shared, wrap):
    """`is_shared(call)` says whether the marked function returns the argument, or only its equal."""
    x, shared, latest, (pack, unpack) = Vector([0]), MAKERS[kind](), [], RETURNING[form]
    fetch = gk.eager(lambda: pack(latest[-1]))
    step = wrap(lambda value: add(x, 1 + (unpack(fetch()) is value), stream))
    for call in range(8):
        latest.append(shared if is_shared(call) else MAKERS[kind]())
        step(shared)
    return x.read()


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("form", RETURNING)
@pytest.mark.parametrize("is_shared", [True, False])
def test_is_on_what_a_marked_function_returns_replays(stream, kind, form, is_shared):
    program = partial(comparing_a_result, stream, kind, form, lambda call: is_shared)
    cached, texts = against_eager(program, stream=stream)
    assert texts == [] and replays(cached) == 5


@pytest.mark.parametrize("form", RETURNING)
@pytest.mark.parametrize("is_shared_at_first", [True, False])
def test_a_replay_stops_where_is_would_have_another_answer(stream, form, is_shared_at_first):
    wrap = partial(gk.graphed, stream=stream)
    with pytest.raises(gk.CaptureError, match="an equal value in another object"):
        comparing_a_result(stream, "strings", form, lambda call: (call < 5) == is_shared_at_first, wrap)


def test_is_on_a_returned_value_that_is_new_in_the_state_each_time_runs_eagerly(stream):
    def program(wrap):
        x, state = Vector([0]), Plain()
        fetch = gk.eager(lambda: state.last)
        step = wrap(lambda: add(x, 1 + (fetch() is state.last), stream))
        for _ in range(8):
            state.last = MAKERS["strings"]()
            step()
        return x.read()

    cached, texts = against_eager(program, stream=stream)
    assert replays(cached) == 0 and "in another object each time" in texts[0]


def test_a_call_that_returns_what_a_marked_function_has_stored_over_an_equal_value_runs_eagerly(stream):
    def program(wrap):
        x, state = Vector([0]), Plain()
        state.last = MAKERS["strings"]()
        store = gk.eager(lambda: setattr(state, "last", MAKERS["strings"]()))
        step = wrap(lambda: (add(x, 1, stream), store(), state.last)[2])
        return [step() is state.last for _ in range(8)]

    cached, texts = against_eager(program, stream=stream)
    assert replays(cached) == 0 and "a marked function has just stored" in texts[0]
