"""Every kernel of a 30-layer Llama decode step finds its node and module, from each source."""

import shutil
from pathlib import Path

import pytest
from nsight import nsight_export
from support import child_environment, gpu_library, run_python

from cuda_graphkit.profiling.report import report_of_files

gpu_library("transformers")
pytestmark = pytest.mark.gpu("PyTorch's profiler and Nsight")
PROGRAMS = Path(__file__).with_name("framework_programs.py")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    done = run_python(PROGRAMS, "llama_profiled", folder)
    assert done.returncode == 0, done.stderr
    return folder


def check_attribution(report):
    (view,) = report._joined.sites.views
    assert len(report.nodes) == len(view.flat) > 1400 and {row.runs for row in report.nodes} <= {20, 21}
    assert report.counts.unresolved == report.counts.dropped == 0
    # Only the choice of the next token lies outside the model.
    assert all(row.label[0] == "LlamaForCausalLM" for row in report.nodes[:-2])
    assert (
        sum(row.label[-1:] == (f"model.layers.{n}.mlp.down_proj",) for row in report.nodes for n in range(30))
        >= 30
    )


def test_our_recorder_and_pytorchs(folder):
    ours = report_of_files(folder / "own.json.gz", [], None)
    theirs = report_of_files(folder / "pytorch.json.gz", [folder / "pytorch"], None)
    check_attribution(ours)
    check_attribution(theirs)
    assert [row.tools_id for row in ours.nodes] == [row.tools_id for row in theirs.nodes]


@pytest.mark.skipif(not shutil.which("nsys"), reason="needs Nsight Systems")
def test_nsight_systems(folder):
    export = nsight_export(folder, PROGRAMS, "llama_traced", folder, env=child_environment())
    check_attribution(report_of_files(export, [folder / "nsight"], None))
