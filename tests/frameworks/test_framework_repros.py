"""Libraries' kernels rerun in a process that imports no array library."""

import re
from pathlib import Path

import pytest
from rerunning import recorded, repro, succeeds
from support import gpu_library

from cuda_graphkit.repro.archive import Rerun, open_archive
from cuda_graphkit.repro.storage import Recording

torch = gpu_library("torch")
THEIRS = Path(__file__).with_name("repro_programs.py")
PROGRAMS = Path(__file__).with_name("framework_programs.py")


@pytest.mark.gpu("CuPy")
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


@pytest.mark.gpu("values")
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


def test_pytorch_s_own_launches_are_logged_and_the_cache_s_only_once(tmp_path):
    found = Recording(recorded(tmp_path, "theirs_then_ours", "--dump", "none", script=THEIRS))
    assert [each.gid == found.executions[0].gid for each in found.executions] == [True] * 2 + [False] * 3


@pytest.mark.gpu("cuDNN")
@pytest.mark.parametrize(
    "name",
    ["flash_ragged", "cudnn_lengths", "cudnn_ragged", "cudnn_fp8", "cudnn_fp8_lengths", "cudnn_fp8_ragged"],
)
def test_attention_forward_and_backward(tmp_path, name):
    if name.startswith("cudnn"):
        pytest.importorskip("cudnn")
    if "fp8" in name and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs Hopper or later")
    recording, archive = recorded(tmp_path, name, script=THEIRS), tmp_path / "both.zip"
    succeeds("extract", recording, "--all", "-o", archive)
    executions, blobs = open_archive(archive)
    assert len(executions) == (1 if name == "cudnn_fp8_ragged" else 2)
    # The backward pass adds atomically, in any order. One step of FP8 is an eighth.
    tolerance = "--rtol", 0.125 if "fp8" in name else 0.02, "--atol", 0.02
    passes = (("q", "o"), (), "tensors and all"), (("dQ", "dK", "dV"), tolerance, "tensors match within")
    for execution, (names, options, verdict) in zip(executions, passes, strict=False):
        tensors = {each.name: each for each in Rerun(execution, blobs).document.tensors}
        for tensor in map(tensors.get, names):
            assert (tensor.dtype == "float8_e4m3fn") == ("fp8" in name)
            assert tensor.ragged_offset is (tensors["offsets"] if "ragged" in name else None)
        text = succeeds("run", archive, "--execution", execution.number, *options)
        assert f"{len(tensors)} {verdict}" in text and "changed no byte" not in text
    # The statistics of padded rows are negative infinities.
    status, text = repro("shrink", archive, "--execution", 1, "--nan", "-o", tmp_path / "small.zip")
    assert status == 2 and "No node yields a NaN" in text


@pytest.mark.gpu("values")
def test_only_the_overflow_is_blamed(tmp_path):
    recording, small = (
        recorded(tmp_path, "sound", script=THEIRS, args=["overflowing"]),
        tmp_path / "small.zip",
    )
    assert "Execution 7 is the first" in succeeds("extract", recording, "--nan", "-o", tmp_path / "bad.zip")
    text = succeeds("shrink", tmp_path / "bad.zip", "--nan", "-o", small)
    assert re.search(r"overflows is node \d+ \(.* in culprit\). Its infinity leads to a NaN", text), text
    for number in (1, 2, 3, 4, 6):
        assert (
            "No node yields a NaN"
            in repro("shrink", recording, "--execution", number, "--nan", "-o", small)[1]
        )


@pytest.mark.gpu("CuPy")
def test_cupy_s_own_launches_of_ffts_and_of_a_kernel_with_constant_memory(tmp_path):
    pytest.importorskip("cupy")
    text = succeeds("run", recorded(tmp_path, "cupy_fft", script=THEIRS))
    assert text.count("bit for bit") == 8 and "changed no byte" not in text
