"""MXFP8's types and block scales in documents, archives and plans. No MXFP8 kernel runs here."""

import json

import pytest
from programs import Bytes
from rerunning import recorded, repro, rewritten, run_plan, succeeds

import cuda_graphkit as gk
from cuda_graphkit.repro.archive import Rerun, open_archive


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("mxfp8"), "mxfp8")


def described(document):
    return [(t.tid, t.dtype, t.block_scale and t.block_scale.tid, t.block_shape) for t in document.tensors]


EXPECTED = [
    (1, "float8_e8m0fnu", None, ()),
    (2, "float8_e4m3fn", 1, (1, 32)),
    (3, "float8_e8m0fnu", None, ()),
    (4, "float8_e4m3fn", 3, (1, 16)),
]


def test_documents_and_archives_keep_the_scales(recording, tmp_path):
    document = gk.GraphDocument.load(next(recording.glob("graph-*.json")))
    assert document.version == "2.2" and described(document) == EXPECTED
    assert succeeds("run", recording).count("4 tensors and all") == 2
    # The last node copies only the data, and its scales come along.
    succeeds("shrink", recording, "--node", 2, "-o", tmp_path / "small.zip")
    (execution,), blobs = open_archive(tmp_path / "small.zip")
    assert described(Rerun(execution, blobs).document) == EXPECTED
    assert "4 tensors and all" in succeeds("run", tmp_path / "small.zip")


def test_an_fp8_nan_is_found_in_a_declared_tensor(recording, tmp_path):
    text = succeeds("extract", recording, "--nan", "-o", tmp_path / "nan.zip")
    assert "Execution 2 is the first dump with a NaN in tensor 2" in text
    text = succeeds("shrink", tmp_path / "nan.zip", "--nan", "-o", tmp_path / "small.zip")
    assert "yields a NaN is node 1 (fill of 1 bytes)" in text


def test_a_plan_binds_data_only_with_its_scales(recording, tmp_path):
    options = recording, "--execution", 1, "-o", tmp_path / "plan.zip"
    status, text = repro("plan", *options, "--keep-the-rest")
    assert status == 2 and "needs new block scales" in text and "--uid 1=UID" in text
    succeeds("plan", *options, "--uid", "1=2")
    assert gk.Plan.load(tmp_path / "plan.zip").block_scales == {1: (2, (1, 32)), 3: (4, (1, 16))}
    code = """
        import sys, numpy as np, cuda_graphkit as gk
        arrays = {uid: np.full((4, 64 if uid % 2 else 4), uid, "B") for uid in (1, 2, 3, 4)}
        gk.Plan.load(sys.argv[1]).run(arrays)
        print(*arrays[3][0, :5], arrays[4][3, 3])
    """
    done = run_plan(tmp_path / "plan.zip", code)
    assert done.stdout == "1 1 1 64 1 2\n", done.stderr

    def drop_scales(manifest, members):
        assert manifest["version"] == "1.2"
        del manifest["bindings"][0]

    with pytest.raises(gk.ReproError, match="bindings"):
        gk.Plan.load(rewritten(tmp_path / "plan.zip", tmp_path / "bad.zip", drop_scales))


def test_wrong_declarations(stream):
    data, few = Bytes((4, 64), 0), Bytes((4,), 0)
    with gk.capture(stream) as graph:
        pass
    scale = graph.tensor(few, dtype="float8_e8m0fnu")
    for options, message in (
        ({"dtype": "float16"}, "a type of 1 bytes"),
        ({"block_scale": few}, "block_scale must be a tensor"),
        ({"block_scale": scale}, "8 blocks, and only 4 scales"),
        ({"block_scale": scale, "block_shape": (64,)}, "for each dimension"),
        ({"block_scale": scale, "block_shape": (0, 64)}, "positive"),
        ({"block_shape": (1, 32)}, "needs a block scale"),
    ):
        with pytest.raises(ValueError, match=message):
            graph.tensor(data, **options)
    assert graph.tensor(data, block_scale=scale, block_shape=(2, 32)).block_scale is scale


@pytest.mark.parametrize(
    ("index", "fields", "kind"),
    [
        (1, {"block_scale_tid": 9}, "reference"),
        (1, {"block_shape": [1, 1]}, "tensors"),
        (0, {"block_scale_tid": 2, "block_shape": [1, 1]}, "cycle"),
    ],
)
def test_wrong_documents(recording, index, fields, kind):
    document = json.loads(next(recording.glob("graph-*.json")).read_text())
    document["tensors"][index].update(fields)
    with pytest.raises(gk.DocumentError) as caught:
        gk.GraphDocument.from_json(json.dumps(document))
    assert caught.value.kind == kind
