"""Labels, tensors and documents of live graphs."""

import pytest
from cuda.bindings import driver
from kernels import Vector, add, checked, negate
from support import chain, until_replayed, vectors

import cuda_graphkit as gk


def paths(graph):
    return ["/".join(label.name for label in node.labels) for node in graph.to_document().nodes]


def test_labels_nest_decorate_and_follow_every_stream(device, stream):
    x, side = Vector([0]), device.create_stream()
    decorated = gk.label("decorated")(add)
    decorated(x, 1, stream)
    with gk.label("outside"), gk.capture(stream) as graph:
        add(x, 1, stream)
        with gk.label("block", layer=3, kind=float):
            side.wait(stream)
            add(x, 1, side)
            decorated(x, 1, stream)
            stream.wait(side)
            with gk.label("empty"):
                pass
        add(x, 1, stream)
    assert (
        paths(graph)
        == paths(graph.clone())
        == ["outside", "outside/block", "outside/block/decorated", "outside"]
    )
    assert graph.to_document().nodes[1].labels[1].metadata == {"layer": 3, "kind": "<class 'float'>"}


def test_labels_in_cuda_cores_own_capture(stream):
    x, builder = Vector([0]), stream.create_graph_builder().begin_building()
    add(x, 1, builder)
    with gk.label("second"):
        add(x, 1, builder)
    gk.label("third")(add)(x, 1, builder)
    assert paths(gk.wrap(builder.end_building())) == ["", "second", "third"]


def test_labels_in_a_raw_capture_take_a_stream(stream):
    x = Vector([0])
    checked(driver.cuStreamBeginCapture(stream.handle, driver.CUstreamCaptureMode(1)))
    with gk.label("named", stream=stream.handle):
        add(x, 1, stream)
    assert paths(gk.wrap(checked(driver.cuStreamEndCapture(stream.handle)), take_ownership=True)) == ["named"]


def test_nested_graphs(stream):
    x = Vector([0])
    child = chain(stream, x, 1, 2)
    parent = gk.wrap(checked(driver.cuGraphCreate(0)), take_ownership=True)
    checked(driver.cuGraphAddChildGraphNode(parent.handle, None, 0, child.handle))
    document = parent.to_document()
    assert document.nodes[0].children == (1,)
    assert [node.kernel.name for node in document.graphs[1].nodes] == ["add", "add"]


def test_a_document_holds_the_graphs_ids_and_executables(stream):
    graph = chain(stream, Vector([0]), 1, 2)
    exe, live = graph.instantiate(), graph.to_document()
    loaded = gk.GraphDocument.from_json(graph.to_json())
    assert loaded == live
    assert (loaded.id, [each.id for each in loaded.executables]) == (graph.id, [exe.id])
    assert [node.tools_id for node in loaded.nodes] == list(graph.tools_ids)
    assert [(edge.source, edge.target) for edge in loaded.edges] == [(0, 1)]
    later = chain(stream, None).to_document()
    assert loaded.recorded_gid == live.gid and len({loaded.gid, live.gid, later.gid}) == 3


def test_duplicate_and_missing_names_give_four_tensors(stream):
    arrays = [Vector([0]) for _ in range(4)]
    with gk.capture(stream) as graph:
        for array, name in zip(arrays, ("x", "x", None, None), strict=True):
            graph.tensor(array, name)
            add(array, 1, stream)
    document = gk.GraphDocument.from_json(graph.to_json())
    assert [(each.name, each.uid) for each in document.tensors] == [("x", None)] * 2 + [(None, None)] * 2
    assert [node.ports[0].tid for node in document.nodes] == [each.tid for each in document.tensors]
    assert len({each.tid for each in document.tensors}) == 4


def test_a_uid_that_equals_anothers_tid(stream):
    out, x = vectors()
    with gk.capture(stream) as graph:
        negate(out, x, stream)
    graph.tensor(out, uid=2)
    graph.tensor(x, uid=1)
    document = gk.GraphDocument.from_json(graph.to_json())
    first, second = document.tensors
    assert int(first.uid) == int(second.tid) and first.uid != second.tid and first.uid_is_explicit
    assert [port.tid for port in document.nodes[0].ports] == [first.tid, second.tid]
    assert first.uid not in {second.tid: second}


def test_shared_ragged_offsets_load_as_one_object(stream):
    graph, arrays = chain(stream, None), [Vector([0]) for _ in range(3)]
    offsets = graph.tensor(arrays[0])
    for array in arrays[1:]:
        graph.tensor(array, ragged_offset=offsets)
    offsets, q, k = gk.GraphDocument.from_json(graph.to_json()).tensors
    assert q.ragged_offset is k.ragged_offset is offsets


def test_ports_have_offsets_and_say_whether_they_are_inferred(stream):
    x = Vector([0] * 16)
    with gk.capture(stream) as graph:
        add(x[4:], 1, stream)
        checked(driver.cuMemcpyAsync(x.address + 8, x.address, 4, stream.handle))
    graph.tensor(x)
    ports = [
        (port.offset, port.role, port.inferred) for node in graph.to_document().nodes for port in node.ports
    ]
    assert ports == [(16, "argument", True), (0, "source", False), (8, "destination", False)]


def test_bad_declarations(stream):
    graph, x = chain(stream, None), Vector([0])
    tensor = graph.tensor(x, uid=1)
    for options in ({"uid": 1}, {"uid": tensor.tid}, {"uid": 2**63}, {"name": 5}, {"ragged_offset": x}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            graph.tensor(x, **options)
    with pytest.raises(ValueError, match="ragged_offset"):
        chain(stream, None).tensor(x, ragged_offset=tensor)
    with pytest.raises(TypeError, match="device array"):
        graph.tensor([1.0])
    assert len(graph.to_document().tensors) == 1


def test_a_cache_entry_declares_its_arguments_and_results(device, stream):
    def step(x, stream):
        out = device.allocate(64, stream=stream)
        with gk.label("copy"):
            checked(driver.cuMemcpyAsync(out.handle, x.address, 64, stream.handle))
        return out

    cached, x = gk.graphed(step, stream=stream), Vector([0] * 16)
    until_replayed(cached, lambda: cached(x))
    (document,) = cached.documents()
    assert [(each.name, each.dtype, each.shape) for each in document.tensors] == [
        ("x", "float32", (16,)),
        ("result", "uint8", (64,)),
    ]
    assert [int(port.tid) for port in document.nodes[0].ports] == [1, 2]
    assert document.nodes[0].labels[0].name == "copy" and len(document.executables) == 1
