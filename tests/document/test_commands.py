import base64
import json
import shutil
import struct
from xml.etree import ElementTree

import pytest
from documents import FIXTURE, changed, long_chain, recorded

from cuda_graphkit.cli import main

NODE = ("graphs", 0, "nodes")
HOSTILE = '[bold]<b>"a" & \\N\x1b[31m {x|y}'
needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


@pytest.fixture
def command(tmp_path, capsys):
    def run(*args):
        for index, arg in enumerate(args):
            if isinstance(arg, dict):
                (tmp_path / f"{index}.json").write_text(json.dumps(arg))
        status = main([str(tmp_path / f"{i}.json" if isinstance(a, dict) else a) for i, a in enumerate(args)])
        return status, "".join(capsys.readouterr())

    return run


def texts(svg):
    return [each.text for each in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_show(command):
    status, text = command("show", FIXTURE)
    assert status == 0
    assert all(part in text for part in ("9 nodes", "negate", "conditional (if)", "prepare", "float32"))


def test_show_demangles_and_keeps_text_as_text(command):
    text = command("show", long_chain(1, lambda _: [HOSTILE], lambda _: "_ZN2ns5scaleIfEEvPT_"), "--all")[1]
    assert "void ns::scale<float>(float*)" in text and '[bold]<b>"a"' in text and "\x1b" not in text


@needs_graphviz
def test_a_picture_keeps_text_as_text(command):
    svg = command("show", long_chain(2, lambda _: [HOSTILE]), "--format", "svg")[1]
    assert HOSTILE.replace("\x1b", "\\x1b") in texts(svg)


@needs_graphviz
@pytest.mark.parametrize("label", [lambda i: ["model", f"layer {i // 50}", f"part {i // 10}"], lambda i: []])
def test_a_picture_of_1500_nodes_stays_legible(command, tmp_path, label):
    assert command("show", long_chain(1500, label), "-o", tmp_path / "graph.svg")[0] == 0
    svg = (tmp_path / "graph.svg").read_text()
    assert max(map(float, ElementTree.fromstring(svg).get("viewBox").split())) < 2500
    assert sum(int(text.split()[0]) for text in texts(svg) if " nodes, " in text) == 1500


def test_a_picture_of_one_label(command):
    dot = command("show", FIXTURE, "--format", "dot", "--label", "branches")[1]
    assert "negate" in dot and "fill" not in dot.replace("fillcolor", "").replace("filled", "")


def test_diff_ignores_ids_and_unless_asked_addresses(command):
    other = changed((*NODE, 0, "fill", "address"), 4096)
    other["gid"] = other["graphs"][0]["id"] = other["graphs"][0]["nodes"][0]["tools_id"] = 77
    argument = other["graphs"][0]["nodes"][2]["kernel"]["arguments"][0]
    argument["data"] = base64.b64encode(struct.pack("Q", 1 << 40)).decode()
    assert command("diff", FIXTURE, other) == (0, "")
    status, text = command("diff", FIXTURE, other, "--addresses")
    assert status == 1 and "fill address changed" in text and "argument 0 points to 0x10000000000" in text


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        (
            (*NODE, 2, "kernel", "arguments", 2, "data"),
            "AQAAAA==",
            "node 2 (negate in branches): argument 2 changed from 0x10 to 0x1",
        ),
        ((*NODE, 2, "kernel", "grid"), [2, 1, 1], "grid changed from (1, 1, 1) to (2, 1, 1)"),
        (("graphs", 1, "nodes", 1, "kernel", "name"), "other", "node 4, graph 0, node 1 (add): became other"),
        (("graphs", 1, "edges"), [], "edge 0 -> 1: removed"),
        (("tensors", 1, "shape"), [8], "tensor 2 (x): shape changed"),
    ],
)
def test_diff_names_what_differs(command, path, value, expected):
    status, text = command("diff", FIXTURE, changed(path, value))
    assert status == 1 and expected in text and text.count("\n") == 1


def test_diff_aligns_around_an_inserted_node(command):
    text = command(
        "diff", long_chain(50, name=str), long_chain(51, name=lambda i: "new" if i == 9 else str(i - (i > 9)))
    )[1]
    assert [line for line in text.splitlines() if line.startswith("node")] == ["node 9 (new): added"]


def test_trouble_exits_with_2_and_a_message(command, tmp_path):
    for args, message in (
        (("diff", FIXTURE, tmp_path / "missing.json"), "No such file"),
        (("diff", FIXTURE, {**recorded(), "version": "1.0"}), "cannot be upgraded"),
        (("show", tmp_path), "directory"),
        (("show", FIXTURE, "-o", tmp_path / "graph.png"), "--format"),
        (("show", FIXTURE, "--format", "dot", "--label", "nothing"), "No node has the label"),
    ):
        status, text = command(*args)
        assert status == 2 and message in text
