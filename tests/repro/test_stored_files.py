"""Files of each released version still open and run. They hold sm_90 kernels, and come from programs.py."""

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


def test_plan_with_edge_data_and_launch_attributes():
    code = """
        import sys, cuda_graphkit as gk
        (plan := gk.Plan.load(sys.argv[1])).run({})
        document = plan._executable.to_document()
        print(plan._file.version, document.edges[0].type, document.nodes[1].kernel.attributes)
    """
    done = run_plan(DATA / "plan-1.1.zip", code)
    assert done.stdout == "1.1 1 {'mem_sync_domain': (1,)}\n", done.stderr


@pytest.mark.parametrize("name", ["recording-1.1", "repro-1.1.zip"])
def test_recording_and_archive_with_variables(name):
    assert "Execution 2: 1 tensors and all 272 bytes match" in succeeds("run", DATA / name)


def test_plan_with_variables():
    code = """
        import array, sys, cuda_graphkit as gk
        gk.Plan.load(sys.argv[1]).run({1: (out := array.array("f", [0] * 16))})
        print(*out[:2])
    """
    done = run_plan(DATA / "plan-1.2.zip", code)
    assert done.stdout == "114.0 112.0\n", done.stderr
