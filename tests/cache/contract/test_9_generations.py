"""Generations, which let a call replay without its guards.

Line 9 of the contract: `ignore=` and a nonzero generation are your promises, and are not checked. `audit=`
tests them.
"""

import enum

import pytest
from kernels import Vector, add, negate, square
from support import (
    until_replayed,
    vectors,
)

import cuda_graphkit as gk


def test_generation_zero_never_bypasses(stream):
    cache, (out, x) = gk.GraphCache(), vectors()

    def results(operation):
        return until_replayed(
            cache, lambda: cache.run("k", operation, out, x, generation=0, stream=stream) or out.read()
        )

    assert results(negate) == [[-3] * 16] * 3
    assert results(square) == [[9] * 16] * 3
    x.write([20] * 16)
    assert results(square) == [[400] * 16]
    assert (cache.stats.captures, cache.stats.bypassed_replays) == (2, 0)


def test_zero_does_not_match_even_if_it_is_stored(stream):
    cache, (out, x) = gk.GraphCache(), vectors()
    until_replayed(cache, lambda: cache.run("k", negate, out, x, stream=stream))
    state = cache._table.states["k"]
    state.bind(0, state.recent, (), None)
    cache.run("k", square, out, x, generation=0, stream=stream)
    assert out.read() == [9] * 16


def test_a_matching_generation_inspects_nothing(stream):
    cache, (out, x), generation = gk.GraphCache(), vectors(), gk.next_generation()
    for _ in range(2):
        cache.run("k", negate, out, x, generation=generation, stream=stream)
    out.write([0] * 16)
    cache.run("k", square, None, None, generation=generation, stream=stream)
    assert (out.read(), cache.stats.bypassed_replays) == ([-3] * 16, 1)


def test_a_new_generation_inspects_but_does_not_recapture(stream):
    cached, x = gk.graphed(add), Vector([0])
    for generation in (1, 1, 2, 2, 2**64 - 1, 2**64 - 1):
        cached(x, 1, generation=generation, stream=stream)
    assert cached.stats[:5] == (1, 1, 0, 2, 2)
    cached(x, 100, generation=3, stream=stream)
    assert x.read() == [106]


@pytest.mark.parametrize("options", [{"max_entries": 1}, {"check": "graph"}, {}])
def test_a_generation_does_not_follow_its_executable_to_other_work(stream, options):
    cache, (out, x) = gk.GraphCache(**options), vectors()
    for operation, generation, expected in ((negate, 5, -3), (square, 0, 9), (negate, 5, -3)):
        for _ in range(4):
            cache.run("k", operation, out, x, generation=generation, stream=stream)
            assert out.read() == [expected] * 16
    assert cache.stats.bypassed_replays >= 4
    assert bool(cache.stats.updates) == bool(options)


def test_one_generation_under_two_keys(stream):
    cache, (out, x) = gk.GraphCache(), vectors()
    for _ in range(3):
        for key, operation, expected in (("a", negate, -3), ("b", square, 9)):
            cache.run(key, operation, out, x, generation=7, stream=stream)
            assert out.read() == [expected] * 16
    assert cache.stats.bypassed_replays == 2


def test_a_bypass_still_goes_to_the_stream_that_is_asked_for(device, stream):
    cached, x, other = gk.graphed(add), Vector([0]), device.create_stream()
    for each in (stream, stream, stream, other):
        cached(x, 1, generation=1, stream=each)
        each.sync()
    assert (x.read(), cached.stats.bypassed_replays, cached.stats.eager) == ([4], 1, 2)


@pytest.mark.parametrize("bad", [-1, 2**64, 1.0, "1", None, True])
def test_a_bad_generation_is_refused_before_anything_runs(stream, bad):
    x = Vector([0])
    with pytest.raises((TypeError, ValueError), match="generation must be"):
        gk.GraphCache().run("k", add, x, 1, generation=bad, stream=stream)
    assert x.read() == [0]


def test_generations_of_an_int_subclass_and_keywords_made_at_run_time(stream):
    cached, x, Phase = gk.graphed(add), Vector([0]), enum.IntEnum("Phase", "FIRST SECOND")
    for generation, amount in ((1, 1), (Phase.FIRST, 1), (1, 1), (Phase.SECOND, 10), (1, 100)):
        cached(x, amount, **dict(zip("generation stream".split(), (generation, stream), strict=True)))  # noqa: SIM905
    assert (x.read(), cached.stats.bypassed_replays) == ([113], 1)


def test_generations_are_nonzero_and_distinct():
    assert len({0, *(gk.next_generation() for _ in range(100))}) == 101


def test_a_generation_does_not_skip_an_effect(stream):
    pair = [Vector([0]), Vector([100])]
    cached = gk.graphed(lambda: (add(pair[0], 1, stream), pair.reverse()), stream=stream)
    for _ in range(10):
        cached(generation=1)
    assert [each.read() for each in pair] == [[5], [105]]
