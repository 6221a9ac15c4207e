"""What a graph uses stays alive, what it returns stays right, and the rest is given back."""

import collections
import dataclasses
import tracemalloc
import weakref

import numpy as np
import pytest
from cuda.bindings import driver
from cuda.core import Buffer, Device
from kernels import Vector, add, checked, enqueue, negate
from support import filled, first, replays, run_python, settle, until_replayed, vectors

import cuda_graphkit as gk
from cuda_graphkit.interop.core import CoreScope

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Result:
    value: object
    note: str


def negated_square(x, stream):
    scratch, out = (Device().allocate(x.size, stream=stream) for _ in range(2))
    enqueue("square", stream, scratch, x, np.int32(16))
    enqueue("negate", stream, out, scratch, np.int32(16))
    return out


def test_temporaries_belong_to_the_entry(stream):
    cached, x = gk.graphed(negated_square, stream=stream), filled(stream, 3)
    until_replayed(cached, lambda: cached(x))
    sentinels = [filled(stream, 7) for _ in range(8)]
    assert first(cached(x)) == -9
    assert [first(each) for each in sentinels] == [7] * 8
    assert cached.stats.bytes == 128


@pytest.mark.parametrize(
    ("outputs", "expected"), [("copy", [-1, -4, -9, -16]), ("borrow", [-1, -16, -16, -16])]
)
def test_results_after_later_calls(stream, outputs, expected):
    cached, x, results = gk.graphed(negated_square, stream=stream, outputs=outputs), filled(stream, 0), []
    for value in (1, 2, 3, 4):
        x.fill(np.float32(value).tobytes(), stream=stream)
        results.append(cached(x))
    assert replays(cached) == 2
    cached.clear()
    assert [first(each) for each in results] == expected


def test_results_keep_their_structure(stream):
    def step(x, stream):
        out = negated_square(x, stream)
        return {"pair": Pair(out, x), "list": [Result(out, "same"), 3, None]}

    cached, x = gk.graphed(step, stream=stream), filled(stream, 2)
    until_replayed(cached, lambda: cached(x))
    cached(x)["list"].clear()
    result = cached(x)
    assert result["pair"].second is x and first(result["pair"].first) == -4
    assert result["list"] == [Result(result["pair"].first, "same"), 3, None]


def test_a_result_that_cannot_be_rebuilt(stream):
    cached, x = gk.graphed(lambda x, stream: add(x, 1, stream) or iter([1]), stream=stream), Vector([0])
    with pytest.warns(gk.EagerFallbackWarning, match="returns a list_iterator"):
        assert [next(cached(x)) for _ in range(4)] == [1] * 4


def test_inputs_live_as_long_as_their_generation_is_bound(stream):
    cached, (out, x) = gk.graphed(negate, stream=stream), vectors()
    watcher = weakref.ref(x)
    for _ in range(2):
        cached(out, x, generation=3)
    del x
    sentinel = Vector([7] * 16)
    cached(out, sentinel, generation=3)
    assert (out.read(), cached.stats.bypassed_replays) == ([-3] * 16, 1)
    cached(out, sentinel, generation=4)
    assert watcher() is None


def test_inputs_are_not_held_without_a_generation(stream):
    cached, (out, x) = gk.graphed(negate, stream=stream), vectors()
    until_replayed(cached, lambda x=x: cached(out, x))
    watcher = weakref.ref(x)
    stream.sync()
    del x
    assert watcher() is None


def test_keep_alive(stream):
    hidden = Vector([0])
    watcher, address = weakref.ref(hidden), hidden.address
    step = gk.graphed(
        lambda stream: enqueue("add", stream, address, np.float32(1), np.int32(1)), keep_alive=[hidden]
    )
    del hidden
    until_replayed(step, lambda step=step: step(stream=stream))
    assert watcher().read() == [3]
    del step
    settle()
    assert watcher() is None


def test_memory_waits_for_the_last_launch_and_for_open_captures(fake, stream):
    cached, x = gk.graphed(negated_square, stream=stream), filled(stream, 3)
    until_replayed(cached, lambda cached=cached: cached(x))
    held = fake.live()["allocations"]
    fake.set_busy(True)
    del cached
    assert fake.live()["allocations"] == held
    with gk.capture(stream):
        settle()
    assert fake.live()["allocations"] == held
    settle()
    assert fake.live()["allocations"] == held - 2


@pytest.mark.parametrize("audit", [0, 2])
def test_a_graph_whose_kernels_are_gone_is_only_destroyed(fake, stream, monkeypatch, audit):
    unloadings = []

    def secure(scope, usage):
        count = len(unloadings)
        scope.has_its_code = lambda: len(unloadings) == count
        return [scope.has_its_code]

    monkeypatch.setattr(CoreScope, "secure", secure)
    cached, x = gk.graphed(negated_square, stream=stream, audit=audit), filled(stream, 3)
    fake.fail("cuGraphUpload")
    for _ in range(4):
        assert first(until_replayed(cached, lambda: cached(x))[-1]) == -9
        unloadings.append(None)
        assert cached.documents() == []
    cached.clear()
    assert not fake.stop_failing()


def test_evicting_a_slow_graph_in_flight(device, stream):
    def slow(x, stream):
        enqueue("spin", stream, np.int64(10**8))
        return negated_square(x, stream)

    cache, x, y, other = gk.GraphCache(max_entries=1), filled(stream, 3), Vector([0]), device.create_stream()
    result = until_replayed(cache, lambda: cache.run("slow", slow, x, stream=stream))[-1]
    for _ in range(2):
        cache.run("quick", add, y, 1, stream=other)
    sentinels = [filled(other, 7) for _ in range(8)]
    assert cache.stats.evictions == 1
    assert [first(each) for each in (result, *sentinels)] == [-9] + [7] * 8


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


def test_graph_memory_nodes(stream):
    def step(out, x, stream):
        scratch = int(checked(driver.cuMemAllocAsync(64, stream.handle)))
        enqueue("square", stream, scratch, x.address, np.int32(16))
        enqueue("negate", stream, out.address, scratch, np.int32(16))
        checked(driver.cuMemFreeAsync(scratch, stream.handle))

    cached, (out, x) = gk.graphed(step, stream=stream, audit=2), vectors()
    for value in range(8):
        x.write([value] * 16)
        cached(out, x)
        assert out.read()[0] == -value * value
    assert replays(cached) == 6


def test_copy_inputs_replays_over_moving_addresses_and_writes_back(stream):
    def step(x, stream):
        enqueue("add", stream, x, np.float32(1), np.int32(16))
        return negated_square(x, stream), x

    cached = gk.graphed(step, stream=stream, copy_inputs="x")
    inputs = [filled(stream, value) for value in range(6)]
    results = [cached(x, generation=5 * (index > 2)) for index, x in enumerate(inputs)]
    assert [first(x) for x in inputs] == [1, 2, 3, 4, 5, 6]
    assert [first(out) for out, _ in results] == [-1, -4, -9, -16, -25, -36]
    assert all(returned is x for (_, returned), x in zip(results, inputs, strict=True))
    assert cached.stats[:5] == (1, 1, 0, 2, 2)


def test_a_named_input_that_aliases_another_is_used_in_place(stream):
    def step(x, state, stream):
        enqueue("add", stream, x, np.float32(1), np.int32(16))
        enqueue("add", stream, state[0], np.float32(1), np.int32(16))

    cached, x, y = gk.graphed(step, stream=stream, copy_inputs="x"), filled(stream, 0), filled(stream, 0)
    until_replayed(cached, lambda: cached(x, [y]))
    with pytest.warns(gk.EagerFallbackWarning, match="overlaps"):
        cached(Buffer.from_handle(int(y.handle), y.size), [y])
    assert first(y) == 5
    assert len(until_replayed(cached, lambda: cached(y, [y]))) == 3 and first(y) == 11


def test_a_worker_that_was_forked_before_any_capture_frees_its_graphs():
    code = """
    import os, cuda_graphkit as gk
    if os.fork():
        raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
    from cuda.core import Device
    from kernels import Vector, add
    Device().set_current()
    cached, x = gk.graphed(add, stream=Device().create_stream()), Vector([0])
    for _ in range(3):
        cached(x, 1)
    ((graph, _),) = cached.graphs()
    cached.clear()
    assert graph.closed
    """
    assert (done := run_python(code=code)).returncode == 0, done.stderr
