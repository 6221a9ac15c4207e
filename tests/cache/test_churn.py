"""Calls that do not repeat, and calls from several threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from kernels import Vector, add
from support import replays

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


@pytest.mark.parametrize("shared_stream", [False, True])
def test_one_cache_in_several_threads(device, stream, shared_stream):
    cache, xs = gk.GraphCache(max_entries=6), [Vector([0]) for _ in range(4)]

    def work(x):
        device.set_current()
        own = stream if shared_stream else device.create_stream()
        for step in range(1200):
            amount = step // 40 % 3
            cache.run("k", add, x, amount, generation=x.address + amount if step % 2 else 0, stream=own)
        return own

    with ThreadPoolExecutor(4) as pool:
        streams = list(pool.map(work, xs))
    assert [x.read() for x in xs] == [[1200]] * len(streams)
    assert replays(cache) > 1000


@pytest.mark.filterwarnings("ignore::cuda_graphkit.errors.EagerFallbackWarning")
@pytest.mark.parametrize("kind", ["new", "seen", "cached", "uncacheable"])
def test_another_threads_call_never_lands_in_a_capture_of_the_same_stream(device, stream, kind):
    class Gate:
        thread = None

    def step(x, gate, stream):
        add(x, 1, stream)
        if gate.thread:
            gate.thread.start()
            gate.thread.join(0.2)  # it has to wait for this capture to end

    def intrude():
        device.set_current()
        other(y, extra)

    x, y, gate, extra = Vector([0]), Vector([0]), Gate(), bytearray(100_000 if kind == "uncacheable" else 1)
    cached, other = (
        gk.graphed(step, stream=stream, ignore=[gate]),
        gk.graphed(lambda y, extra, stream: add(y, 1, stream), stream=stream),
    )
    before = {"seen": 1, "cached": 2}.get(kind, 0)
    for _ in range(before):
        intrude()
    cached(x, gate)
    gate.thread = threading.Thread(target=intrude)
    cached(x, gate)
    gate.thread.join()
    cached(x, gate)
    assert (x.read(), y.read(), replays(cached)) == ([3], [before + 1], 1)


def test_an_eager_run_may_wait_for_a_thread_that_makes_cached_calls(device, stream):
    inner, x = gk.graphed(add, stream=stream), Vector([0])

    def outer():
        with ThreadPoolExecutor(1, initializer=device.set_current) as pool:
            for _ in range(3):
                pool.submit(inner, x, 1).result(timeout=20)

    gk.graphed(outer, stream=stream)()
    assert x.read() == [3]
