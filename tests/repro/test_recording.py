"""What is recorded: other libraries' launches, changed executables, indirect memory, and odd runs."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import nvidia
import pytest
from rerunning import PROGRAMS, recorded, repro, rewritten, run_plan, succeeds
from support import child_environment, run_python

import cuda_graphkit as gk
from cuda_graphkit._cupti.graph_calls import CALLS
from cuda_graphkit.repro.storage import Recording, blobs_of


def test_the_callback_ids_are_those_of_cupti():
    headers = [
        each for folder in nvidia.__path__ for each in Path(folder).glob("*/include/cupti_driver_cbid.h")
    ]
    if not headers:
        pytest.skip("needs CUPTI's headers")
    theirs = re.findall(r"CUPTI_DRIVER_TRACE_CBID_(\w+) += (\d+)", headers[0].read_text())
    assert {int(number): name for name, number in theirs if name in CALLS.values()} == CALLS


def test_launches_by_cuda_core_are_recorded_and_ours_only_once(tmp_path):
    lines = succeeds("run", recorded(tmp_path, "foreign")).splitlines()
    assert [line.partition(" tensors and all")[0] for line in lines] == [
        "Execution 1: 0",
        "Execution 2: 1",
        "Execution 3: 1",
    ]
    assert "changed no byte" not in lines[0] + lines[1]


def test_updated_and_disabled_nodes_rerun_as_they_ran(tmp_path):
    results = succeeds("record", "-o", tmp_path, "--", sys.executable, PROGRAMS, "changed").split()
    assert list(map(float, results)) == [3, 1, 12, 10, 15, 10, 15, 13, 13, 13, 20, 20, 25, 25, 3, 1, 3, 8]
    assert succeeds("run", tmp_path).count("1 tensors and all") == 9


def test_a_graph_that_changes_after_instantiation_reruns_as_it_was(tmp_path):
    assert "bit for bit" in succeeds("run", recorded(tmp_path, "definition_changed"))


@pytest.fixture(scope="module")
def indirect(tmp_path_factory):
    recording = recorded(tmp_path_factory.mktemp("indirect"), "indirect")
    succeeds("extract", recording, "-o", recording.with_name("last.zip"))
    return recording.with_name("last.zip")


def test_variables_and_pointers_in_memory_reach_a_rerun_a_shrunk_archive_and_a_plan(indirect, tmp_path):
    assert "1 tensors and all" in succeeds("run", indirect)
    succeeds("shrink", indirect, "--node", 1, "-o", tmp_path / "small.zip")
    succeeds("plan", tmp_path / "small.zip", "-o", tmp_path / "plan.zip")
    code = """
        import array, sys, cuda_graphkit as gk
        out, plan = array.array("f", [0] * 16), gk.Plan.load(sys.argv[1])
        for _ in range(2):
            plan.run({1: out})
            print(*out[:2])
    """
    done = run_plan(tmp_path / "plan.zip", code)
    assert done.stdout.split() == ["114.0", "112.0", "115.0", "112.0"], done.stderr


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        (lambda variable: variable.update(after=variable["before"]), 1, "first in the variable launches"),
        (lambda variable: variable.update(name="other"), 2, "No image has the variable other"),
        (lambda variable: variable.update(size=400), 2, "No image has the variable launches"),
        (lambda variable: variable["before"].append(variable["before"][0]), 2, "lacks contents"),
    ],
)
def test_variables_are_checked(indirect, tmp_path, change, status, message):
    def rewrite(manifest, members):
        variables = {each["name"]: each for each in manifest["executions"][0]["dump"]["variables"]}
        assert manifest["version"] == "1.1" and variables.keys() == {"weight", "launches", "bias"}
        change(variables["launches"])

    found, text = repro("run", rewritten(indirect, tmp_path / "other.zip", rewrite))
    assert found == status and message in text


def test_only_the_last_dumps_are_kept_and_the_others_free_their_room(tmp_path):
    whole = recorded(tmp_path / "whole", "diverging", "--dump", "1-4", args=(1, "declared"))
    room = sum(each.stat().st_size for each in (whole / "blobs").iterdir())
    folder = recorded(tmp_path, "diverging", "--keep-last", 3, "--max-bytes", room, args=(1, "declared"))
    found = Recording(folder)
    assert [(each.number, bool(each.dump)) for each in found.executions] == [(n, n > 6) for n in range(1, 10)]
    needed = {digest for each in found.executions[6:] for digest in blobs_of(each) if digest != each.document}
    assert {each.name[-64:] for each in (folder / "blobs").iterdir()} == needed
    assert succeeds("run", folder).count("bit for bit") == 3
    assert "Only the last 3 dumps were kept" in repro("extract", folder, "--execution", 6)[1]


@pytest.mark.parametrize("keep_last", [0, -1, 1.0, True])
def test_keep_last_is_a_positive_int(tmp_path, keep_last):
    with pytest.raises(ValueError, match="keep_last"), gk.record(tmp_path, keep_last=keep_last):
        pass


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_program_once_and_the_command_waits(tmp_path, send, number):
    command = [sys.executable, "-m", "cuda_graphkit", "repro", "record", "-o", tmp_path, "--keep-last", "2"]
    with subprocess.Popen(
        [*command, "--", sys.executable, PROGRAMS, "checkpointing"],
        env=child_environment(),
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            send(process.pid, number)
            assert process.wait(60) == 3
        finally:
            if process.returncode != 3:
                os.killpg(process.pid, signal.SIGKILL)
        assert process.stdout.read() == f"checkpoint after {number.name}\n"
    assert "bit for bit" in succeeds("run", tmp_path)


def test_an_older_run_is_given_only_when_asked_for(tmp_path):
    folder, archive = recorded(tmp_path, "chain"), tmp_path / "last.zip"
    older = Recording(folder).executions[0].process
    text = succeeds("record", "-o", folder, "--", sys.executable, "-c", "pass")
    assert "nothing was recorded" in text and "only an older run" in text
    status, text = repro("extract", folder, "-o", archive)
    assert status == 2 and "recorded nothing" in text and f"--process {older}" in text
    assert "execution 3" in succeeds("extract", folder, "-o", archive, "--process", older)

    with pytest.warns(RuntimeWarning, match="only an older run"), gk.record(folder):
        pass

    recorded(tmp_path, "foreign", "--dump", "none")
    assert succeeds("list", folder).count("older run") == 3
    assert "has no dump" in repro("extract", folder, "-o", archive)[1]


def test_a_second_block_dumps_an_older_executable_unless_it_was_changed(tmp_path):
    assert run_python(PROGRAMS, "two_blocks", tmp_path).stderr == ""
    kept, changed = Recording(tmp_path).executions
    assert "bit for bit" in succeeds("run", tmp_path, "--execution", kept.number)
    assert "older than the recording" in changed.not_dumped


@pytest.mark.gpu
def test_a_replaced_child_graph_is_refused(tmp_path):
    assert "child graphs was replaced" in repro("run", recorded(tmp_path, "child_replaced"))[1]
