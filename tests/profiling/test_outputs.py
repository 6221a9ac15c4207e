import csv
import io
import json
import re
import shutil
import subprocess
from decimal import Decimal

import pytest
from backend import ROOT

from cuda_graphkit.cli import main
from cuda_graphkit.document._names import short_kernel_name
from cuda_graphkit.profiling.report import report_of_files

OWN = ROOT / "tests" / "data" / "profile-1.0.json"
HOSTILE = '=1+1 [bold]</title></svg><script>document.title="owned"</script>"\x1b[31m'
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.fixture
def hostile(tmp_path):
    (tmp_path / "hostile.json").write_text(OWN.read_text().replace('"slow"', json.dumps(HOSTILE)))
    return report_of_files(tmp_path / "hostile.json", [], None)


def test_terminal_json_and_csv_keep_text_as_text(hostile):
    assert "[bold]</title>" in str(hostile) and "\x1b" not in str(hostile)
    node = json.loads(hostile.render("json"))["nodes"][2]
    assert (node["label"], node["tools_id"], node["count"]) == (
        ["layer 0", HOSTILE],
        hostile.nodes[2].tools_id,
        3,
    )
    rows = list(csv.DictReader(io.StringIO(hostile.render("csv"))))
    assert "'" + HOSTILE in [row["name"] for row in rows]
    assert sum(float(row["share"]) for row in rows if row["kind"] != "label") == pytest.approx(1)


def edited(tmp_path, change):
    saved = json.loads(OWN.read_text())
    change(saved, saved["graphs"][0]["graphs"][0]["nodes"])
    (tmp_path / "edited.json").write_text(json.dumps(saved))
    return report_of_files(tmp_path / "edited.json", [], None)


def test_totals_by_kernel_and_module_type_and_for_no_label(tmp_path):
    def change(saved, nodes):
        for node in nodes:
            node["labels"] = []
        model = {"name": "model", "metadata": {"module": "Net"}}
        for node, name in zip(nodes, ["a", "b", "b backward"], strict=False):
            node["labels"] = [model, {"name": name, "metadata": {"module": "Norm", "note": HOSTILE}}]

    report = edited(tmp_path, change)
    totals = [row.total for row in report.nodes]
    assert {row.name: row.total for row in report.module_types} == {
        "Norm": sum(totals[:2]),
        "Norm backward": totals[2],
    }
    assert report.unlabelled.total == sum(totals) - report.labels[0].total > 0
    assert sum(row.total for row in report.kernels) == sum(totals) + sum(row.total for row in report.plain)
    for text in (str(report), report.render("html")):
        assert all(part in text for part in ("model (module=Net)", "(no label)", "Norm backward"))
        assert "\x1b" not in text
    assert "<script>" not in report.render("html")
    assert json.loads(report.render("json"))["labels"][0]["metadata"] == {"module": "Net"}


def test_a_loop_that_shows_one_turn_a_launch_gets_a_note(tmp_path):
    def change(saved, nodes):
        document = saved["graphs"][0]
        loop = {"local_id": 900, "tools_id": 900, "type": "conditional", "condition": "while"}
        nodes.append({**loop, "children": [len(document["graphs"])]})
        document["graphs"].append({"id": 901, "nodes": [{**nodes[0], "tools_id": 901}], "edges": []})
        for each in document["executables"]:
            each["node_numbers"][0].append(900)
            each["node_numbers"].append([901])

    assert report_of_files(OWN, [], None).notes == []
    assert "Records may be missing: a loop" in str(edited(tmp_path, change))


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("_ZN7cutlass7Kernel2I20cutlass_80_sgemm_64xEEvNT_6ParamsE", "Kernel2<cutlass_80_sgemm_64x>"),
        (
            "void cutlass::Kernel2<cutlass_75_wmma_32x32>(cutlass_75_wmma_32x32::Params)",
            "Kernel2<cutlass_75_wmma_32x32>",
        ),
        ("std::enable_if<!(false), void>::type gemvx::kernel<int, float>(Params<float>)", "kernel<int>"),
    ],
)
def test_a_generic_launcher_is_named_by_what_it_launches(name, short):
    assert short_kernel_name(name) == short


def test_perfetto_has_the_timestamps_untouched_and_labels_around_their_records():
    events = json.loads(report_of_files(OWN, [], None).render("perfetto"), parse_float=Decimal)["traceEvents"]
    slices = [
        (e["ts"] * 1000, (e["ts"] + e["dur"]) * 1000, e["tid"], e["name"]) for e in events if e["ph"] == "X"
    ]
    streams = {
        e["tid"] for e in events if e["name"] == "thread_name" and e["args"]["name"].startswith("stream")
    }
    recorded = sorted(tuple(record[:2]) for record in json.loads(OWN.read_text())["records"])
    assert sorted(each[:2] for each in slices if each[2] in streams) == recorded
    assert [each[:2] for each in slices if each[3] == "slow"] == [
        each[:2] for each in slices if each[3] == "total"
    ]
    assert sum(each[3] == "layer 0" for each in slices) == 3
    assert not any(a[2] == b[2] and a[0] < b[0] < a[1] for a in slices for b in slices)


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_page_in_a_browser(hostile, tmp_path, monkeypatch):
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    probe = """<script>document.body.dataset.found = JSON.stringify([
        document.title, document.scripts.length, performance.getEntriesByType("resource").length,
        [...document.querySelectorAll("rect")].filter(box => box.getBoundingClientRect().width > 50).length,
        getComputedStyle(document.querySelectorAll("svg rect")[2]).fill,
        document.documentElement.scrollWidth <= innerWidth])</script>"""
    (tmp_path / "page.html").write_text(hostile.render("html") + probe)
    options = [
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        f"--user-data-dir={tmp_path}/profile",
    ]
    dom = subprocess.run(
        [BROWSER, *options, "--dump-dom", (tmp_path / "page.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=90,
    ).stdout
    found = json.loads(re.search('data-found="(.*?)"', dom)[1].replace("&quot;", '"'))
    assert found == ["Graph profile", 1, 0, 8, "rgb(176, 42, 18)", True]


def test_a_notebook_gets_the_page_in_a_frame(hostile):
    assert re.fullmatch(r'<iframe sandbox srcdoc="[^"<>]+" style="[^"]+"></iframe>', hostile._repr_html_())


def test_the_command_writes_by_suffix_and_spares_its_input(tmp_path, capsys):
    for name, start in (
        ("a.csv", "kind,"),
        ("a.html", "<!doctype"),
        ("a.json", '{"counts"'),
        ("a.txt", "24 records"),
    ):
        assert main(["report", str(OWN), "-o", str(tmp_path / name)]) == 0
        assert (tmp_path / name).read_text().startswith(start)
    copy = shutil.copy(OWN, tmp_path)
    assert main(["report", copy, "-o", copy]) == main(["report", copy, "-o", str(tmp_path / "a.pdf")]) == 2
    assert "overwrite" in capsys.readouterr().err


def test_a_baseline_is_compared_by_label(tmp_path, capsys):
    data = json.loads(OWN.read_text().replace('"quick"', '"renamed"'))
    for record in data["records"]:
        record[1] += (record[1] - record[0]) * (data["names"][record[2]] == "total")
    (tmp_path / "slower.json").write_text(json.dumps(data))
    assert main(["report", str(tmp_path / "slower.json"), "--baseline", str(OWN)]) == 0
    changes = {
        line.split("  ")[0].strip(): line.split()[-1] for line in capsys.readouterr().out.splitlines() if line
    }
    assert [
        changes[name] for name in ("layer 0 > slow", "prepare", "layer 1 > quick", "layer 1 > renamed")
    ] == ["+100.0%", "+0.0%", "gone", "new"]
