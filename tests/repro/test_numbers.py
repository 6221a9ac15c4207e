import math
from operator import methodcaller

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from cuda_graphkit.document import Tid
from cuda_graphkit.document.model import Tensor
from cuda_graphkit.repro._numbers import (
    INF,
    MINUS_INF,
    NAN,
    differences,
    make_finite,
    mark_nans,
    new_non_finite,
    scan_tensor,
)


@given(st.data(), st.sampled_from(["float16", "float32", "float64"]), st.sampled_from([0.5, 4.0]))
def test_tolerances_agree_with_numpy(data, dtype, atol):
    values = arrays.arrays(
        dtype,
        (3, 5),
        elements=st.sampled_from([0, 6e-8, 1, -1.25, 5, math.inf, math.nan]).map(np.dtype(dtype).type),
    )
    a, b = data.draw(values), data.draw(values)
    view = np.s_[::2, ::-2]
    tensor = Tensor(Tid(1), dtype, a.itemsize, a[view].shape, a[view].strides, 4 * a.itemsize)
    wrong = ~np.isclose(b[view].astype(float), a[view].astype(float), 0.125, atol, equal_nan=True)
    count, example = differences(a.tobytes(), b.tobytes(), tensor, 0.125, atol)
    assert count == wrong.sum()
    assert example is None or list(example[0]) == np.argwhere(wrong)[0].tolist()


@pytest.mark.parametrize(
    ("dtype", "bits", "value"),
    [
        ("bfloat16", b"\xc0\xbf", -1.5),
        ("float8_e4m3fn", b"\x7e", 448),
        ("float8_e5m2", b"\x7b", 57344),
        ("float8_e5m2fnuz", b"\x40", 1),
        ("int16", b"\xff\xff", -1),
    ],
)
def test_values_are_decoded(dtype, bits, value):
    tensor = Tensor(Tid(1), dtype, len(bits), (), (), 0)
    assert differences(bytes(len(bits)), bits, tensor, 0, 0) == (1, ((), 0, value))


def bfloat16(values):
    return (values.astype("f").view("I") >> 16).astype("H")


def random(count=1 << 16):
    return np.random.default_rng(0).normal(size=count)


CASTS = {
    "bfloat16": bfloat16,
    **{name: methodcaller("astype", name) for name in ("float16", "float32", "float64")},
}


@pytest.mark.parametrize("dtype", CASTS)
@pytest.mark.parametrize("at", range(1000, 1004))
def test_a_lone_nan_or_infinity_is_found_without_its_type(dtype, at):
    values, before = random(), CASTS[dtype](random() * 3).tobytes()
    for value, kind in ((1, 0), (np.inf, INF), (-np.inf, 0), (np.nan, NAN)):
        values[at] = value
        after = CASTS[dtype](values)
        if dtype == "float16" and kind == NAN:
            after.view("H")[at] = 0x7FFF  # as a GPU makes it
        assert new_non_finite(before, after.tobytes()) == kind
        assert new_non_finite(after.tobytes(), after.tobytes()) == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.view("complex128"),
        lambda x: x.astype("f"),
        lambda x: x.astype("f").astype("d") + x[::-1].astype("f"),
        lambda x: x.astype("e").astype("f") * x[::-1].astype("e").round(1),
        lambda x: np.maximum(x, 0).astype("f"),
        lambda x: np.linspace(1, 1.01, len(x), dtype="f"),
        lambda x: np.linspace(1, 1.0001, len(x)),
        lambda x: np.arange(len(x), dtype="i"),
        lambda x: np.arange(len(x), dtype="q"),
        lambda x: (abs(x) * 30000).astype("q"),
        lambda x: np.where(x > 3, 2**31 - 1, (x * 99).astype("i")).astype("i"),
        lambda x: np.where(x > 0, 2**63 - 1, -1),
        lambda x: (x * 40).clip(-128, 127).astype("b"),
        lambda x: np.random.default_rng(1).integers(0, 2**63, len(x)),
        lambda x: 0x7F80_0000_0000 + 512 * np.arange(len(x)),
    ],
)
def test_mantissas_and_integers_are_not_taken_for_nans(make):
    data = make(random(1 << 20)).tobytes()
    assert new_non_finite(bytes(len(data)), data) == 0
    assert not mark_nans(bytearray(data))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_marked_nan_is_still_one_and_can_be_made_finite(dtype):
    memory = bytearray(np.array([1, 1, np.nan, np.nan, 2, 2, -np.inf, 2], dtype).tobytes())
    fresh, values = bytes(memory), np.frombuffer(memory, dtype)
    assert mark_nans(memory) and new_non_finite(memory, fresh) == NAN
    assert np.isnan(values).nonzero()[0].tolist() == [2, 3]
    assert (
        not make_finite(memory, INF)
        and make_finite(memory, MINUS_INF)
        and values[6] == -1
        and np.isnan(values[2])
    )
    assert make_finite(memory, NAN) and np.isfinite(values).all()


@pytest.mark.parametrize(
    ("dtype", "bad", "kind", "one"),
    [
        ("float8_e4m3fn", 0xFF, NAN, 0x38),
        ("float8_e4m3fnuz", 0x80, NAN, 0x40),
        ("float8_e5m2", 0x7D, NAN, 0x3C),
        ("float8_e5m2", 0x7C, INF, 0x3C),
        ("float8_e5m2", 0xFC, MINUS_INF, 0x3C),
        ("float8_e8m0fnu", 0xFF, NAN, 0x7F),
        ("uint8", 0xFF, 0, 0xFF),
    ],
)
def test_fp8_is_read_by_its_type(dtype, bad, kind, one):
    tensor, data = Tensor(Tid(1), dtype, 1, (2,), (2,), 0), bytearray([1, bad, bad])
    assert scan_tensor(bytes(3), data, tensor, 0) == kind
    assert scan_tensor(bytes(data), data, tensor, 0) == kind & NAN
    assert scan_tensor(None, data, tensor, NAN | INF | MINUS_INF) == kind and data == bytes([1, bad, one])
