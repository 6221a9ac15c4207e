"""Libraries' kernels rerun in a process that imports no array library."""

from pathlib import Path

import pytest
from rerunning import recorded, succeeds
from support import gpu_library

from cuda_graphkit.repro.archive import Rerun
from cuda_graphkit.repro.storage import Recording

gpu_library("torch")
PROGRAMS = Path(__file__).with_name("framework_programs.py")


def test_stencil_attention_fp8_and_ragged_attention(tmp_path):
    pytest.importorskip("cupy")
    recording = recorded(tmp_path, "libraries", script=PROGRAMS)
    succeeds("extract", recording, "--all", "-o", tmp_path / "all.zip")
    for number in (1, 3, 4):
        text = succeeds("run", tmp_path / "all.zip", "--execution", number)
        assert "bit for bit" in text and "not checked" not in text and "changed no byte" not in text
    # The backward pass of attention adds atomically, in any order.
    assert "7 tensors match" in succeeds(
        "run", tmp_path / "all.zip", "--execution", 2, "--rtol", 0.02, "--atol", 0.02
    )

    found = Recording(recording)
    fp8, ragged = (Rerun(each, found.blob).document.tensors for each in found.executions[2:])
    assert "float8_e4m3fn" in [each.dtype for each in fp8]
    assert all(each.ragged_offset is ragged[0] for each in ragged[1:])


def test_llama_reruns_and_a_planted_nan_shrinks_to_its_kernel(tmp_path):
    pytest.importorskip("transformers")
    recording = recorded(tmp_path, "llama_with_a_nan", "--dump", "1,3", script=PROGRAMS)
    whole, small = tmp_path / "whole.zip", tmp_path / "small.zip"
    assert "bit for bit" in succeeds("run", recording, "--execution", 1)
    succeeds("extract", recording, "-o", whole)
    text = succeeds("shrink", whole, "--nan", "-o", small)
    assert "MulFunctor> in model.layers.17.post_attention_layernorm)" in text and "Wrote 1 of" in text
    print(text, whole.stat().st_size)
    assert small.stat().st_size < whole.stat().st_size / 10
    assert "bit for bit" in succeeds("run", small)
