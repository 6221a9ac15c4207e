"""Finding the first bad execution, and the node behind it."""

import pytest
from rerunning import recorded, repro, succeeds


@pytest.mark.parametrize(
    ("factor", "tensors", "symptom", "result"),
    [
        (0, "declared", "a NaN in tensor 1 (out)", "a NaN in node 3 (scale)"),
        (0, "none", "in the allocation at", "a NaN in node 3 (scale)"),
        (1, "declared", "an infinity in tensor 1 (out)", "an infinity in tensor 1 (out)"),
        (1, "masked", "an infinity in tensor 1 (out)", "an infinity in tensor 1 (out)"),
        (1, "none", "an infinity in the allocation at", "an infinity in the allocation at"),
    ],
)
def test_the_first_bad_dump_shrinks_to_the_overflow_and_not_to_a_mask(
    tmp_path, factor, tensors, symptom, result
):
    recording = recorded(tmp_path, "diverging", "--keep-last", 5, args=(factor, tensors))
    first, small = tmp_path / "first.zip", tmp_path / "small.zip"
    text = succeeds("extract", recording, "--nan", "-o", first)
    assert "Execution 7 is the first dump with" in text and symptom in text
    text = succeeds("shrink", first, "--nan", "-o", small)
    assert f"overflows is node 2 (square in culprit). Its infinity leads to {result}" in text
    assert "Wrote 1 of 5" in text and "bit for bit" in succeeds("run", small)
    assert "No node yields a NaN" in repro("shrink", recording, "--execution", 6, "--nan", "-o", small)[1]


def test_negative_infinities_that_the_first_dump_has_count_last(tmp_path):
    recording, first = recorded(tmp_path, "diverging", args=(-1, "masked")), tmp_path / "first.zip"
    text = succeeds("extract", recording, "--nan", "-o", first)
    assert "Execution 7 is the first dump with a negative infinity in tensor 1 (out)" in text
    text = succeeds("shrink", first, "--nan", "-o", tmp_path / "small.zip")
    assert "overflows is node 2 (square in culprit). Its infinity leads to a negative infinity" in text
    text = succeeds("extract", recording, "--execution", 1, "--nan", "-o", first)
    assert "a negative infinity in tensor 2 (mask)" in text
    status, text = repro("shrink", first, "--nan", "-o", tmp_path / "small.zip")
    assert status == 2 and "No node yields a NaN or overflows" in text and "as a mask does" in text


def test_an_infinity_from_an_earlier_execution_is_said_to_be_one(tmp_path):
    small = tmp_path / "small.zip"
    text = succeeds(
        "shrink", recorded(tmp_path / "a", "diverging", args=(0, "declared")), "--nan", "-o", small
    )
    assert "yields a NaN is node 3 (scale). It comes from a NaN or an infinity that was there before" in text


def test_sound_dumps_have_no_first_nan(tmp_path):
    recording = recorded(tmp_path, "diverging", "--dump", "1-6", args=(0, "none"))
    status, text = repro("extract", recording, "--nan", "-o", tmp_path / "no.zip")
    assert status == 2 and "No dump has a NaN" in text


def test_a_negative_overflow_is_no_mask(tmp_path):
    text = succeeds("shrink", recorded(tmp_path, "negative_overflow"), "--nan", "-o", tmp_path / "small.zip")
    assert "overflows is node 0 (scale)" in text
