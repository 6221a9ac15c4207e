"""The replay decision, generations, counters and options."""

import enum

import pytest
from cuda.core import LaunchConfig, Program, ProgramOptions, launch
from kernels import Vector, add, negate, scale, square, total
from support import replays, until_replayed, vectors

import cuda_graphkit as gk


def test_eager_then_capture_then_replay_each_exactly_once(stream):
    x, cached = Vector([0]), gk.graphed(add)
    for count, expected in enumerate([(1, 0, 0), (1, 1, 0), (1, 1, 1), (1, 1, 2)], 1):
        cached(x, 1, stream=stream)
        assert x.read() == [count]
        assert (cached.stats.eager, cached.stats.captures, cached.stats.checked_replays) == expected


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


def test_check_graph_sees_inside_an_object(stream):
    class Plan:
        operation = staticmethod(negate)

    plan, (out, x) = Plan(), vectors()
    cached = gk.graphed(lambda plan, stream: plan.operation(out, x, stream), check="graph")
    for plan.operation, value, expected in ((negate, 3, -3), (square, 3, 9), (square, 20, 400)):
        x.write([value] * 16)
        generation = gk.next_generation()
        results = until_replayed(
            cached, lambda g=generation: cached(plan, generation=g, stream=stream) or out.read()
        )
        assert results[-2:] == [[expected] * 16] * 2
    assert cached.stats.updates == 2


def test_a_refused_update_falls_back_to_instantiating(stream):
    def repeat(x, times, stream):
        for _ in range(times):
            add(x, 1, stream)

    cached, x = gk.graphed(repeat, max_entries=1), Vector([0])
    for times in (1, 1, 1, 2, 2, 2):
        cached(x, times, stream=stream)
    assert (x.read(), cached.stats.captures, cached.stats.updates, replays(cached)) == ([9], 2, 0, 2)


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


@pytest.mark.parametrize(
    "options",
    [
        {"max_entries": 0},
        {"max_entries": 1.5},
        {"check": "all"},
        {"outputs": "view"},
        {"audit": -1},
        {"copy_inputs": [0]},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        gk.GraphCache(**options)


def test_bad_calls(stream):
    cache = gk.GraphCache()
    for attempt in (
        lambda: cache.run("k"),
        lambda: cache.run("k", 5),
        lambda: cache.run([], print),
        lambda: cache.run("k", print, stream="default"),
        lambda: gk.graphed(5),
        lambda: gk.graphed(lambda generation: None),
        lambda: gk.graphed(lambda x: None, copy_inputs="y")(1),
    ):
        with pytest.raises(TypeError):
            attempt()


def test_explain(stream):
    cached, out, x = gk.graphed(total), Vector([0]), Vector([1] * 96)
    assert "no call" in cached.explain()
    until_replayed(cached, lambda: cached(out, x[:64], stream=stream))
    cached(out, x[:96], stream=stream)
    assert cached.explain() == "x.shape changed from (64,) to (96,)"


def test_invalidate_and_clear(stream):
    cache, (out, x) = gk.GraphCache(), vectors()
    for key in "aabb":
        cache.run(key, scale, out, x, 2, generation=1, stream=stream)
    cache.invalidate("a")
    cache.invalidate("never seen")
    cache.run("a", scale, out, x, 5, generation=1, stream=stream)
    assert (out.read(), cache.stats.entries) == ([15] * 16, 1)
    cache.clear()
    cache.run("b", scale, out, x, 6, generation=1, stream=stream)
    assert (out.read(), cache.stats.entries) == ([18] * 16, 0)


def test_a_forgotten_key_is_cached_again(stream):
    cached, x = gk.graphed(add, stream=stream), Vector([0])
    for _ in range(2):
        assert len(until_replayed(cached, lambda: cached(x, 1))) == 3
        cached.clear()
    assert x.read() == [6]


def test_the_least_recently_used_entry_is_evicted(stream):
    cache, x = gk.GraphCache(max_entries=2), Vector([0])
    for key in "aabbacca":
        cache.run(key, add, x, 1, stream=stream)
    assert (cache.stats.entries, cache.stats.evictions, replays(cache), x.read()) == (2, 1, 2, [8])
    assert "evicted" in cache.explain("b")


def test_the_environment_switch(stream, monkeypatch):
    monkeypatch.setenv("CUDA_GRAPHKIT_DISABLE", "1")
    cached, x = gk.graphed(add, stream=stream), Vector([0])
    for _ in range(4):
        cached(x, 1, generation=1)
    assert (x.read(), cached.stats.eager, cached.stats.captures) == ([4], 4, 0)
    assert "CUDA_GRAPHKIT_DISABLE" in cached.explain()


def test_a_decorated_method(stream):
    class Counter:
        def __init__(self, amount):
            self.x, self.amount = Vector([0]), amount

        @gk.graphed(stream=stream)
        def step(self, stream):
            """Count."""
            add(self.x, self.amount, stream)

    one, ten = Counter(1), Counter(10)
    for _ in range(3):
        one.step()
        ten.step()
    one.amount = 100
    one.step()
    assert (one.x.read(), ten.x.read(), replays(Counter.step)) == ([103], [30], 2)
    assert one.step.__doc__ == "Count."


@pytest.mark.gpu
def test_another_cluster_size_gets_a_new_executable(device, stream):
    if device.compute_capability < (9, 0):
        pytest.skip("needs thread block clusters")
    source = """extern "C" __global__ void size(float* out) {
        unsigned blocks;
        asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
        *out = blocks;
    }"""
    kernel = (
        Program(source, "c++", ProgramOptions(arch=f"sm_{device.arch}")).compile("cubin").get_kernel("size")
    )

    def step(size):
        launch(stream, LaunchConfig(grid=4 // size, cluster=size, block=1), kernel, out.address)

    cached, out = gk.graphed(step, stream=stream, check="graph"), Vector([0])
    assert [cached(size) or out.read()[0] for size in (2, 2, 2, 4, 4, 2)] == [2, 2, 2, 4, 4, 2]
    assert (cached.stats.captures, cached.stats.updates) == (5, 2)
