import hashlib
import json
import struct
import sys
import zipfile

import pytest
from rerunning import PROGRAMS, recorded, repro, rewritten, run_plan, succeeds
from support import run_python

import cuda_graphkit as gk
from cuda_graphkit.repro.storage import Recording


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("chain"), "chain")


@pytest.fixture(scope="module")
def archive(recording):
    assert "holds your data" in succeeds("extract", recording, "-o", recording.with_name("last.zip"))
    return recording.with_name("last.zip")


@pytest.fixture(scope="module")
def plan(archive):
    succeeds("plan", archive, "-o", archive.with_name("plan.zip"), "--keep-the-rest")
    return archive.with_name("plan.zip")


def first_value(recording, execution, tid, side):
    dumped = next(each for each in execution.dump.tensors if each.tid == tid)
    chunk = getattr(execution.dump.memory[dumped.allocation], side)[0]
    return struct.unpack_from("f", recording.blob(chunk, 1 << 20), dumped.offset)[0]


def test_edge_data_priority_and_launch_attributes_reach_a_rerun_a_shrunk_archive_and_a_plan(tmp_path):
    recording, plan = recorded(tmp_path, "with_attributes"), tmp_path / "plan.zip"
    assert "bit for bit" in succeeds("run", recording)
    succeeds("shrink", recording, "--label", "both", "-o", tmp_path / "shrunk.zip")
    succeeds("plan", tmp_path / "shrunk.zip", "-o", plan)
    code = """
        import sys, cuda_graphkit as gk
        (plan := gk.Plan.load(sys.argv[1])).run({})
        document = plan._executable._source.graph.to_document()
        (edge,), kernel = document.edges, document.nodes[1].kernel
        print(plan._file.version, document.version, end=" ")
        print(edge.from_port, edge.type, kernel.priority, kernel.attributes)
    """
    done = run_plan(plan, code)
    assert done.stdout == "1.1 2.1 1 1 -1 {'mem_sync_domain': (1,)}\n", done.stderr


def test_three_launches_give_three_dumps_and_one_document(recording):
    found = Recording(recording)
    assert [(each.number, each.gid) for each in found.executions] == [(1, 1), (2, 1), (3, 1)]
    assert [first_value(found, each, 1, "before") for each in found.executions] == [1, 2, 3]
    assert [first_value(found, each, 4, "after") for each in found.executions] == [-2, -5, -10]
    assert [(each.tid, each.uid) for each in found.executions[0].dump.tensors] == [
        (1, 4),
        (2, None),
        (3, None),
        (4, 1),
    ]
    (document,) = recording.glob("graph-*.json")
    assert len(gk.GraphDocument.load(document).tensors) == 4
    assert succeeds("list", recording).count("4 tensors") == 3


def test_the_last_a_chosen_one_or_all_rerun_bit_for_bit(recording, archive, tmp_path):
    assert "Execution 3: 4 tensors and all" in succeeds("run", archive)
    for options, numbers in ((["--execution", 2], "2"), (["--all"], "123")):
        succeeds("extract", recording, "-o", tmp_path / "chosen.zip", *options)
        assert [line[10] for line in succeeds("run", tmp_path / "chosen.zip").splitlines()] == list(numbers)


def test_only_the_executions_whose_addresses_are_taken_move_to_a_fresh_process(recording):
    code = """
        import sys
        from cuda_graphkit.cli import main
        from cuda_graphkit.repro._machine import Machine
        still_open = []
        Machine.close = lambda machine: still_open.append(machine)
        sys.exit(main())
    """
    done = run_python("repro", "run", "--atol", 0.5, "--", recording, code=code)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        f"Execution {number}: 4 tensors match within the tolerance." for number in (1, 2, 3)
    ]


def test_the_cache_is_recorded_with_its_bypassed_hits(tmp_path):
    assert succeeds("run", recorded(tmp_path, "cached")).count("2 tensors and all") == 3


def test_a_graph_with_static_inputs_is_recorded(tmp_path):
    assert succeeds("run", recorded(tmp_path, "cached_on_moving_arrays")).count("2 tensors and all") == 3


def test_allocation_nodes_and_child_graphs(tmp_path):
    assert succeeds("run", recorded(tmp_path, "nested")).count("bit for bit") == 2


def expecting(tid, value):
    def change(manifest, members):
        dump = manifest["executions"][0]["dump"]
        dumped = next(each for each in dump["tensors"] if each["tid"] == tid)
        chunks = dump["memory"][dumped["allocation"]]["after"]
        data = bytearray(members[f"blobs/{chunks[0]}"])
        struct.pack_into("f", data, dumped["offset"] + 8, value)
        chunks[0] = hashlib.sha256(data).hexdigest()
        members[f"blobs/{chunks[0]}"] = data

    return change


def test_a_difference_is_named_and_a_tolerance_allows_it(archive, tmp_path):
    other = rewritten(archive, tmp_path / "other.zip", expecting(4, -10.5))
    status, text = repro("run", other, "--rtol", 0.01)
    assert (
        status == 1
        and "tensor 4 (unnamed, uid 1) differs in 1 elements, first at [2]: -10.0 instead of -10.5" in text
    )
    assert repro("run", other)[0] == 1
    assert "within the tolerance" in succeeds("run", other, "--atol", 0.5)


def test_no_match_is_reported_without_a_check(archive, tmp_path):
    def forget_outputs(manifest, members):
        for allocation in manifest["executions"][0]["dump"]["memory"]:
            del allocation["after"]

    status, text = repro("run", rewritten(archive, tmp_path / "blind.zip", forget_outputs))
    assert status == 1 and "Nothing was checked" in text


@pytest.mark.parametrize(("choice", "kept"), [(["--label", "second"], "2 of 5"), (["--node", 3], "1 of 5")])
def test_shrinking_to_a_label_or_node(archive, tmp_path, choice, kept):
    assert kept in succeeds("shrink", archive, "-o", tmp_path / "small.zip", *choice)
    text = succeeds("run", tmp_path / "small.zip")
    assert "2 tensors and all" in text and "changed no byte" not in text


def test_shrinking_to_a_nan_that_an_earlier_launch_left_too(tmp_path):
    text = succeeds("shrink", recorded(tmp_path, "nan"), "--nan", "-o", tmp_path / "small.zip")
    assert "yields a NaN is node 1 (scale in culprit)" in text and "1 of 4" in text
    assert "bit for bit" in succeeds("run", tmp_path / "small.zip")


def test_shrinking_to_a_fault(tmp_path):
    recording = recorded(tmp_path, "fault")
    assert "faulted" in succeeds("list", recording)
    assert "faults is node 1 (negate in culprit)" in succeeds(
        "shrink", recording, "--fault", "-o", tmp_path / "small.zip"
    )
    status, text = repro("run", tmp_path / "small.zip")
    assert status == 1 and "it faults, as it did when recorded" in text


@pytest.mark.parametrize(
    ("name", "reason"), [("callback", "a host callback"), ("pinned", "it uses host memory")]
)
def test_refusals_name_the_node_and_the_reason(tmp_path, name, reason):
    status, text = repro("extract", recorded(tmp_path, name), "-o", tmp_path / "no.zip")
    assert status == 2 and "Cannot rerun node 1 (" in text and f"in culprit): {reason}" in text


def test_a_block_sees_only_the_images_that_load_inside_it(tmp_path):
    for name in ("block", "late"):
        assert run_python(PROGRAMS, name, tmp_path / name).stderr == ""
    assert [bool(each.dump) for each in Recording(tmp_path / "block").executions] == [False, True, False]
    assert "Execution 2" in succeeds("run", tmp_path / "block")
    assert "node 0 (square in first): its image was loaded before" in repro("run", tmp_path / "late")[1]


def test_choosing_dumps_and_the_byte_limit(tmp_path):
    chosen = Recording(recorded(tmp_path / "a", "chain", "--dump", "1,3-"))
    assert [bool(each.dump) for each in chosen.executions] == [True, False, True]
    limited = recorded(tmp_path / "b", "chain", "--max-bytes", 100)
    assert succeeds("list", limited).count("byte limit") == 3 and not any((limited / "blobs").iterdir())


@pytest.mark.parametrize(("name", "status"), [("killed", 137), ("full_disk", 0)])
def test_finished_executions_survive(tmp_path, name, status):
    found, text = repro("record", "-o", tmp_path, "--", sys.executable, PROGRAMS, name)
    assert found == status and text.count("Recording has stopped") == (name == "full_disk")
    assert succeeds("run", tmp_path).count("bit for bit") >= 3


def dump_with(path, value):
    def change(manifest, members):
        target = manifest["executions"][0]["dump"]
        for step in path[:-1]:
            target = target[step]
        target[path[-1]] = value

    return change


def document_with(old, new):
    def change(manifest, members):
        execution = manifest["executions"][0]
        data = members[f"blobs/{execution['document']}"].replace(old, new)
        execution["document"] = hashlib.sha256(data).hexdigest()
        members[f"blobs/{execution['document']}"] = data

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dump_with(["architecture"], "sm_10"), "built for sm_10"),
        (dump_with(["images"], {}), "node 0 (square in first): its kernel's image is missing"),
        (dump_with(["memory", 0, "size"], 2**62), "damaged"),
        (dump_with(["memory", 0, "before"], ["../../etc/passwd"]), "damaged"),
        (dump_with(["memory", 0, "before"], []), "lacks contents"),
        (dump_with(["tensors", 0, "tid"], 9), "does not fit"),
        (document_with(b'"square"', b'"ncclKernel"'), "communication kernel"),
        (document_with(b'"shape":[16]', b'"shape":[4611686018427387904]'), "does not fit in 64-bit"),
        (document_with(b'"extent":[64,', b'"extent":[640000000,'), "outside the recorded memory"),
        (lambda manifest, members: manifest.update(version="2.0"), "Upgrade cuda_graphkit"),
        (lambda manifest, members: members.clear(), "damaged"),
        (
            lambda manifest, members: members.update({name: data[:-1] for name, data in members.items()}),
            "checksum",
        ),
        (
            lambda manifest, members: members.update(
                {n: bytes(8 << 20) for n in members if len(members[n]) % 64 == 0}
            ),
            "bytes",
        ),
    ],
)
def test_a_bad_archive_is_refused(archive, tmp_path, change, message):
    status, text = repro("run", rewritten(archive, tmp_path / "bad.zip", change))
    assert status == 2 and message in text and "Traceback" not in text


def test_what_is_no_archive(archive, plan, tmp_path):
    (tmp_path / "cut.zip").write_bytes(archive.read_bytes()[:-100])
    for args, message in (
        (("run", tmp_path / "cut.zip"), "is damaged"),
        (("run", plan), "`repro extract` makes archives"),
        (("list", tmp_path), "holds no executions"),
        (("extract", archive, "--execution", 9), "no such execution"),
        (("shrink", archive, "--nan", "-o", archive), "overwrite"),
        (("shrink", archive, "--nan"), "No node yields a NaN"),
    ):
        status, text = repro(*args)
        assert status == 2 and message in text


def test_a_plan_needs_uids_and_holds_no_structure(archive, plan, tmp_path):
    status, text = repro("plan", archive, "-o", tmp_path / "plan.zip")
    assert status == 2 and "tid 2 (x), tid 3 (unnamed)" in text
    succeeds("plan", archive, "-o", tmp_path / "plan.zip", "--uid", "2=20", "--uid", "3=30")
    assert gk.Plan.load(tmp_path / "plan.zip").uids == (4, 20, 30, 1)
    manifest = zipfile.ZipFile(plan).read("manifest.json").decode()
    assert json.loads(manifest)["version"] == "1.0"
    assert not any(
        f'"{word}"' in manifest for word in ("gid", "tid", "labels", "first", "tools_id", "graphs")
    )


def test_a_plan_binds_by_uid_alone(plan):
    code = """
        import array, sys, cuda_graphkit as gk
        out = array.array("f", [0] * 16)
        with gk.Plan.load(sys.argv[1]) as plan:
            for value in (5, 6):
                plan.run({1: out, 4: array.array("f", [value] * 16)})
                print(out[15])
            import kernels
            x, out = kernels.Vector([7] * 16), kernels.Vector([0] * 16)
            plan.run({4: x, 1: out})
            print(out.read()[0])
            try:
                gk.Plan.load(sys.argv[1]).run({4: x, 1: out})
            except gk.ReproError as error:
                print("in use" in str(error))
    """
    done = run_plan(plan, code)
    assert done.stdout.split() == ["-26.0", "-37.0", "-50.0", "True"], done.stderr


def test_a_closed_plan_can_be_loaded_again(plan):
    code = """
        import array, sys, cuda_graphkit as gk
        out = array.array("f", [0] * 16)
        for value in (5, 6, 7):
            with gk.Plan.load(sys.argv[1]) as plan:
                plan.run({1: out, 4: array.array("f", [value] * 16)})
            print(out[15])
    """
    done = run_plan(plan, code)
    assert done.stdout.split() == ["-26.0", "-37.0", "-50.0"], done.stderr


def test_a_plan_refuses_wrong_arrays(plan):
    import numpy as np

    loaded, good = gk.Plan.load(plan), np.zeros(16, "f")
    for arrays in (
        {1: good},
        {1: good, gk.Tid(4): good},
        {1: good, 4: good[:8]},
        {1: good, 4: good.view("i")},
    ):
        with pytest.raises(ValueError, match="takes"):
            loaded.run(arrays)
    loaded.close()
    with pytest.raises(gk.ClosedError):
        loaded.run({1: good, 4: good})
