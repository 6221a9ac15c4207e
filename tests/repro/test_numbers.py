import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from cuda_graphkit.document import Tid
from cuda_graphkit.document.model import Tensor
from cuda_graphkit.repro._numbers import differences, has_new_nan, mark_old_nans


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
        ("int16", b"\xff\xff", -1),
    ],
)
def test_values_are_decoded(dtype, bits, value):
    tensor = Tensor(Tid(1), dtype, len(bits), (), (), 0)
    assert differences(bytes(len(bits)), bits, tensor, 0, 0) == (1, ((), 0, value))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_new_nan_is_found(dtype):
    before = np.ones(8, dtype)
    after = before * 3
    assert not has_new_nan(before.tobytes(), after.tobytes(), dtype == "float16")
    after[2] = np.nan
    assert has_new_nan(before.tobytes(), after.tobytes(), dtype == "float16")


def test_a_marked_nan_is_still_one():
    memory = bytearray(np.array([1, np.nan], "f").tobytes())
    fresh = bytes(memory)
    assert mark_old_nans(memory) and has_new_nan(memory, fresh, False)
    assert np.isnan(np.frombuffer(memory, "f")).tolist() == [False, True]
