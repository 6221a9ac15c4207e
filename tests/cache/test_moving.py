"""Arrays that are other ones at each call, with no help from the user."""

import collections
import ctypes
import hashlib
import os
import signal
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver
from cuda.core import Device, Stream
from kernels import Vector, add, checked, enqueue
from support import against_eager, filled, first, replays, until_replayed, values_of, window_on

import cuda_graphkit as gk
from cuda_graphkit.cache.capture import input_analysis
from cuda_graphkit.cache.features.numbers import by_value_parameter


def bump(x, stream, amount=1):
    enqueue("add", stream, x, np.float32(amount), np.int32(16))


def negated(x, stream):
    out = Device().allocate(64, stream=stream)
    enqueue("negate", stream, out, x, np.int32(16))
    return out


HOLDERS = {
    "an argument": (lambda x: x, lambda held: held),
    "a tuple in a dict": (lambda x: {"batch": (1, x)}, lambda held: held["batch"][1]),
    "an object": (lambda x: types.SimpleNamespace(items=[x]), lambda held: held.items[0]),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_array_that_never_comes_again(stream, holder):
    pack, unpack = HOLDERS[holder]

    def step(held, stream):
        bump(unpack(held), stream)
        return negated(unpack(held), stream)

    cached, inputs = gk.graphed(step, stream=stream), [filled(stream, value) for value in range(10)]
    packed = list(map(pack, inputs))
    results = list(map(cached, packed))
    assert [first(each) for each in results] == [-value for value in range(1, 11)]
    assert [first(each) for each in inputs] == list(range(1, 11))
    assert all(unpack(held) is x for held, x in zip(packed, inputs, strict=True))
    assert (cached.stats.captures, replays(cached)) == (1, 8)


@pytest.mark.parametrize("count", [4, 5, 8, 60, 110])
def test_more_arrays_than_one_kernel_copies(stream, count):
    cached = gk.graphed(lambda xs, stream: [bump(x, stream) or negated(x, stream) for x in xs], stream=stream)
    batches = [[filled(stream, start + index) for index in range(count)] for start in range(4)]
    for start, (xs, results) in enumerate(zip(batches, list(map(cached, batches)), strict=True)):
        assert (
            list(map(first, xs))
            == [-first(each) for each in results]
            == list(range(start + 1, start + 1 + count))
        )
    assert replays(cached) == 2


def test_state_that_stays_put_is_used_in_place(stream):
    weight = filled(stream, 2)
    cached = gk.graphed(lambda x, stream: (negated(weight, stream), negated(x, stream)), stream=stream)
    inputs = [filled(stream, value) for value in range(4)]
    assert [first(cached(x)[1]) for x in inputs] == [0, -1, -2, -3]
    (entry,) = next(iter(cached.cache._table.states.values())).entries()
    assert entry.info.moving == 1


def test_a_history_in_a_deque(stream):
    def program(wrap):
        past, held = collections.deque([filled(stream, value) for value in (1, 2, 3)], maxlen=3), []
        step = wrap(lambda stream: (bump(past[1], stream), past.append(negated(past[0], stream)))[1])
        for _ in range(8):
            step(stream=stream)
            held += past
        return list(map(first, held))

    assert replays(against_eager(program)[0]) == 6


@pytest.mark.filterwarnings("ignore::cuda_graphkit.errors.EagerFallbackWarning")
@pytest.mark.parametrize("options", [{}, {"check": "graph"}, {"copy_inputs": "state"}])
@pytest.mark.parametrize("make_lock", [threading.Lock, threading.RLock, threading.Condition])
def test_a_call_that_takes_a_lock_leaves_no_static_input_in_shared_objects(stream, make_lock, options):
    lock, state, seen = make_lock(), types.SimpleNamespace(), []

    def look():
        seen.append(state.x is inputs[len(seen)])

    def step(state, stream):
        look()
        with lock:
            bump(state.x, stream)

    inputs = [filled(stream, 0) for _ in range(8)]
    cached = gk.graphed(step, stream=stream, ignore=[look, seen], **options)
    for state.x in inputs:
        cached(state)
    assert seen == [True] * 8 and list(map(first, inputs)) == [1] * 8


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


@pytest.mark.filterwarnings("ignore::cuda_graphkit.errors.EagerFallbackWarning")
@pytest.mark.parametrize("skip", range(3))
@pytest.mark.parametrize(
    "name", ["cuMemAlloc", "cuMemcpyAsync", "cuGraphExecKernelNodeSetParams", "cuGraphLaunch"]
)
def test_a_driver_failure_while_feeding(fake, stream, name, skip):
    cached, inputs = gk.graphed(bump, stream=stream), [filled(stream, value) for value in range(8)]
    fake.fail(name, skip=skip)
    for x in inputs:
        cached(x)
    fake.stop_failing()
    assert list(map(first, inputs)) == list(range(1, 9))


def test_a_graph_that_feeds_replaces_the_one_that_did_not(stream):
    cached, inputs = gk.graphed(negated, stream=stream), [filled(stream, value) for value in range(5)]
    until_replayed(cached, lambda: cached(inputs[0]))
    assert [first(cached(x)) for x in inputs[::-1]] == [-4, -3, -2, -1, 0]
    assert (cached.stats.eager, cached.stats.captures, cached.stats.entries) == (1, 2, 1)


@pytest.mark.parametrize("options", [{}, {"audit": 2}])
def test_overlap_and_alignment_are_eagers(stream, options):
    def program(wrap):
        def step(x, y, stream):
            bump(x, stream)
            return negated(y, stream), int(x.handle) % 16, int(y.handle) - int(x.handle) == 16

        step, seen = wrap(step), []
        for start, distance in (
            [(0, 16)] * 4 + [(0, 4)] * 4 + [(1, 16)] * 4 + [(4, 0)] * 4 + [(0, 16), (0, 4)]
        ):
            whole = filled(stream, len(seen), count=64)
            out, *facts = step(window_on(whole, start), window_on(whole, start + distance), stream=stream)
            seen.append((values_of(out), facts, values_of(whole), whole))
        return [each[:3] for each in seen]

    cached, warned = against_eager(program, **options)
    assert replays(cached) >= 8 and not warned


def test_a_view_of_state_that_stays_put(stream):
    def program(wrap):
        state = filled(stream, 1, count=64)
        step = wrap(lambda x, stream: (bump(state, stream), negated(x, stream))[1])
        inputs = [filled(stream, value) for value in range(4)] + [window_on(state, 4)] * 4
        return [values_of(step(x, stream=stream)) for x in inputs]

    assert replays(against_eager(program)[0]) == 4


def test_an_array_that_is_also_reached_by_its_address(stream):
    def program(wrap):
        inputs = [filled(stream, value) for value in range(3)]
        address = int(inputs[1].handle)
        step = wrap(lambda x, stream: (bump(address, stream), negated(x, stream))[1])
        return [first(step(inputs[index], stream=stream)) for index in (0, 1, 2, 1, 0, 2, 1, 1, 1, 2)]

    cached, warned = against_eager(program)
    assert replays(cached) and not warned


def test_a_function_whose_work_all_goes_to_a_stream_that_cannot_be_seen(device, stream):
    hidden = device.create_stream()
    handle = int(hidden.handle)

    def program(wrap):
        state = types.SimpleNamespace(x=filled(stream, 0), y=filled(stream, 10))

        def step():
            bump(state.x, Stream.from_handle(handle))
            state.x, state.y = state.y, state.x
            return state.x

        step, arrays = wrap(step), (state.x, state.y)
        stream.sync()
        return [(arrays.index(step()), first(state.x), first(state.y)) for _ in range(6)]

    cached, warned = against_eager(program, stream=stream)
    assert replays(cached) == 0 and "enqueued nothing" in warned[0]


def test_a_returned_address_is_the_callers(stream):
    cached = gk.graphed(lambda x, stream: bump(x, stream) or [int(x.handle)], stream=stream)
    inputs = [filled(stream, 0) for _ in range(5)]
    with pytest.warns(gk.EagerFallbackWarning, match="an address that only the graph has"):
        assert [cached(x) for x in inputs] == [[int(x.handle)] for x in inputs]
    assert [first(x) for x in inputs] == [1] * 5


def test_code_that_takes_identities_gets_the_array_itself(stream):
    inputs = [filled(stream, 0) for _ in range(2)]
    amounts = {id(inputs[0]): 1, id(inputs[1]): 10}
    cached = gk.graphed(lambda x, stream: bump(x, stream, amounts[id(x)]), stream=stream)
    for x in inputs * 5:
        cached(x)
    assert [first(x) for x in inputs] == [5, 50]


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


def test_another_object_of_the_same_shape_needs_no_capture(stream):
    class State:
        def __init__(self):
            self.total = filled(stream, 0)

    cached, totals = gk.graphed(lambda state, stream: bump(state.total, stream), stream=stream), []
    for _ in range(6):
        state = State()
        for _ in range(4):
            cached(state)
        totals.append(state.total)
    assert [first(each) for each in totals] == [4] * 6
    assert (cached.stats.eager, cached.stats.captures) == (1, 2)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("text", "`extra`, which holds no array"),
        (None, "`x`, which cannot be copied: we cannot make a Vector"),
    ],
)
def test_copy_inputs_says_what_it_cannot_copy(stream, value, text):
    names, x = "extra" if value else ("x", "extra"), Vector([0])
    cached = gk.graphed(lambda x, extra, stream: add(x, 1, stream), stream=stream, copy_inputs=names)
    with pytest.warns(gk.EagerFallbackWarning, match=text) as caught:
        for _ in range(4):
            cached(x, value)
    assert (len(caught), x.read(), replays(cached)) == (1, [4], 2)


@pytest.mark.parametrize("generation", [0, 7])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_named_number_is_an_array(stream, by_keyword, generation):
    def step(out, t, stream):
        enqueue("negate", stream, out, t, np.int32(1))

    cached, out, seen = gk.graphed(step, stream=stream, copy_inputs="t"), filled(stream, 0), []
    for t in np.arange(8).tolist():
        args, kwargs = ((), {"t": t / 2}) if by_keyword else ((np.float32(t / 2),), {})
        cached(out, *args, **kwargs, generation=generation)
        seen.append(first(out))
    assert seen == [-t / 2 for t in range(8)] and (cached.stats.captures, replays(cached)) == (1, 6)


@pytest.mark.parametrize("start", [0, 5])
@pytest.mark.parametrize("first_number", [0, 3])
def test_a_named_number_that_a_kernel_takes_by_value_is_refused(stream, start, first_number):
    x = filled(stream, start)
    cached = gk.graphed(lambda x, t, stream: enqueue("add", stream, x, t, np.int32(16)), copy_inputs="t")
    for t in (first_number, 7):
        with pytest.raises(gk.AuditError, match=r"`t` in copy_inputs: .* by value"):
            cached(x, np.float32(t), stream=stream)
    assert first(x) == start


def test_a_named_number_that_a_call_does_not_use(stream):
    def step(x, t, is_forced, stream):
        enqueue("negate", stream, x, t, np.int32(1)) if is_forced else bump(x, stream)

    cached, x = gk.graphed(step, stream=stream, copy_inputs="t"), filled(stream, 0)
    assert [cached(x, t + 0.5, False) or first(x) for t in range(4)] == [1, 2, 3, 4]
    assert [cached(x, t + 0.5, True) or first(x) for t in range(3)] == [-0.5, -1.5, -2.5]
    assert replays(cached) == 3


def test_a_named_number_that_a_kernel_would_get_rounded_is_refused(stream):
    def step(out, t, stream):
        enqueue("negate", stream, out, t, np.int32(1))

    cached, out = gk.graphed(step, stream=stream, copy_inputs="t"), filled(stream, 0)
    cached(out, 1.7e9)
    with pytest.raises(gk.AuditError, match=r"1700000020\.0 as the float32 1700000000\.0"):
        cached(out, 1.7e9 + 20)
    assert first(out) == -1.7e9


@pytest.mark.parametrize(
    ("parameters", "number", "found"),
    [
        ("float *x, int n, const double t", 0.5, "const double t"),
        ("float *x,\n  real t", 0.5, "real t"),
        ("float *x, float t", np.float32(1), "float t"),
        ("float x[], const double* __restrict__ t, unsigned n, float dt", 0.5, None),
        ("float *x, double dt, long long step", 3, "long long step"),
        ("void", 0.5, None),
    ],
)
def test_the_parameters_that_could_take_a_number_by_value(parameters, number, found):
    source = f'extern "C" __global__ void __launch_bounds__(64) wave({parameters}) {{ f(1, 2); }}'
    assert by_value_parameter(source, number) == found


def upload(out, host, stream):
    checked(driver.cuMemcpyAsync(out.handle, host.ctypes.data, out.size, stream.handle))


@pytest.mark.parametrize("size", [16, 1 << 18])
def test_a_host_array_that_is_only_copied_is_fed(stream, size):
    cached, out = gk.graphed(upload, stream=stream), filled(stream, 0, count=size)
    for value in range(6):
        cached(out, np.full(size, value, np.float32))
        assert set(values_of(out)) == {value}
    assert (cached.stats.captures, replays(cached)) == (1, 4)


@pytest.mark.parametrize("size", [16, 1 << 20])
def test_a_host_array_that_is_also_read_is_compared(stream, size):
    def program(wrap):
        def step(out, host, stream):
            upload(out, host[:16], stream)
            bump(out, stream, host[-1])

        step, out = wrap(step), filled(stream, 0)
        inputs = [np.full(size, value, np.float32) for value in (1, 2, 3, 3, 3, 3, 4)]
        return [step(out, host, stream=stream) or first(out) for host in inputs]

    cached, warned = against_eager(program)
    assert replays(cached) == 2 if size == 16 else "`host` is a host array of 4194304 bytes" in warned[0]


READERS = {
    "an index": lambda host: float(host[-1]),
    "a reduction": lambda host: float(host.max()),
    "a buffer": lambda host: memoryview(host)[0],
    "a view": lambda host: float(np.asarray(host).view(np.int32)[3] % 5),
    "compiled code": lambda host: hashlib.md5(host).digest()[0],
}


@pytest.mark.filterwarnings("ignore::cuda_graphkit.errors.EagerFallbackWarning")
@pytest.mark.parametrize("can_track", [True, False])
@pytest.mark.parametrize("reader", READERS)
def test_any_read_of_a_host_array_is_noticed(monkeypatch, stream, reader, can_track):
    monkeypatch.setattr(input_analysis, "is_tracking_available", lambda: can_track)
    read = READERS[reader]

    def program(wrap):
        step = wrap(lambda out, host, stream: (upload(out, host, stream), bump(out, stream, read(host)))[0])
        out, inputs = filled(stream, 0), [np.full(16, value, "f") for value in (1, 1, 1, 2.5, 3.3, 1, 4.7)]
        return [step(out, host, stream=stream) or first(out) for host in inputs]

    against_eager(program)


def test_host_arrays_cost_no_file_descriptors_and_no_fault_handler(stream):
    def handler_and_files():
        action = ctypes.create_string_buffer(256)
        assert ctypes.CDLL(None).sigaction(signal.SIGSEGV, None, action) == 0
        seen.append((action.raw[:8], len(os.listdir("/proc/self/fd"))))

    def step(out, hosts, stream):
        handler_and_files()
        for host in hosts * 10:  # Otherwise the check would take longer than the call.
            upload(out, host, stream)

    seen, out = [], filled(stream, 0)
    cached = gk.graphed(step, stream=stream, ignore=[handler_and_files, seen])
    for value in range(4):
        cached(out, [np.full(16, value, "f") for _ in range(100)])
    assert (first(out), replays(cached)) == (3, 2)
    assert seen[1][0] == seen[0][0] and seen[1][1] < seen[0][1] + 50


def test_host_arrays_too_large_to_duplicate_run_eagerly(monkeypatch, stream):
    monkeypatch.setattr(input_analysis, "MOST_DUPLICATED_BYTES", 1 << 19)
    cached, out = gk.graphed(upload, stream=stream), filled(stream, 0)
    with pytest.warns(gk.EagerFallbackWarning, match="`host` is a host array of 1048576 bytes"):
        assert [cached(out, np.full(1 << 18, value, "f")) or first(out) for value in range(4)] == [0, 1, 2, 3]


def test_an_upload_from_pinned_memory_behind_a_pending_download(stream):
    address = checked(driver.cuMemAllocHost(64))
    pinned = np.ctypeslib.as_array((ctypes.c_float * 16).from_address(address))
    cached = gk.graphed(
        lambda out, host, stream: upload(out, host, stream) or bump(out, stream), stream=stream
    )
    outs, pinned[:] = [filled(stream, 0) for _ in range(8)], 0
    for out in outs:
        cached(out, pinned)
        enqueue("spin", stream, np.int64(2 * 10**7))
        checked(driver.cuMemcpyAsync(address, out.handle, 64, stream.handle))
    assert list(map(first, outs)) == list(range(1, 9)) and replays(cached) == 6
    checked(driver.cuMemFreeHost(address))


def test_a_named_host_array_is_fed_under_a_generation(stream):
    cached, out = gk.graphed(upload, stream=stream, copy_inputs="host"), filled(stream, 0)
    assert [cached(out, np.full(16, value, "f"), generation=3) or first(out) for value in range(5)] == [
        0,
        1,
        2,
        3,
        4,
    ]
    assert cached.stats.bypassed_replays == 3


def test_a_staging_buffer_that_ends_as_it_began(stream):
    def program(wrap):
        host, outs = np.zeros(16, np.float32), [filled(stream, 0), filled(stream, 0)]

        def step(stream):
            for value, out in enumerate(outs, 1):
                host[:] = value
                upload(out, host, stream)

        step = wrap(step)
        return [step(stream=stream) or list(map(first, outs)) for _ in range(8)]

    cached, warned = against_eager(program)
    assert replays(cached) == 0 and "it changes `host`" in warned[0]


def test_a_large_host_array_that_is_changed(stream):
    def program(wrap):
        def step(out, host, stream):
            host[-1] += 1
            upload(out, host[-16:], stream)

        step, out, host = wrap(step), filled(stream, 0), np.zeros(1 << 20, np.float32)
        return [step(out, host, stream=stream) or values_of(out)[-1] for _ in range(6)], host[-1]

    assert replays(against_eager(program)[0]) == 0


def test_a_profile_and_a_document_of_a_graph_that_feeds(stream):
    def step(x, stream):
        with gk.label("flip"):
            return negated(x, stream)

    cached, inputs = gk.graphed(step, stream=stream), [filled(stream, value) for value in range(7)]
    results = list(map(cached, inputs[:4]))
    with gk.profile() as prof:
        results += map(cached, inputs[4:])
    assert [first(each) for each in results] == [-value for value in range(7)]
    assert sorted((row.name, row.label, row.runs) for row in prof.report().nodes) == [
        *[("graphkit_copy", (), 3)] * 2,
        ("negate", ("flip",), 3),
    ]
    (document,) = cached.documents()
    assert {each.name for each in document.tensors} == {"x", "result"}


@pytest.mark.parametrize("listed", [slice(None), slice(8, None)])
def test_arrays_that_are_looked_up_by_their_address(stream, listed):
    def program(wrap):
        buffers = [filled(stream, 0) for _ in range(12)]
        amounts = {int(each.handle): 2 + index for index, each in enumerate(buffers[listed])}
        step = wrap(lambda x: bump(x, stream, amounts.get(int(x.handle), 1)))
        for each in buffers * 4:
            step(each)
        return [first(each) for each in buffers]

    cached, _ = against_eager(program, stream=stream)
    assert replays(cached)


def test_objects_that_are_hashed(stream):
    class Box:
        def __init__(self, x):
            self.x = x

    buffers = [Box(filled(stream, 0)) for _ in range(6)]
    step = gk.graphed(lambda box: (bump(box.x, stream), hash(box))[1], stream=stream)
    assert [step(each) for each in buffers * 4] == [hash(each) for each in buffers * 4]
    assert [first(each.x) for each in buffers] == [4] * 6 and replays(step)


def test_arrays_that_only_reflection_finds_are_fed(stream):
    def program(wrap):
        def step(batch):
            for each in vars(batch).values():
                bump(each, stream)

        batches, step = [types.SimpleNamespace(unnamed=filled(stream, each)) for each in range(8)], wrap(step)
        return [(step(each), values_of(each.unnamed)) for each in batches]

    assert replays(against_eager(program, stream=stream)[0]) >= 5
