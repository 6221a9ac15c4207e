"""What a graph uses stays alive, and the rest is given back."""

import gc
import types
import weakref

import numpy as np
import pytest
from kernels import Vector, add, enqueue, negate
from support import (
    chain,
    filled,
    first,
    negated_square,
    settle,
    until_replayed,
    vectors,
)

import cuda_graphkit as gk
from cuda_graphkit.interop.core import CoreScope


def test_temporaries_belong_to_the_entry(stream):
    cached, x = gk.graphed(negated_square, stream=stream), filled(stream, 3)
    until_replayed(cached, lambda: cached(x))
    sentinels = [filled(stream, 7) for _ in range(8)]
    assert first(cached(x)) == -9
    assert [first(each) for each in sentinels] == [7] * 8
    assert cached.stats.bytes == 128


def test_inputs_live_as_long_as_their_generation_is_bound(stream):
    cached, (out, x) = gk.graphed(negate, stream=stream), vectors()
    reference = weakref.ref(x)
    for _ in range(2):
        cached(out, x, generation=3)
    del x
    sentinel = Vector([7] * 16)
    cached(out, sentinel, generation=3)
    assert (out.read(), cached.stats.bypassed_replays) == ([-3] * 16, 1)
    cached(out, sentinel, generation=4)
    assert reference() is None


def test_inputs_are_not_held_without_a_generation(stream):
    cached, (out, x) = gk.graphed(negate, stream=stream), vectors()
    until_replayed(cached, lambda x=x: cached(out, x))
    reference = weakref.ref(x)
    stream.sync()
    del x
    assert reference() is None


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
        scope.has_loaded_code = lambda: len(unloadings) == count
        return [scope.has_loaded_code]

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


def test_old_graphs_are_collected_during_a_capture(stream):
    x, trigger = Vector([0]), types.SimpleNamespace()

    def step(x, trigger, stream):
        add(x, 1, stream)
        trigger.garbage = None
        gc.collect()
        add(x, 1, stream)

    old, cached = gk.graphed(add, stream=stream), gk.graphed(step, stream=stream, ignore=[trigger])
    until_replayed(old, lambda old=old: old(x, 0))
    cached(x, trigger)
    trigger.garbage = [old, chain(stream, x, 1).instantiate()]
    trigger.garbage.append(trigger.garbage)
    del old
    assert len(until_replayed(cached, lambda: cached(x, trigger))) == 2
    assert x.read() == [6]
