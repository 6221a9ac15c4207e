"""The readers and the join, on traces of one graph that each profiler recorded on a GPU."""

import csv
import gzip
import json
import shutil
import sqlite3
from contextlib import closing
from unittest.mock import ANY

import pytest
from backend import ROOT

import cuda_graphkit as gk
from cuda_graphkit.cli import main
from cuda_graphkit.profiling import files
from cuda_graphkit.profiling.report import report_of_files

DATA = ROOT / "tests" / "data"
OWN, NSIGHT, PYTORCH = (
    DATA / "profile-1.0.json",
    DATA / "nsight" / "trace.sqlite",
    DATA / "pytorch" / "trace.json",
)
LABELS = ["prepare", "prepare", *(f"layer {n}{inner}" for n in (0, 1) for inner in ("/slow", "/quick", ""))]


def edited(source, folder, change):
    data = json.loads(source.read_text())
    change(data)
    (folder / source.name).write_text(json.dumps(data))
    return folder / source.name


def altered_database(folder, script):
    with closing(sqlite3.connect(shutil.copy(NSIGHT, folder))) as database:
        database.executescript(script)
    return folder / NSIGHT.name


@pytest.mark.parametrize(("trace", "counts"), [(OWN, (24, 0)), (NSIGHT, (24, 0)), (PYTORCH, (0, 24))])
def test_each_source_gives_the_same_attribution(trace, counts):
    report = report_of_files(trace, [trace.parent] * (trace != OWN), None)
    assert report.counts[:3] == (*counts, 0)
    assert [("/".join(row.label), row.runs) for row in report.nodes] == [(label, 3) for label in LABELS]
    assert ("square", 3) in [(row.name, row.runs) for row in report.plain]
    (graph,) = report.graphs
    on_path = [row.label[-1] for row in report.nodes if row.tools_id in graph.critical_path]
    assert on_path == ["prepare", "prepare", "slow", "layer 0", "slow", "layer 1"]
    assert 0 < graph.idle < graph.critical_time <= graph.span


def test_the_figures_follow_from_the_records():
    records = json.loads(OWN.read_text())["records"]
    report = report_of_files(OWN, [], None)
    times = sorted(end - start for start, end, _, node, *_ in records if node & 0xFFFFFFFF == 2)
    assert report.nodes[2][3:7] == (3, sum(times), times[1], times[2])
    assert report.nodes[2].share == sum(times) / sum(end - start for start, end, *_ in records)
    layer = next(row for row in report.labels if row.label == ("layer 0",))
    assert (layer.runs, layer.total) == (3, sum(row.total for row in report.nodes[2:5]))


def test_a_record_with_another_kernels_name_is_unresolved(tmp_path):
    def rename(data):
        data["names"][data["names"].index("negate")] = "impostor"

    assert report_of_files(edited(OWN, tmp_path, rename), [], None).counts[:3] == (18, 0, 6)


@pytest.mark.parametrize(("closed", "counts"), [(False, (25, 0, 0)), (True, (24, 0, 1))])
def test_a_body_record_after_its_executables_end_is_not_believed(tmp_path, closed, counts):
    def add_late_record(data):
        data["graphs"][0]["executables"][0]["closed"] = closed
        start, end, name, node, _, *rest = next(record for record in data["records"] if record[3])
        data["records"].append([start + 10**9, end + 10**9, name, node, 0, *rest])

    assert report_of_files(edited(OWN, tmp_path, add_late_record), [], None).counts[:3] == counts


def test_source_node_ids_need_no_executable(tmp_path):
    def as_from_cupti_13_4(data):
        data["graphs"][0]["executables"] = []
        for record in data["records"]:
            record[7] = (
                record[3] and data["graphs"][0]["graphs"][0]["nodes"][record[3] & 0xFFFFFFFF]["tools_id"]
            )

    assert report_of_files(edited(OWN, tmp_path, as_from_cupti_13_4), [], None).counts[:3] == (24, 0, 0)


def test_pytorch_traces_with_node_ids_beyond_a_floats_precision(tmp_path):
    (source,) = PYTORCH.parent.glob("graph-*")
    big = 2**31 + 1
    document = edited(source, tmp_path, lambda data: data["executables"][0].update(id=big))

    def with_ids(data):
        events = sorted(
            (e for e in data["traceEvents"] if e.get("name") in ("total", "add")), key=lambda e: e["ts"]
        )
        for event, number in zip(events, [2, 4, 5, 7] * 3, strict=True):
            event["args"].update({"graph id": big, "graph node id": big << 32 | number})

    report = report_of_files(edited(PYTORCH, tmp_path, with_ids), [document], None)
    assert report.counts[:3] == (12, 0, 0) and report.nodes[2].label == ("layer 1", "slow")


def test_nothing_ambiguous_is_inferred(tmp_path):
    (source,) = PYTORCH.parent.glob("graph-*")

    def twin(data):
        data["graphs"][0]["id"] += 1000
        for node in data["graphs"][0]["nodes"]:
            node["tools_id"] += 1000 << 32

    def unordered(data):
        data["graphs"][0]["edges"] = []

    def incomplete(data):
        data["traceEvents"].remove(next(event for event in data["traceEvents"] if event.get("name") == "add"))

    assert report_of_files(PYTORCH, [source, edited(source, tmp_path, twin)], None).counts[:3] == (0, 0, 24)
    assert report_of_files(PYTORCH, [edited(source, tmp_path, unordered)], None).counts[:3] == (0, 6, 18)
    assert report_of_files(edited(PYTORCH, tmp_path, incomplete), [source], None).counts[:3] == (0, 16, 7)


def test_a_copy_with_no_host_call_is_plain_unless_a_graph_could_have_run_it_alone(tmp_path):
    (source,) = PYTORCH.parent.glob("graph-*")

    def one_more_copy(data):
        copy = next(event for event in data["traceEvents"] if event.get("cat") == "gpu_memcpy")
        data["traceEvents"].append({**copy, "args": {**copy["args"], "correlation": 9999}})

    def just_the_copy(data):
        (graph,) = data["graphs"]
        node = next(node for node in graph["nodes"] if node["type"] == "memcpy")
        node["tools_id"] += 1000 << 32
        graph.update(id=graph["id"] + 1000, nodes=[node], edges=[])
        data["executables"] = []

    trace = edited(PYTORCH, tmp_path, one_more_copy)
    report = report_of_files(trace, [source], None)
    assert report.counts[:4] == (0, 24, 0, 4) and [graph.launches for graph in report.graphs] == [3]
    rival = edited(source, tmp_path, just_the_copy)
    assert report_of_files(trace, [source, rival], None).counts[:4] == (0, 24, 1, 3)


def test_processes_never_mix(tmp_path):
    table = "CUPTI_ACTIVITY_KIND_KERNEL"
    trace = altered_database(
        tmp_path,
        f"CREATE TABLE twin AS SELECT * FROM {table}; UPDATE twin SET globalPid = globalPid + (1 << 24);"
        f"INSERT INTO {table} SELECT * FROM twin",
    )
    (source,) = NSIGHT.parent.glob("graph-*")
    process = gk.GraphDocument.load(source).process
    assert report_of_files(trace, [source], None).counts.matched == 24
    other = edited(source, tmp_path, lambda data: data.update(process=process + 1))
    with pytest.raises(gk.TraceError, match="--process"):
        report_of_files(trace, [source, other], None)
    assert report_of_files(trace, [source, other], process + 1).counts.matched == 18
    with pytest.raises(gk.TraceError, match="IDs hold within one process"):
        report_of_files(NSIGHT, [other], None)


@pytest.mark.parametrize("pack", [gzip.compress, lambda data: b"\xef\xbb\xbf" + data.replace(b",", b",\r\n")])
@pytest.mark.parametrize("trace", [OWN, PYTORCH])
def test_how_a_trace_was_saved_changes_nothing(tmp_path, trace, pack):
    (tmp_path / "trace").write_bytes(pack(trace.read_bytes()))
    reports = [
        report_of_files(each, [PYTORCH.parent], None).render("json") for each in (trace, tmp_path / "trace")
    ]
    assert reports[0] == reports[1]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.sqlite", NSIGHT.read_bytes()[:9000], "cut short"),
        ("a.json", PYTORCH.read_bytes()[:9000], "cut short"),
        ("a.json.gz", gzip.compress(PYTORCH.read_bytes())[:500], "cut short"),
        ("a.nsys-rep", b"NVIDIA Tegra Profiler Report", "nsys export -t sqlite"),
        ("a.json", b'{"traceEvents": []}', "ProfilerActivity.CUDA"),
        (
            "a.json",
            b'{"traceEvents": [{"cat": "kernel", "name": "k", "ts": 1e400, "args": {}}]}',
            "has the time",
        ),
        ("a.json", (DATA / "graph-2.0.json").read_bytes(), "`cuda-graphkit show`"),
        ("a.zip", (DATA / "repro-1.0.zip").read_bytes(), "`cuda-graphkit repro run`"),
        ("a.json", b"{}", "not a trace"),
        ("a.json", b"[1, 2]", "not laid out as a trace"),
        ("a.json", OWN.read_bytes().replace(b'"1.0"', b'"9.0"'), "Upgrade"),
        ("a.json", OWN.read_text().encode("utf-16"), "UTF-8"),
        ("a.json.gz", gzip.compress(b" " * 200_000), "shorter stretch"),
    ],
    ids=range(13),
)
def test_a_bad_trace_gets_a_message_that_says_what_to_do(tmp_path, capsys, monkeypatch, name, data, message):
    monkeypatch.setattr(files, "MOST_BYTES", 100_000)
    (tmp_path / name).write_bytes(data)
    assert main(["report", str(tmp_path / name), str(PYTORCH.parent)]) == 2
    assert message in capsys.readouterr().err


def test_a_trace_without_node_data_or_without_graphs(tmp_path):
    script = "".join(
        f"DELETE FROM CUPTI_ACTIVITY_KIND_{kind} WHERE graphNodeId;"
        for kind in ("KERNEL", "MEMCPY", "MEMSET")
    )
    report = report_of_files(altered_database(tmp_path, script), [NSIGHT.parent], None)
    assert report.plain == [row._replace(share=ANY) for row in report_of_files(NSIGHT, [], None).plain] != []
    assert report.launches == report.graphs == report.notes == []
    for trace in (NSIGHT, PYTORCH):
        bare, whole = (report_of_files(trace, graphs, None) for graphs in ([], [trace.parent]))
        assert bare.kernels == whole.kernels and sum(row.share for row in bare.kernels) == pytest.approx(1)
        assert [row.runs for row in bare.launches if row.runs > 1] == [each.launches for each in whole.graphs]
        assert not bare.nodes and "save_graphs" in str(bare) and "Launch" in str(bare)


def test_the_categories_of_older_releases(tmp_path):
    older = PYTORCH.read_text().replace('"kernel"', '"Kernel"').replace('"cuda_runtime"', '"Runtime"')
    (tmp_path / "older.json").write_text(older)
    found, wanted = (
        report_of_files(each, [PYTORCH.parent], None) for each in (tmp_path / "older.json", PYTORCH)
    )
    assert '"Kernel"' in older and found.nodes == wanted.nodes != []


def test_a_bare_array_of_events(tmp_path):
    (tmp_path / "bare.json").write_text(PYTORCH.read_text().partition(":")[2].rpartition("}")[0])
    found, wanted = (
        report_of_files(each, [PYTORCH.parent], None) for each in (tmp_path / "bare.json", PYTORCH)
    )
    assert found.render("json") == wanted.render("json")


def test_a_kernel_that_was_queued_before_the_profile_is_no_graph_launch(tmp_path):
    def queue_one(data):
        kernel = next(event for event in data["traceEvents"] if event.get("cat") == "kernel")
        data["traceEvents"].append({**kernel, "name": "early", "args": {**kernel["args"], "correlation": 1}})

    for graphs in ([], [PYTORCH.parent]):
        report = report_of_files(edited(PYTORCH, tmp_path, queue_one), graphs, None)
        assert [row.runs for row in report.launches] == [3]
        assert "early" in [row.name for row in report.plain]


@pytest.mark.parametrize("columns", [["mangledName"], ["mangledName", "demangledName"]])
def test_an_export_without_mangled_names(tmp_path, columns):
    script = "".join(f"ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL DROP COLUMN {name};" for name in columns)
    found, wanted = (
        report_of_files(each, [NSIGHT.parent], None) for each in (altered_database(tmp_path, script), NSIGHT)
    )
    assert found.nodes == wanted.nodes != []


def traced_as_a_whole(folder):
    """What Nsight's default mode makes of the recorded launches."""
    (source,) = NSIGHT.parent.glob("graph-*")
    document = gk.GraphDocument.load(source)
    tables = [f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "MEMCPY", "MEMSET")]
    return altered_database(
        folder,
        f"""CREATE TABLE CUPTI_ACTIVITY_KIND_GRAPH_TRACE AS
            SELECT min(start) AS start, min(start) + 5000 AS end, deviceId, streamId, correlationId,
                globalPid, {document.id} AS graphId, {document.executables[0].id} AS graphExecId
            FROM {tables[0]} WHERE graphNodeId GROUP BY correlationId;"""
        + "".join(f"DELETE FROM {table} WHERE graphNodeId;" for table in tables),
    )


def test_graphs_that_were_traced_as_a_whole(tmp_path):
    (source,) = NSIGHT.parent.glob("graph-*")
    trace, number = traced_as_a_whole(tmp_path), gk.GraphDocument.load(source).id
    named = edited(source, tmp_path, lambda data: data.update(name="step", version="2.2"))
    for graphs, name in (([], f"Graph {number}"), ([named], f"step (graph {number})")):
        report = report_of_files(trace, graphs, None)
        assert [(each.id, each.name, each.launches, each.span) for each in report.graphs] == [
            (number, name, 3, 5000)
        ]
        assert [(row.runs, row.total) for row in report.launches] == [(3, 15000)] and not report.nodes
        for text in (str(report), report.render("html")):
            assert "3 launches of 5.00 us." in text and "--cuda-graph-trace=node" in text


@pytest.mark.parametrize("with_graphs", [False, True])
@pytest.mark.parametrize("trace", [OWN, NSIGHT, PYTORCH, traced_as_a_whole])
def test_every_format_has_the_same_total(tmp_path, trace, with_graphs):
    path, folder = (trace(tmp_path), NSIGHT.parent) if callable(trace) else (trace, trace.parent)
    report = report_of_files(path, [folder] * with_graphs * (trace != OWN), None)
    total = sum(end - start for start, end, *_ in report._trace.records)
    rows = csv.DictReader(report.render("csv").splitlines())
    assert sum(int(row["total_ns"]) for row in rows if row["kind"] != "label") == total
    tables = json.loads(report.render("json"))
    for names in (["kernels"], ["launches", "plain"], ["nodes", "unresolved", "plain"]):
        assert sum(row["total_ns"] for name in names for row in tables[name]) == total
    assert all(f"{total / 1000:,.2f} us in all" in report.render(format) for format in ("text", "html"))
