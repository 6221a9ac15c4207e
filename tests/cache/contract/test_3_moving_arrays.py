"""Device arrays at new addresses, which replay through static inputs.

Line 3 of the contract: Arrays are checked by shape, strides, dtype and device. Numbers, strings and tuples
are checked by value. Other objects are checked by type, contents and aliasing.
"""

import collections
import types

import pytest
from support import (
    against_eager,
    bump,
    filled,
    first,
    negated,
    replays,
    values_of,
    window_on,
)

import cuda_graphkit as gk

HOLDERS = {
    "an argument": (lambda x: x, lambda held: held),
    "a tuple in a dict": (lambda x: {"batch": (1, x)}, lambda held: held["batch"][1]),
    "an object": (lambda x: types.SimpleNamespace(items=[x]), lambda held: held.items[0]),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_array_that_never_comes_again(stream, holder):
    pack, unpack = HOLDERS[holder]

    def step(held, stream):
        bump(unpack(held), stream)
        return negated(unpack(held), stream)

    cached, inputs = gk.graphed(step, stream=stream), [filled(stream, value) for value in range(10)]
    packed = list(map(pack, inputs))
    results = list(map(cached, packed))
    assert [first(each) for each in results] == [-value for value in range(1, 11)]
    assert [first(each) for each in inputs] == list(range(1, 11))
    assert all(unpack(held) is x for held, x in zip(packed, inputs, strict=True))
    assert (cached.stats.captures, replays(cached)) == (1, 8)


@pytest.mark.parametrize("count", [4, 5, 8, 60, 110])
def test_more_arrays_than_one_kernel_copies(stream, count):
    cached = gk.graphed(lambda xs, stream: [bump(x, stream) or negated(x, stream) for x in xs], stream=stream)
    batches = [[filled(stream, start + index) for index in range(count)] for start in range(4)]
    for start, (xs, results) in enumerate(zip(batches, list(map(cached, batches)), strict=True)):
        assert (
            list(map(first, xs))
            == [-first(each) for each in results]
            == list(range(start + 1, start + 1 + count))
        )
    assert replays(cached) == 2


def test_state_that_stays_put_is_used_in_place(stream):
    weight = filled(stream, 2)
    cached = gk.graphed(lambda x, stream: (negated(weight, stream), negated(x, stream)), stream=stream)
    inputs = [filled(stream, value) for value in range(4)]
    assert [first(cached(x)[1]) for x in inputs] == [0, -1, -2, -3]
    (entry,) = next(iter(cached.cache._table.states.values())).entries()
    assert entry.info.moving == 1


def test_a_history_in_a_deque(stream):
    def program(wrap):
        past, held = collections.deque([filled(stream, value) for value in (1, 2, 3)], maxlen=3), []
        step = wrap(lambda stream: (bump(past[1], stream), past.append(negated(past[0], stream)))[1])
        for _ in range(8):
            step(stream=stream)
            held += past
        return list(map(first, held))

    assert replays(against_eager(program)[0]) == 6


@pytest.mark.parametrize("options", [{}, {"audit": 2}])
def test_overlap_and_alignment_are_eagers(stream, options):
    def program(wrap):
        def step(x, y, stream):
            bump(x, stream)
            return negated(y, stream), int(x.handle) % 16, int(y.handle) - int(x.handle) == 16

        step, seen = wrap(step), []
        for start, distance in (
            [(0, 16)] * 4 + [(0, 4)] * 4 + [(1, 16)] * 4 + [(4, 0)] * 4 + [(0, 16), (0, 4)]
        ):
            whole = filled(stream, len(seen), count=64)
            out, *facts = step(window_on(whole, start), window_on(whole, start + distance), stream=stream)
            seen.append((values_of(out), facts, values_of(whole), whole))
        return [each[:3] for each in seen]

    cached, warned = against_eager(program, **options)
    assert replays(cached) >= 8 and not warned


def test_a_view_of_state_that_stays_put(stream):
    def program(wrap):
        state = filled(stream, 1, count=64)
        step = wrap(lambda x, stream: (bump(state, stream), negated(x, stream))[1])
        inputs = [filled(stream, value) for value in range(4)] + [window_on(state, 4)] * 4
        return [values_of(step(x, stream=stream)) for x in inputs]

    assert replays(against_eager(program)[0]) == 4


def test_an_array_that_is_also_reached_by_its_address(stream):
    def program(wrap):
        inputs = [filled(stream, value) for value in range(3)]
        address = int(inputs[1].handle)
        step = wrap(lambda x, stream: (bump(address, stream), negated(x, stream))[1])
        return [first(step(inputs[index], stream=stream)) for index in (0, 1, 2, 1, 0, 2, 1, 1, 1, 2)]

    cached, warned = against_eager(program)
    assert replays(cached) and not warned


def test_a_returned_address_is_the_callers(stream):
    cached = gk.graphed(lambda x, stream: bump(x, stream) or [int(x.handle)], stream=stream)
    inputs = [filled(stream, 0) for _ in range(5)]
    with pytest.warns(gk.EagerFallbackWarning, match="an address that only the graph has"):
        assert [cached(x) for x in inputs] == [[int(x.handle)] for x in inputs]
    assert [first(x) for x in inputs] == [1] * 5


def test_code_that_takes_identities_gets_the_array_itself(stream):
    inputs = [filled(stream, 0) for _ in range(2)]
    amounts = {id(inputs[0]): 1, id(inputs[1]): 10}
    cached = gk.graphed(lambda x, stream: bump(x, stream, amounts[id(x)]), stream=stream)
    for x in inputs * 5:
        cached(x)
    assert [first(x) for x in inputs] == [5, 50]


def test_another_object_of_the_same_shape_needs_no_capture(stream):
    class State:
        def __init__(self):
            self.total = filled(stream, 0)

    cached, totals = gk.graphed(lambda state, stream: bump(state.total, stream), stream=stream), []
    for _ in range(6):
        state = State()
        for _ in range(4):
            cached(state)
        totals.append(state.total)
    assert [first(each) for each in totals] == [4] * 6
    assert (cached.stats.eager, cached.stats.captures) == (1, 2)


def test_a_profile_and_a_document_of_a_graph_with_static_inputs(stream):
    def step(x, stream):
        with gk.label("flip"):
            return negated(x, stream)

    cached, inputs = gk.graphed(step, stream=stream), [filled(stream, value) for value in range(7)]
    results = list(map(cached, inputs[:4]))
    with gk.profile() as prof:
        results += map(cached, inputs[4:])
    assert [first(each) for each in results] == [-value for value in range(7)]
    assert sorted((row.name, row.label, row.runs) for row in prof.report().nodes) == [
        *[("graphkit_copy", (), 3)] * 2,
        ("negate", ("flip",), 3),
    ]
    (document,) = cached.documents()
    assert {each.name for each in document.tensors} == {"x", "result"}


@pytest.mark.parametrize("listed", [slice(None), slice(8, None)])
def test_arrays_that_are_looked_up_by_their_address(stream, listed):
    def program(wrap):
        buffers = [filled(stream, 0) for _ in range(12)]
        amounts = {int(each.handle): 2 + index for index, each in enumerate(buffers[listed])}
        step = wrap(lambda x: bump(x, stream, amounts.get(int(x.handle), 1)))
        for each in buffers * 4:
            step(each)
        return [first(each) for each in buffers]

    cached, _ = against_eager(program, stream=stream)
    assert replays(cached)


def test_objects_that_are_hashed(stream):
    class Box:
        def __init__(self, x):
            self.x = x

    buffers = [Box(filled(stream, 0)) for _ in range(6)]
    step = gk.graphed(lambda box: (bump(box.x, stream), hash(box))[1], stream=stream)
    assert [step(each) for each in buffers * 4] == [hash(each) for each in buffers * 4]
    assert [first(each.x) for each in buffers] == [4] * 6 and replays(step)


def test_arrays_that_only_reflection_finds_get_static_inputs(stream):
    def program(wrap):
        def step(batch):
            for each in vars(batch).values():
                bump(each, stream)

        batches, step = [types.SimpleNamespace(unnamed=filled(stream, each)) for each in range(8)], wrap(step)
        return [(step(each), values_of(each.unnamed)) for each in batches]

    assert replays(against_eager(program, stream=stream)[0]) >= 5
