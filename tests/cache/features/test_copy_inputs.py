"""Arrays and numbers that `copy_inputs=` names."""

import numpy as np
import pytest
from cuda.core import Buffer
from kernels import Vector, add, enqueue
from support import (
    bump,
    filled,
    first,
    negated_square,
    replays,
    until_replayed,
    upload,
)

import cuda_graphkit as gk
from cuda_graphkit.cache.features.numbers import by_value_parameter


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


def test_a_named_host_array_is_copied_under_a_generation(stream):
    cached, out = gk.graphed(upload, stream=stream, copy_inputs="host"), filled(stream, 0)
    assert [cached(out, np.full(16, value, "f"), generation=3) or first(out) for value in range(5)] == [
        0,
        1,
        2,
        3,
        4,
    ]
    assert cached.stats.bypassed_replays == 3
