"""Which calls get an entry, which entries are evicted, and when the cache stops trying."""

import threading
import tracemalloc

import numpy as np
import pytest
from kernels import Vector, add
from support import (
    filled,
    first,
    negated_square,
    replays,
    until_replayed,
)

import cuda_graphkit as gk


def test_two_shapes_in_turn(stream):
    cached, x = gk.graphed(add, stream=stream), Vector([0, 0])
    for _ in range(100):
        cached(x[:1], 1)
        cached(x[:2], 1)
    assert (x.read(), cached.stats.captures, replays(cached)) == ([200, 100], 2, 196)


@pytest.mark.parametrize("vary", ["buffer", "key"])
def test_a_cycle_longer_than_the_cache_keeps_what_fits(stream, vary):
    cache, x = gk.GraphCache(max_entries=64), Vector([0] * 100)
    length = 100 if vary == "buffer" else 98
    for _ in range(10):
        for index in range(length):
            cache.run(index if vary == "key" else 0, add, x[index : index + 1], 1, stream=stream)
    assert x.read()[:length] == [10] * length
    assert cache.stats.captures <= length and replays(cache) >= 6 * 64


def test_captures_that_do_not_repay_stop_and_later_resume(stream):
    cached, x = gk.graphed(add, stream=stream, max_entries=4), Vector([0] * 500)
    for index in range(500):
        for _ in range(3):
            cached(x[index : index + 1], 1)
    assert cached.stats.captures < 20 and "repaid" in cached.explain()
    for index in range(3):
        before = replays(cached)
        for _ in range(50):
            cached(x[index : index + 2], 0)
        assert replays(cached) - before >= 40
    assert x.read() == [3] * 500


def test_replays_resume_after_thousands_of_calls_that_never_repeat(stream):
    cached, x = gk.graphed(add, stream=stream), Vector([0])
    with pytest.warns(gk.EagerFallbackWarning, match="amount changed") as caught:
        for amount in range(1, 4001):
            cached(x, amount)
    assert len(caught) == 1
    for _ in range(200):
        cached(x, 0)
    assert x.read() == [4000 * 4001 / 2] and cached.stats.captures == 1 and replays(cached) >= 150


@pytest.mark.parametrize(
    ("argument", "remedy"),
    [
        (lambda x, index: index, "Name changing numbers"),
        (lambda x, index: x[: index + 1], "Pad the arrays"),
        (lambda x, index: [threading.Lock()], "Reuse that object"),
    ],
    ids=["number", "shape", "object"],
)
def test_the_remedy_fits_what_keeps_changing(stream, argument, remedy):
    x = Vector([0] * 200)
    cached, arguments = gk.graphed(lambda other: add(x, 1, stream), stream=stream), []
    with pytest.warns(gk.EagerFallbackWarning, match=remedy):
        for index in range(200):
            arguments.append(argument(x, index))
            cached(arguments[-1])
    assert x.read() == [200] * 200


def test_the_least_recently_used_entry_is_evicted(stream):
    cache, x = gk.GraphCache(max_entries=2), Vector([0])
    for key in "aabbacca":
        cache.run(key, add, x, 1, stream=stream)
    assert (cache.stats.entries, cache.stats.evictions, replays(cache), x.read()) == (2, 1, 2, [8])
    assert "evicted" in cache.explain("b")


@pytest.mark.parametrize(
    "make",
    [
        dict.fromkeys,
        list,
        set,
        lambda keys: [{0: 1} for _ in keys[:10_000]],
        lambda keys: [[*keys[:999]] for _ in keys[:999]],
    ],
    ids=["dict", "list", "set", "objects", "nested"],
)
def test_a_large_container_is_refused_without_being_read(stream, make):
    x, rows = Vector([0]), make(range(1_000_000))
    cached = gk.graphed(lambda: add(x, len(rows) > 0, stream), stream=stream)
    tracemalloc.start()
    with pytest.warns(gk.EagerFallbackWarning, match="more data than is worth comparing .* `rows"):
        for _ in range(4):
            cached()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (x.read(), replays(cached)) == ([4], 0) and peak < 4 << 20


def test_no_entry_stays_whose_check_takes_longer_than_the_call(stream):
    x, rows = Vector([0]), [np.zeros(1) for _ in range(1000)]
    cached = gk.graphed(lambda: add(x, len(rows) > 0, stream), stream=stream)
    with pytest.warns(gk.EagerFallbackWarning, match="checking its state takes longer"):
        for _ in range(20):
            cached()
    assert (x.read(), cached.stats.entries) == ([20], 0)
    bypassing = gk.graphed(lambda: add(x, len(rows) > 0, stream), stream=stream)
    assert len(until_replayed(bypassing, lambda: bypassing(generation=1))) == 3


def test_a_function_that_cannot_be_captured_stops_being_tried(stream):
    x = Vector([0] * 1000)
    cached = gk.graphed(lambda part: (add(part, 1, stream), stream.sync()), stream=stream)
    with pytest.warns(gk.EagerFallbackWarning) as caught:
        for index in range(3000):
            cached(x[index // 3 : index // 3 + 1])
    assert len(caught) == 1 and cached.stats.failures < 30 and x.read() == [3] * 1000


def test_bytes_are_bounded(stream):
    cache, x = gk.GraphCache(max_bytes=300, outputs="borrow"), filled(stream, 3)  # so that none share
    for key in range(5):
        assert (
            first(until_replayed(cache, lambda key=key: cache.run(key, negated_square, x, stream=stream))[-1])
            == -9
        )
    assert (cache.stats.entries, cache.stats.bytes) == (2, 256)
    cached = gk.graphed(negated_square, stream=stream, max_bytes=100)
    with pytest.warns(gk.EagerFallbackWarning, match="over max_bytes"):
        assert [first(each) for each in [cached(x) for _ in range(4)]] == [-9] * 4


def test_ten_thousand_keys_level_off(stream):
    cache, x, used = gk.GraphCache(max_entries=8), filled(stream, 3), []
    tracemalloc.start()
    try:
        for key in range(10_000):
            for _ in range(3 if key % 10 == 0 else 1):
                cache.run(key, negated_square, x, stream=stream)
            if key % 100 == 0:
                used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert replays(cache) and cache.stats.entries == 8 and cache.stats.bytes == 128
    assert max(used[50:]) < 1.2 * max(used[:50])
