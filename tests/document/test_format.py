import json
import os

import pytest
from backend import ROOT
from documents import FIXTURE, changed, load, long_chain, recorded
from hypothesis import given
from hypothesis import strategies as st
from mutation import mutants

import cuda_graphkit as gk
from cuda_graphkit.document import _document, picture
from cuda_graphkit.document.compare import compare
from cuda_graphkit.document.model import DTYPE_SIZES

NODE = ("graphs", 0, "nodes")


def test_the_recorded_document_opens_whole():
    document = gk.GraphDocument.load(FIXTURE)
    assert json.loads(document.to_json()) == recorded()
    assert [node.type for node in document.nodes] == [
        "memset",
        "memcpy",
        "kernel",
        "kernel",
        "graph",
        "conditional",
    ]
    assert [len(graph.nodes) for graph in document.graphs] == [6, 2, 1]


def test_the_published_schema_is_current_and_accepts_the_recording():
    published = (ROOT / "docs" / "graph.schema.json").read_text()
    assert json.loads(published) == json.loads(_document.json_schema())
    jsonschema = pytest.importorskip("jsonschema")
    jsonschema.validate(recorded(), json.loads(published))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(changed(("tensors", 0, "tid"), "x"), json.loads(published))


def test_how_a_file_was_saved_changes_nothing(tmp_path):
    path = tmp_path / "saved.json"
    path.write_text(json.dumps(recorded(), indent="\t", sort_keys=True) + "\n\n", "utf-8-sig", newline="\r\n")
    assert (
        gk.GraphDocument.load(path) == gk.GraphDocument.from_json(path.read_text("utf-8")) == load(recorded())
    )


@pytest.mark.parametrize(
    ("path", "value", "kind", "place"),
    [
        (("version",), "1.0", "version", "$.version"),
        (("version",), "2.3", "version", "$.version"),
        (("version",), 2.0, "version", "$.version"),
        (("format",), "other", "format", "$.format"),
        (("tensors",), {"x": {}}, "tensors", "$.tensors"),
        (("tensors", 1, "tid"), True, "tensors", "$.tensors[1].tid"),
        (("tensors", 1, "strides"), [], "tensors", "$.tensors[1].strides"),
        (("tensors", 1, "dtype"), "float64", "tensors", "$.tensors[1].dtype"),
        (("tensors", 1, "tid"), 1, "duplicate", "$.tensors[1].tid"),
        (("tensors", 1, "ragged_offset_tid"), 9, "reference", "$.tensors[1].ragged_offset_tid"),
        (("tensors", 0, "ragged_offset_tid"), 2, "cycle", "$.tensors"),
        (("tensors", 0, "shape"), [2**62], "limit", "$.tensors[0].shape"),
        ((*NODE, 1, "local_id"), 0, "duplicate", "$.graphs[0].nodes[1].local_id"),
        ((*NODE, 1, "ports", 0, "tid"), 9, "reference", "$.graphs[0].nodes[1].ports[0].tid"),
        ((*NODE, 4, "children"), [0], "cycle", "$.graphs[0].nodes[4].children"),
        ((*NODE, 4, "children"), [7], "reference", "$.graphs[0].nodes[4].children"),
        ((*NODE, 2, "kernel", "grid"), [1], "structure", "$.graphs[0].nodes[2].kernel.grid"),
        (("graphs", 0, "edges", 0, "target"), 99, "reference", "$.graphs[0].edges[0].target"),
        (("graphs", 0, "edges", 0), {"source": 5, "target": 1}, "cycle", "$.graphs[0].edges"),
    ],
)
def test_rejections(path, value, kind, place):
    with pytest.raises(gk.DocumentError) as caught:
        load(changed(path, value))
    assert (caught.value.kind, caught.value.path) == (kind, place)
    assert str(caught.value).startswith(place)


def test_only_explicit_uids_must_be_unique():
    data = changed(("tensors", 0, "uid"), 3)
    assert load(data).tensors[0].uid == 3
    data["tensors"][0]["uid_is_explicit"] = True
    with pytest.raises(gk.DocumentError, match="two tensors were given uid 3"):
        load(data)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (b"", "syntax"),
        (FIXTURE.read_bytes()[:-20], "syntax"),
        (FIXTURE.read_text().encode("utf-16"), "syntax"),
        (b"[]", "format"),
        (b'{"json_version": "1.0", "nodes": [], "tensors": {}}', "format"),
        (b'{"a":' * 2_000_000, "limit"),
    ],
    ids=range(6),
)
def test_what_is_no_document(text, kind):
    with pytest.raises(gk.DocumentError) as caught:
        gk.GraphDocument.from_json(text)
    assert caught.value.kind == kind


def test_limits_of_size_and_nesting(tmp_path):
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(gk.DocumentError, match="256 MiB"):
        gk.GraphDocument.load(tmp_path / "huge.json")
    holder = {"local_id": 0, "tools_id": 0, "type": "graph"}
    graphs = [{"id": n, "nodes": [{**holder, "children": [n + 1]}][: n < 65], "edges": []} for n in range(66)]
    with pytest.raises(gk.DocumentError, match="64 deep"):
        load({**recorded(), "graphs": graphs, "executables": []})


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "graph.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"graph\.json"):
        load(recorded()).save(path)
    assert (os.listdir(tmp_path), path.read_text()) == (["graph.json"], "old")


@given(
    names=st.lists(st.text(), max_size=5),
    tensors=st.lists(
        st.tuples(
            st.none() | st.text(), st.sampled_from(list(DTYPE_SIZES)), st.lists(st.integers(0, 9), max_size=3)
        )
    ),
)
def test_round_trips(names, tensors):
    data = long_chain(len(names), lambda index: names[:index], names.__getitem__)
    data["tensors"] = [
        {
            "tid": tid,
            "name": name,
            "dtype": dtype,
            "itemsize": DTYPE_SIZES[dtype],
            "shape": shape,
            "strides": shape,
            "address": 0,
        }
        for tid, (name, dtype, shape) in enumerate(tensors)
    ]
    document = load(data)
    again = gk.GraphDocument.from_json(document.to_json().encode())
    assert again == document and again.gid != document.gid
    assert [node.kernel.name for node in again.nodes] == names
    assert [(each.name, each.dtype, list(each.shape)) for each in again.tensors] == tensors


@given(mutants(FIXTURE.read_text()))
def test_a_mutated_document_is_rejected_or_valid(mutant):
    try:
        document = load(mutant)
    except gk.DocumentError as error:
        assert error.path.startswith("$")
    else:
        assert compare(document, gk.GraphDocument.from_json(document.to_json()), int.__eq__) == []
        compare(load(recorded()), document, int.__eq__)
        assert picture.to_dot(document).startswith("digraph")
