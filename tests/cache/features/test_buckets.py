"""Buckets on NumPy arrays, which need no GPU. tests/frameworks has them on the device."""

import collections
import dataclasses
import os
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver
from kernels import Vector, add, checked
from support import against_eager, replays

import cuda_graphkit as gk

pytestmark = [
    pytest.mark.usefixtures("device"),
    pytest.mark.filterwarnings(
        "ignore:.*runs (eagerly|without padding):cuda_graphkit.errors.EagerFallbackWarning"
    ),
]
ROWS = {"axes": "rows", "rows": [4, 8]}
GRID = {"axes": "rows columns", "rows": [4, 8], "columns": [4]}
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Result:
    values: object
    totals: object


class Tally:
    """Small numbers in a pipe, from which no undoing of a call can take them back."""

    def __init__(self):
        self.reader, self.writer = os.pipe()

    def __del__(self):
        os.close(self.reader), os.close(self.writer)

    def append(self, number):
        os.write(self.writer, bytes([number]))

    def read(self):
        return list(os.read(self.reader, 1000))


def test_results_are_cut_back_wherever_they_are():
    cached = gk.graphed(
        lambda batch: {"a": [Result(batch["x"] * 2, Pair(batch["x"].sum(1), 3))], "b": batch}, buckets=GRID
    )
    for rows, columns in [(3, 2), (4, 4), (5, 4), (8, 1), (9, 3), (0, 2), (3, 3)]:
        batch = {"x": np.arange(rows * columns, dtype=float).reshape(rows, columns)}
        found = cached(batch)
        (result,) = found["a"]
        assert found["b"] is batch and result.values.flags.c_contiguous and result.totals.second == 3
        assert result.values.tolist() == (batch["x"] * 2).tolist()
        assert result.totals.first.tolist() == batch["x"].sum(1).tolist()


def test_each_argument_has_its_axes_and_its_pad():
    spec = {**GRID, "axes": {"x": "rows columns", "y": "_ rows"}, "pad": {"x": -np.inf}, "results": "rows"}
    cached = gk.graphed(lambda x, y, scale: x.max(1) * scale[0] + y[0], buckets=spec)
    for rows in (3, 2, 7):
        assert cached(-np.ones((rows, 3)), np.ones((2, rows)), np.full(5, 3.0)).tolist() == [-2] * rows


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x: {"mean": x.mean(0)[:1]}, r"`result\['mean'\]` differs by"),
        (lambda x: Result(x, x.T), r"`result.totals` has the shape"),
        (lambda x: len(x), "`result` is 4 instead of 3"),
        (lambda x: np.log(x + 1e-300).min(0, keepdims=True), "`result` differs"),
    ],
)
def test_a_difference_is_an_error_every_time(function, text):
    cached = gk.graphed(function, buckets=ROWS)
    for _ in range(2):
        with pytest.raises(gk.AuditError, match=text):
            cached(np.full((3, 2), 2.0))


def test_padding_that_changes_an_array_which_eager_leaves_alone():
    zeros = np.zeros(1, int)

    def count(x):
        zeros[0] += (x == 0).sum()

    with pytest.raises(gk.AuditError, match="`zeros` has other values"):
        gk.graphed(count, buckets=ROWS)(np.ones(3))


def test_state_that_is_reached_through_overlapping_views():
    def program(wrap):
        whole = np.zeros(4)
        head, tail = whole[:3], whole[1:]

        def step(x):
            head[:] += x.sum()
            tail[:] += whole[0]

        wrap(step, buckets=ROWS)(np.ones(3))
        return whole.tolist()

    against_eager(program)


def test_rounding_in_an_array_which_eager_leaves_alone():
    mean = np.ones(1)

    def store(x):
        mean[0] = 1 + 1e-12 * (len(x) - 3)

    gk.graphed(store, buckets=ROWS)(np.ones(3))
    assert mean.tolist() == [1 + 1e-12]


def test_padding_that_changes_an_array_which_cannot_be_padded(stream):
    rows = Vector([0])
    cached = gk.graphed(lambda x, stream: add(rows, len(x), stream), buckets=ROWS, stream=stream)
    with pytest.raises(gk.AuditError, match="`rows` has other bytes"):
        cached(np.ones(3))


def test_a_tolerance_of_ones_own():
    assert (
        gk.graphed(lambda x: x + x.mean(), buckets={**ROWS, "tolerance": 0.2})(np.ones(3)).tolist()
        == [1.75] * 3
    )


def test_a_bucket_is_compared_again_when_another_axis_is_padded():
    cached = gk.graphed(lambda x: x.mean(1), buckets=GRID)
    assert cached(np.ones((3, 4))).tolist() == [1] * 3
    with pytest.raises(gk.AuditError):
        cached(np.ones((3, 3)))


def test_a_bucket_is_compared_again_when_a_call_is_padded_more():
    cached = gk.graphed(lambda x: x + np.sort(x)[2], buckets={"axes": "n", "n": [64]})
    assert cached(np.ones(63)).tolist() == [2] * 63
    for size in (40, 40, 60):
        with pytest.raises(gk.AuditError, match="differs by"):
            cached(np.ones(size))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_little_padding_that_leaks_does_not_pass_for_rounding(dtype):
    cached = gk.graphed(lambda x: x + x.mean(), buckets={"axes": "n", "n": [1024]})
    for size in (1022, 1023, 1022):
        assert set(cached(np.ones(size, dtype)).tolist()) == {2}
    with pytest.raises(gk.AuditError, match="differs by"):
        cached(np.ones(40, dtype))


def test_rounding_in_a_barely_padded_call_is_accepted_once_more_padding_has_shown_no_more():
    def step(x):
        return x + 1e-3 * (len(x) == 1024)

    cached = gk.graphed(step, buckets={"axes": "n", "n": [1024]})
    results = [cached(np.ones(size, "f"))[0] for size in (1023, 500, 1023)]
    assert results == pytest.approx([1, 1.001, 1.001], abs=1e-6)


def test_a_bucket_is_compared_again_in_another_state():
    model = types.SimpleNamespace(training=False)
    cached = gk.graphed(lambda x: x - x.mean() if model.training else x * 2, buckets=ROWS)
    assert cached(np.ones(3)).tolist() == [2] * 3
    model.training = True
    with pytest.raises(gk.AuditError):
        cached(np.ones(3))


@pytest.mark.parametrize("pad", [0, 5])
@pytest.mark.parametrize("blank", [0, None])
def test_an_example_of_zeros_or_of_padding_proves_nothing(pad, blank):
    def step(x, mask):
        return mask * ((x - pad) * x).mean()

    cached = gk.graphed(step, buckets={**ROWS, "pad": pad})
    for _ in range(2):
        assert cached(np.full(3, float(pad if blank is None else blank)), np.ones(3)).tolist() == [0] * 3
    with pytest.raises(gk.AuditError):
        cached(np.full(3, 2.0), np.ones(3))


def test_an_argument_that_is_always_zero_is_not_compared_again():
    def step(x, kinds):
        lengths.append(len(x))
        return x + kinds

    lengths = Tally()
    cached = gk.graphed(step, buckets=ROWS, ignore=[lengths])
    cached(np.ones(3), np.zeros(3))
    lengths.read()
    assert cached(np.ones(3), np.zeros(3)).tolist() == [1] * 3 and lengths.read() == [4]


def test_a_result_that_is_shorter_than_its_input():
    cached = gk.graphed(lambda x: x[: len(x) // 3 * 3 : 3] * 2, buckets={"axes": "n", "n": [32]})
    assert [len(cached(np.ones(size))) for size in (31, 30, 31)] == [10] * 3
    with pytest.raises(gk.AuditError, match=r"has the shape \(10,\)"):
        cached(np.ones(20))


def test_the_shapes_are_checked_for_each_new_size():
    cached = gk.graphed(lambda x: x[: len(x) // 2 * 2] * 2, buckets={"axes": "n", "n": [16]})
    with pytest.warns(gk.EagerFallbackWarning, match=r"the shape \(9,\) instead of \(8,\)"):
        assert [len(cached(np.ones(size))) for size in (4, 10, 9, 9, 10, 5)] == [4, 10, 8, 8, 10, 4]


def test_an_error_for_padding_leaves_the_state_as_it_was():
    total = np.zeros(1)

    def step(x):
        total[0] += len(x)

    with pytest.raises(gk.AuditError, match="`total`"):
        gk.graphed(step, buckets=ROWS)(np.ones(3))
    assert total.tolist() == [0]


@pytest.mark.parametrize("is_ignored", [False, True])
def test_a_host_array_whose_memory_the_call_frees(is_ignored):
    log = np.zeros(1 << 17)

    def step(x):
        log.resize(len(log) + (1 << 20), refcheck=False)
        return x * 2

    cached = gk.graphed(step, buckets=ROWS, ignore=[log] * is_ignored)
    assert cached(np.ones(3)).tolist() == [2] * 3 and len(log) == 9 << 17


@pytest.mark.parametrize("turn", [0, 1])
def test_a_comparison_does_not_undo_another_threads_write(turn):
    progress, turns = np.zeros(1), Tally()

    def let_the_neighbour_write():
        if os.read(turns.reader, 1)[0] == turn:
            pool.submit(progress.__iadd__, 1).result()

    def step(x):
        let_the_neighbour_write()
        return x * len(progress)

    for each in range(4):
        turns.append(each)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        cached = gk.graphed(step, buckets=ROWS, ignore=[let_the_neighbour_write])
        assert cached(np.ones(3)).tolist() == [1] * 3
    assert progress.tolist() == [1]


def test_a_call_that_fails_only_when_it_is_padded():
    with pytest.raises(gk.AuditError, match="it raises ValueError: cannot reshape"):
        gk.graphed(lambda x: x.reshape(3, 1), buckets=ROWS)(np.ones(3))


def test_a_call_that_fails_has_its_effects_once():
    state = types.SimpleNamespace(calls=0)

    def step(x):
        state.calls += 1
        return x[7]

    with pytest.raises(IndexError):
        gk.graphed(step, buckets=ROWS)(np.ones(3))
    assert state.calls == 1


@pytest.mark.parametrize("communicates", [False, True])
def test_no_rank_repeats_a_collective(monkeypatch, communicates):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", types.ModuleType("mpi4py.MPI"))
    lengths = Tally()

    def allreduce(x):
        lengths.append(len(x))
        return x * 2

    def local(x):
        lengths.append(len(x))
        return x * 2

    cached = gk.graphed(allreduce if communicates else local, buckets=ROWS, ignore=[lengths])
    for size in (8, 5, 5, 5, 6):
        cached(np.ones(size))
    assert lengths.read() == ([8, 5, 5, 5, 6] if communicates else [8, 5, 8, 8, 8, 8, 6])


def test_one_array_for_two_arguments_that_are_padded_differently():
    cached = gk.graphed(lambda x, y: x.sum() + y.prod(), buckets={**ROWS, "pad": {"y": 1}})
    x = np.full(3, 2.0)
    assert cached(x, x.copy()) == cached(x, x) == 14


@pytest.mark.parametrize("axes", ["rows", {"x": "rows"}])
def test_arguments_that_overlap_after_the_comparison(axes):
    def step(x, y):
        x += 1
        return x * y[:1]

    cached, x = gk.graphed(step, buckets={**ROWS, "axes": axes}), np.ones(3)
    assert cached(x.copy(), x.copy()).tolist() == [2] * 3
    assert (cached(x, x[:]).tolist(), x.tolist()) == ([4] * 3, [2] * 3)


@pytest.mark.parametrize("hide", [lambda x: collections.deque([x]), lambda x: iter([x]), memoryview])
def test_a_result_that_cannot_be_cut_is_an_error(hide):
    with pytest.raises(gk.AuditError, match="neither cut nor compared"):
        gk.graphed(lambda x: [hide(x * 2), [], {}], buckets=ROWS)(np.ones(3))


@pytest.mark.parametrize("is_first", [False, True])
def test_an_argument_that_is_a_view_of_the_functions_state(is_first):
    def program(wrap):
        state = types.SimpleNamespace(buffer=np.zeros(3), uses_spare=False, spare=np.zeros(3))

        def step(x):
            target = state.spare if state.uses_spare else state.buffer
            target += 1
            return x * 1

        cached = wrap(step, buckets=ROWS)
        seen = [] if is_first else [cached(np.ones(3)), cached(np.ones(3))]
        seen += [cached(state.buffer[:]), cached(np.ones(3))]
        state.buffer = np.full(3, 7.0)
        seen += [cached(state.buffer)]
        state.uses_spare = True
        seen += [cached(state.spare[:]) for _ in range(3)]
        return [each.tolist() for each in (*seen, state.buffer, state.spare)]

    against_eager(program)


def test_the_comparison_does_not_double_effects(stream):
    state, total, random = types.SimpleNamespace(calls=0, log=[]), Vector([0]), np.random.default_rng(0)

    def step(x, stream):
        state.calls += 1
        state.log.append(random.random())
        add(total, 1, stream)
        x += 1
        return x

    cached, x = gk.graphed(step, stream=stream, buckets=ROWS), np.zeros(3)
    assert cached(x) is x and cached(x) is x
    assert (state.calls, total.read(), x.tolist()) == (2, [2], [2, 2, 2])
    assert state.log == np.random.default_rng(0).random(2).tolist()


@pytest.mark.parametrize("is_in_place", [False, True])
def test_state_that_padding_changes_is_an_error(is_in_place):
    state = types.SimpleNamespace(mean=np.zeros(1))

    def step(x):
        if is_in_place:
            state.mean[:] = x.mean()
        else:
            state.mean = x.mean(keepdims=True)

    with pytest.raises(gk.AuditError, match=r"`state\.mean"):
        gk.graphed(step, buckets=ROWS)(np.ones(3))


def test_a_function_that_cannot_run_twice_is_not_padded(capsys):
    cached = gk.graphed(lambda x: print(len(x)), buckets=ROWS)
    with pytest.warns(gk.EagerFallbackWarning, match="runs without padding"):
        for _ in range(4):
            cached(np.ones(3))
    assert capsys.readouterr().out == "3\n" * 4


def test_buckets_that_are_captured_at_start_up_replay_at_once(stream):
    out = Vector([0] * 8)

    def step(x, stream):
        checked(driver.cuMemsetD32Async(out.address, 0, 8, stream.handle))
        checked(driver.cuMemcpyAsync(out.address, x.ctypes.data, x.nbytes, stream.handle))

    cached = gk.graphed(step, stream=stream, buckets=ROWS)
    cached.capture_buckets(np.ones(2, np.float32))
    before = cached.stats
    for size in (8, 1, 5, 4, 3, 7):
        cached(np.full(size, size, np.float32))
        assert out.read() == [size] * size + [0] * (8 - size)
    assert (cached.stats.eager, cached.stats.captures, replays(cached)) == (before.eager, 2, 6)


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        ([4, 8], "takes a dict"),
        ({"rows": [4]}, "takes a dict"),
        ({"axes": "rows"}, "no sizes for"),
        ({"axes": "_"}, "no argument's axes"),
        ({**ROWS, "colums": [2]}, "colums"),
        ({"axes": "rows", "rows": [0]}, "positive sizes"),
        ({"axes": "rows", "rows": 4}, "positive sizes"),
        ({"axes": 0, "rows": [4]}, "takes a text"),
        ({**ROWS, "tolerance": -1}, "tolerance"),
        ({**ROWS, "pad": float("nan")}, "other than NaN"),
        ({**ROWS, "axes": {"x": "rows", "y": "_ rows"}}, '"results"'),
    ],
)
def test_a_bad_spec(spec, text):
    with pytest.raises((TypeError, ValueError), match=text):
        gk.graphed(len, buckets=spec)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: gk.graphed(lambda x, y: x, buckets=ROWS)(np.ones(2), np.ones(3)), "2 in `x` and 3 in `y`"),
        (lambda: gk.graphed(lambda x: x, buckets=ROWS)(Vector([1])), "cannot pad `x`, a Vector"),
        (lambda: gk.graphed(lambda x: x, buckets={**ROWS, "pad": {"z": 1}})(np.ones(2)), "no such parameter"),
        (lambda: gk.graphed(lambda x: x).capture_buckets(np.ones(2)), "buckets="),
        (lambda: gk.graphed(lambda x: x, buckets=ROWS).capture_buckets(3), "an example call"),
        (
            lambda: gk.graphed(lambda x: x, buckets=ROWS, max_entries=1).capture_buckets(np.ones(2)),
            "max_entries",
        ),
        (lambda: gk.graphed(lambda x: x * 2, buckets=ROWS).capture_buckets(np.ones(2)), "was not captured"),
    ],
)
def test_a_bad_call(call, text):
    with pytest.raises((TypeError, ValueError, gk.CaptureError), match=text):
        call()
