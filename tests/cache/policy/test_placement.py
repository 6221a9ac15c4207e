"""Which arrays get static inputs, and which are used in place."""

import pytest
from support import (
    bump,
    filled,
    first,
    negated,
    replays,
    until_replayed,
    window_on,
)

import cuda_graphkit as gk
from cuda_graphkit.cache.capture.input_analysis import InputInfo, extent_of
from cuda_graphkit.cache.policy.placement import Placement
from cuda_graphkit.cache.policy.stopwatch import affordable_bytes
from cuda_graphkit.interop.base import ArrayInfo

MIB = 1 << 20
GIB = 1 << 30


def array(size, **facts):
    return InputInfo("x", 0, size, size, None, False, False, False)._replace(**facts)


def choices(placement, *calls):
    calls = [[GIB * each if each < 100 else each for each in call] for call in calls]
    return [
        placement.choose(placement.observe(call, []), call, False, placement.allowance()) for call in calls
    ]


def test_only_what_has_moved_is_copied():
    before, after = choices(Placement([array(MIB), array(MIB)]), (1, 2), (1, 3))
    assert (before.copied, after.copied) == (set(), {1}) and before.address_key == after.address_key


def test_each_models_buffers_stay_with_its_weights():
    placement = Placement([array(MIB, obstacle="it has a gradient"), array(64)])
    one, other, again = choices(placement, (1, 2), (3, 4), (1, 2))
    assert (
        one.copied == other.copied == again.copied == set()
        and again.address_key == one.address_key != other.address_key
    )


@pytest.mark.parametrize(("budget", "copied"), [(None, {0}), (200 * MIB, {0, 1})])
def test_a_large_array_is_copied_only_within_the_budget(budget, copied):
    placement = Placement([array(64), array(100 * MIB)])
    placement.budget = budget
    before, after = choices(placement, (1, 2), (3, 4))
    assert after.copied == copied and after.is_over_budget == (after.address_key != before.address_key) == (
        budget is None
    )


def test_a_named_array_is_copied_at_any_size():
    assert choices(Placement([array(GIB, is_named=True)]), (1,))[0].copied == {0}


def test_a_slice_of_an_array_that_stays_put_is_not_copied():
    assert choices(Placement([array(MIB), array(64)]), (1, GIB + 64), (1, GIB + 128))[1].copied == set()


def test_a_call_that_the_device_bounds_affords_less():
    assert affordable_bytes(0.03, 0.03) > 500 * MIB and affordable_bytes(0.001, 0.005) < 32 * MIB


@pytest.mark.parametrize(
    ("shape", "strides", "extent"),
    [
        ((4, 8), (32, 4), (1, 128, 0, 16)),
        ((8, 4), (4, 32), (1, 128, 0, 16)),
        ((100,), (4000,), (100, 4, 4000, 4)),
        ((3, 2), (-40, 8), (3, 12, 40, 4)),
        ((5, 4), (0, 4), (1, 16, 0, 4)),
        ((5, 4), (4, 4), (1, 32, 0, 4)),
    ],
)
def test_what_is_copied_of_a_view(shape, strides, extent):
    assert extent_of([ArrayInfo(GIB, shape, strides, "float32", 4, 0)]) == extent


@pytest.mark.parametrize(("size", "copied"), [(1024, {0, 1}), (3 << 20, {0})])
def test_small_weights_move_together(size, copied):
    placement = Placement([array(size, is_weight=True), array(size, is_weight=True), array(size)])
    placement.observe([1 << 30, 2 << 30, 3 << 30], [])
    weight_set = placement.observe(moved := [4 << 30, 2 << 30, 3 << 30], [])
    assert placement.choose(weight_set, moved, arguments_move=False).copied == copied


def test_an_entry_with_static_inputs_replaces_the_one_without(stream):
    cached, inputs = gk.graphed(negated, stream=stream), [filled(stream, value) for value in range(5)]
    until_replayed(cached, lambda: cached(inputs[0]))
    assert [first(cached(x)) for x in inputs[::-1]] == [-4, -3, -2, -1, 0]
    assert (cached.stats.eager, cached.stats.captures, cached.stats.entries) == (1, 2, 1)


def test_large_arrays_get_a_graph_for_each_address_that_comes_again(stream):
    cached, inputs = gk.graphed(bump, stream=stream), [filled(stream, 0, count=1 << 24) for _ in range(4)]
    for x in inputs:
        cached(x)
    assert cached.stats.captures == 0 and "x.address changed" in cached.explain()
    assert "cost more than a graph saves" in cached.explain()
    for x in inputs[:2] * 3:
        cached(x)
    assert [first(window_on(x, 0)) for x in inputs] == [4, 4, 1, 1]
    assert (cached.stats.captures, replays(cached), cached.stats.bytes) == (2, 4, 0)
