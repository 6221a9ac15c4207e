"""The graphs of one stream share their temporaries, and nothing that outlives a call lies among them."""

import types

import pytest
from cuda.bindings import driver
from kernels import checked
from support import filled, first, negated_square, replays, settle, until_replayed

import cuda_graphkit as gk
from cuda_graphkit.cache.memory.pools import bytes_in_pools
from cuda_graphkit.cache.policy.store import give_back_memory


def replaying(stream, x, size, **options):
    cached = gk.graphed(negated_square, stream=stream, **options)
    until_replayed(cached, lambda: cached(x, size=size))
    return cached


def test_many_sizes_take_the_room_of_the_largest(stream):
    cached, x = gk.graphed(negated_square, stream=stream), filled(stream, 3)
    results = [cached(x, size=1024 * size) for _ in range(3) for size in range(20, 0, -1)]
    results += [cached(x, size=1024 * size) for size in range(1, 21)]
    assert {first(each) for each in results} == {-9}
    assert cached.stats.entries == 20 and cached.stats.bytes == 20 * 1024 + 64


def test_functions_share_a_pool_and_streams_do_not(device, stream):
    settle()
    x, before = filled(stream, 3), bytes_in_pools()
    functions = [replaying(stream, x, 4096) for _ in range(10)]
    assert bytes_in_pools() - before == 4096 + 64
    functions.append(replaying(other := device.create_stream(), filled(other, 3), 4096))
    assert bytes_in_pools() - before == 2 * (4096 + 64)


def test_borrowed_results_are_not_shared(stream):
    x, y = filled(stream, 3), filled(stream, 5)
    lending, other = replaying(stream, x, 64, outputs="borrow"), replaying(stream, y, 64)
    result = lending(x, size=64)
    assert (first(other(y, size=64)), first(result)) == (-25, -9)


def test_an_array_that_outlives_its_capture_is_not_overwritten_by_other_graphs(stream):
    x, y, meter = filled(stream, 3), filled(stream, 5), types.SimpleNamespace(last=None)
    other = replaying(stream, y, 64)

    def step(x, stream):
        meter.last = negated_square(x, stream)

    cached = gk.graphed(step, stream=stream, ignore=[meter])
    until_replayed(cached, lambda: cached(x))
    assert first(until_replayed(other, lambda: other(y, size=64))[-1]) == -25
    assert first(meter.last) == -9 and "outlived a capture" in other.explain()


def test_the_result_of_a_graph_that_ran_once(stream):
    x, y = filled(stream, 3), filled(stream, 5)
    other = replaying(stream, y, 64)

    def step(x, stream):
        out = negated_square(x, stream)
        return iter([out]) if int(checked(driver.cuStreamIsCapturing(stream.handle))) else [out]

    cached = gk.graphed(step, stream=stream)
    with pytest.warns(gk.EagerFallbackWarning, match="list_iterator"):
        results = [next(iter(cached(x))) for _ in range(2)]
    until_replayed(other, lambda: other(y, size=64))
    assert [first(each) for each in results] == [-9, -9]


def test_small_graphs_do_not_hold_the_room_of_a_large_one(stream):
    settle()
    x, before = filled(stream, 3), bytes_in_pools()
    small, large = replaying(stream, x, 64), replaying(stream, x, 100 << 20)
    large.clear()
    assert first(until_replayed(small, lambda: small(x, size=64))[-1]) == -9
    assert bytes_in_pools() - before == 128


def test_a_shortage_takes_the_graphs_and_they_come_back(stream):
    x = filled(stream, 3)
    cached = replaying(stream, x, 1 << 20)
    give_back_memory()
    assert (cached.stats.entries, bytes_in_pools()) == (0, 0) and "short of memory" in cached.explain()
    assert first(until_replayed(cached, lambda: cached(x, size=1 << 20))[-1]) == -9 and replays(cached) == 2
