"""Files of version 1.0, recorded on an sm_90 GPU from `programs.py chain`, still open and run."""

import pytest
from backend import ROOT
from rerunning import run_plan, succeeds

DATA = ROOT / "tests" / "data"


@pytest.fixture(autouse=True)
def same_architecture(device):
    if device.arch != "90":
        pytest.skip("needs an sm_90 GPU")


@pytest.mark.parametrize(("name", "executions"), [("recording-1.0", 3), ("repro-1.0.zip", 1)])
def test_recording_and_archive(name, executions):
    assert succeeds("run", DATA / name).count("4 tensors and all") == executions


def test_plan():
    code = """
        import array, sys, cuda_graphkit as gk
        out = array.array("f", [0] * 16)
        gk.Plan.load(sys.argv[1]).run({1: out, 4: array.array("f", [5] * 16)})
        print(out[0])
    """
    done = run_plan(DATA / "plan-1.0.zip", code)
    assert done.stdout == "-26.0\n", done.stderr
