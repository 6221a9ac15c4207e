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


def test_show_demangles_and_keeps_text_as_text(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")  # so that the name is not wrapped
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


@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("repro-1.0.zip", "repro run"),
        ("profile-1.0.json", "report"),
        ("nsight/trace.sqlite", "report"),
        ("pytorch/trace.json", "report"),
    ],
)
def test_another_kind_of_file_gets_its_own_command_named(command, name, right):
    for args in (["show"], ["diff", FIXTURE]):
        status, text = command(*args, FIXTURE.parent / name)
        assert status == 2 and f"`cuda-graphkit {right}`" in text and "UTF-8" not in text


def with_one_argument(name, data):
    document = long_chain(1, name=lambda _: name)
    argument = {"data": base64.b64encode(data).decode(), "significant": [0, len(data)]}
    document["graphs"][0]["nodes"][0]["kernel"]["arguments"] = [argument]
    return document


@pytest.mark.parametrize(
    ("name", "code", "values", "shown"),
    [
        ("_Z1kf", "f", (1, 0.5), ("1.0", "0.5")),
        ("_Z1kIfEvT_", "f", (0.1, 3.4028234e38), ("0.1", "3.4028235e+38")),
        ("_Z1kf", "I", (0x7FC00000, 0x7FC00001), ("nan (0x7fc00000)", "nan (0x7fc00001)")),
        ("_Z1kd", "d", (-0.0, 0.1 + 0.2), ("-0.0", "0.30000000000000004")),
        ("_Z1k6__half", "e", (0.1, float("inf")), ("0.1", "inf")),
        ("_Z1k13__nv_bfloat16", "H", (0x3F80, 0xC020), ("1.0", "-2.5")),
        ("_Z1ki", "i", (-1, 16), ("-1", "16")),
        ("_Z1km", "Q", (2**64 - 1, 16), (str(2**64 - 1), "16")),
        ("_Z1kb", "?", (False, True), ("false", "true")),
        ("_Z1kN2at6native11FillFunctorIfEE", "f", (1, 0.5), ("1.0", "0.5")),
        ("_Z1kN2at6native15CUDAFunctor_addIfEE", "Q", (0, 0x3F80 << 48), ("{0.0, 0.0}", "{0.0, 1.0}")),
        ("_Z1kPf", "Q", (16, 32), ("0x10", "0x20")),
        ("_Z1kff", "f", (1, 0.5), ("0x3f800000", "0x3f000000")),  # the name does not fit the arguments
        ("k", "f", (1, 0.5), ("0x3f800000", "0x3f000000")),
    ],
)
def test_arguments_are_shown_by_the_types_in_a_mangled_name(command, name, code, values, shown):
    old, new = (with_one_argument(name, struct.pack(code, value)) for value in values)
    assert command("diff", old, new)[1].endswith("argument 0 changed from {} to {}\n".format(*shown))
    assert f" {shown[1]}\n" in command("show", new)[1]
