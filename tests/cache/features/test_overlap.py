"""`overlap=True` from end to end, with a small library that declares its kernels' memory."""

import itertools
from types import SimpleNamespace

import kernels
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernels import Vector
from support import replays, settle

import cuda_graphkit as gk
from cuda_graphkit import interop
from cuda_graphkit.cache.features.passes import state as rules
from cuda_graphkit.cache.memory import pools
from cuda_graphkit.interop.operators import Operator, OperatorLog

CALLS_OF_A_TRIAL = 2 * rules.SAMPLES + 5


def region(vector):
    return vector.address, vector.address + 4 * vector.size


class Log(OperatorLog):
    def __init__(self, count_nodes, spare_bytes):
        self.count_nodes, self.spare_bytes, self.noted = count_nodes, spare_bytes, []

    def record(self, stack, hide):
        Declaring.logs.append(self)
        stack.callback(Declaring.logs.clear)

    def operators(self):
        return self.noted


class Declaring(interop.Library):
    packages = ("cuda.core",)
    logs = []  # noqa: RUF012

    def operator_log(self, count_nodes, spare_bytes, has_steps):
        return Log(count_nodes, spare_bytes)


def note(reads, writes):
    """After one launch."""
    for log in Declaring.logs:
        count = log.count_nodes()
        nodes, regions = range(count - 1, count), [[*map(region, each)] for each in (reads, writes)]
        log.noted.append(Operator("kernel", nodes, *regions, True))


def scale(out, x, factor, stream):
    kernels.scale(out, x, factor, stream)
    note([x], [out])


@pytest.fixture(autouse=True)
def declaring(device, monkeypatch):
    monkeypatch.setitem(interop._loaded, "declaring", Declaring())


@pytest.fixture
def overlap_wins(monkeypatch):
    monkeypatch.setattr(rules, "LEAST_GAIN", 0)


def overlapped(function, **options):
    return gk.graphed(function, overlap=True, ignore=[Declaring], **options)


def branches(x, left, right, stream):
    kernels.add(x, 1, stream)
    note([], [x])
    scale(left, x, 2, stream)
    scale(right, x, 3, stream)


def run_branches(cached, stream, calls=CALLS_OF_A_TRIAL):
    x, left, right = (Vector([0]) for _ in range(3))
    for call in range(1, calls + 1):
        cached(x, left, right, stream=stream)
        assert [x.read(), left.read(), right.read()] == [[call], [2 * call], [3 * call]]
    return x, left, right


def edges(cached):
    (document,) = cached.documents()
    return document.edges


def test_a_winner_takes_the_plain_graphs_place(stream, overlap_wins):
    cached = overlapped(branches)
    _alive = run_branches(cached, stream)
    assert "overlap: in use; depth 3 before and 2 after; " in cached.explain()
    assert "x as fast; no barriers" in cached.explain()
    assert (cached.stats.entries, cached.stats.captures) == (1, 2)
    assert len({edge.source for edge in edges(cached)}) == 1


def test_a_loser_is_dropped_and_not_tried_again(stream, monkeypatch):
    monkeypatch.setattr(rules, "LEAST_GAIN", 1e9)
    cached = overlapped(branches)
    first = run_branches(cached, stream)
    assert "not used, since the rewritten graph was not clearly faster" in cached.explain()
    assert len({edge.source for edge in edges(cached)}) == 2
    (entry,) = cached.cache._misses.store.admission.entries
    entry.resources.evict("its pool has closed")
    for _ in range(5):
        cached(*first, stream=stream)
    assert (cached.stats.captures, cached.stats.entries) == (3, 1) and "not used" in cached.explain()


@pytest.mark.parametrize("greed", [1, 4])
def test_an_overlapped_graph_leaves_at_most_twice_the_memory(device, stream, overlap_wins, greed):
    size = 1 << 20

    def step(x, left, right, stream):
        spare = [log.spare_bytes for log in Declaring.logs]
        _held = [device.allocate(each, stream=stream) for each in (size, *(greed * each for each in spare))]
        branches(x, left, right, stream)

    cached = overlapped(step)
    _alive = run_branches(cached, stream, 3 * CALLS_OF_A_TRIAL)
    settle()
    assert "overlap: in use" in cached.explain() and size < pools.bytes_in_pools() <= 2 * size


def test_an_undeclared_kernel_is_a_barrier(stream, overlap_wins):
    def step(x, left, right, stream):
        branches(x, left, right, stream)
        kernels.negate(right, right, stream)
        scale(right, right, -1, stream)

    cached = overlapped(step)
    _alive = run_branches(cached, stream)
    assert "depth 5 before and 4 after" in cached.explain()
    assert "barriers: 1, such as negate (1)" in cached.explain()


@pytest.mark.parametrize("has_neighbour", [False, True])
def test_an_address_that_an_operator_hides_counts_as_written(stream, overlap_wins, has_neighbour):
    """A workspace can begin just where one of the operator's arrays ends."""

    def step(x, left, right, stream):
        kernels.add(x, 1, stream)
        note([SimpleNamespace(address=x.address - 4, size=1)] * has_neighbour, [])
        scale(left, x, 2, stream)
        scale(right, x, 3, stream)

    cached = overlapped(step)
    _alive = run_branches(cached, stream)
    assert "depth 3 before and 2 after" in cached.explain()


@pytest.mark.parametrize("period", [2, 7])
def test_audits_pass_and_keep_the_trials_result(stream, overlap_wins, period):
    cached = overlapped(branches, audit=period)
    _alive = run_branches(cached, stream, 3 * CALLS_OF_A_TRIAL)
    assert "overlap: in use" in cached.explain() and cached.stats.audits > 5
    assert len({edge.source for edge in edges(cached)}) == 1


def test_a_generation_reaches_the_winner(stream, overlap_wins):
    cached, (x, left, right) = overlapped(branches), (Vector([0]) for _ in range(3))
    for _ in range(CALLS_OF_A_TRIAL + 3):
        cached(x, left, right, stream=stream, generation=5)
        stream.sync()  # a lap counts once the device has finished it
    assert right.read() == [3 * (CALLS_OF_A_TRIAL + 3)] and "in use" in cached.explain()
    assert cached.stats.checked_replays == 1


def test_a_marked_function_runs_once_a_call(stream, overlap_wins):
    seen = []
    mark = gk.eager(lambda: seen.append(len(seen)))

    def step(x, left, right, stream):
        branches(x, left, right, stream)
        mark()
        scale(left, x, 2, stream)
        scale(right, x, 3, stream)

    cached = overlapped(step)
    _alive = run_branches(cached, stream)
    assert len(seen) == CALLS_OF_A_TRIAL and "overlap: in use" in cached.explain()


def test_without_a_library_that_declares_the_plain_graph_stays(stream, monkeypatch):
    monkeypatch.delitem(interop._loaded, "declaring")
    cached = overlapped(branches)
    _alive = run_branches(cached, stream)
    assert "not used, since its libraries do not say" in cached.explain()
    assert replays(cached) == CALLS_OF_A_TRIAL - 2 and not cached.stats.failures


@pytest.mark.parametrize("call", ["cuGraphRemoveDependencies", "cuGraphClone", "cuGraphInstantiateWithFlags"])
def test_a_failure_of_the_driver_leaves_the_plain_graph(stream, fake, call):
    cached = overlapped(branches)
    x, left, right = run_branches(cached, stream, 2)
    fake.fail(call)
    cached(x, left, right, stream=stream)
    assert fake.stop_failing() and right.read() == [9]
    assert "not used" in cached.explain() and cached.stats.eager == 1


def test_the_option_is_checked():
    with pytest.raises(ValueError, match="overlap must be one of"):
        gk.GraphCache(overlap="yes")


STEPS = st.lists(st.tuples(*[st.integers(0, 5)] * 2, st.booleans()), min_size=2, max_size=10)


@settings(max_examples=25)
@given(steps=STEPS)
def test_random_programs_equal_eager_in_any_order_that_the_edges_allow(steps, stream, fake, overlap_wins):
    def program(views, stream):
        for (out, x, is_declared), factor in zip(steps, itertools.cycle([-1, 2, 0.5])):
            (scale if is_declared else kernels.scale)(views[out], views[x], factor, stream)

    def run(function):
        memory = Vector(range(1, 11))
        views = [memory[first : first + 2] for first in (0, 1, 3, 5, 6, 8)]
        return [(function(views, stream=stream), memory.read()) for _ in range(CALLS_OF_A_TRIAL)]

    fake.run_latest_first(True)
    assert run(overlapped(program)) == run(program)
