"""Cached calls from several threads at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda.core import Device
from kernels import Vector, add
from support import (
    bump,
    filled,
    first,
    negated,
    replays,
    run_python,
)

import cuda_graphkit as gk


def test_threads_that_share_a_stream_and_so_a_pool(stream):
    batches = [[filled(stream, value) for value in range(300)] for _ in range(4)]

    def work(amount):
        Device().set_current()
        cached = gk.graphed(lambda x, stream: bump(x, stream, amount) or negated(x, stream), stream=stream)
        return cached, batches[amount], list(map(cached, batches[amount]))

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(work, range(4)))
    for amount, (_cached, inputs, results) in enumerate(outcomes):
        assert (
            list(map(first, inputs))
            == [-first(each) for each in results]
            == list(range(amount, amount + 300))
        )
    assert any(replays(cached) for cached, _, _ in outcomes)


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


def test_four_threads_make_the_first_cached_call_together():
    done = run_python(
        code="""
        import sys, threading
        from cuda.core import Device
        from kernels import Vector, add, compiled
        import cuda_graphkit as gk

        Device().set_current(), compiled()
        sys.setswitchinterval(1e-6)
        gate, xs = threading.Barrier(4), [Vector([0]) for _ in range(4)]

        def work(x):
            Device().set_current()
            stream = Device().create_stream()
            gate.wait()
            cached = gk.graphed(add, stream=stream, guard=False)
            for _ in range(20):
                cached(x, 1)
            stream.sync()

        threads = [threading.Thread(target=work, args=(x,)) for x in xs]
        [each.start() for each in threads], [each.join() for each in threads]
        print([x.read() for x in xs])
        """
    )
    assert (done.returncode, done.stdout) == (0, f"{[[20.0]] * 4}\n"), done.stderr
