"""Updates of whole executables and of single nodes."""

import ctypes
import struct

import numpy as np
import pytest
from cuda.bindings import driver
from cuda.core import LaunchConfig, launch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernels import Vector, add, checked, compiled, negate
from support import chain

import cuda_graphkit as gk

SIZE = 4
VALUES = st.integers(-9, 9).map(float)
SLOTS = st.integers(0, 2)
COUNTS = st.integers(1, SIZE)
WORK = {
    "kernel": st.tuples(
        st.sampled_from(["add", "negate", "scale"]), SLOTS, VALUES, COUNTS, st.integers(1, 3)
    ),
    "fill": st.tuples(SLOTS, VALUES, COUNTS),
    "copy": st.tuples(SLOTS, COUNTS),
}


def bits(value):
    return struct.unpack("I", struct.pack("f", value))[0]


class Work:
    """One node's work on three vectors, as a stream call, as cuda.core's update and as our fields."""

    def __init__(self, kind, values, vectors):
        self.kind = kind
        if kind == "kernel":
            name, slot, value, count, self.grid = values
            self.kernel, out, x = compiled()[name], vectors[slot].address, vectors[slot - 1].address
            pointers = [np.uint64(out)] if name == "add" else [np.uint64(out), np.uint64(x)]
            self.args = (*pointers, *[np.float32(value)] * (name != "negate"), np.int32(count))
        else:
            slot, self.count = values[0], values[-1]
            self.to, self.origin, self.value = vectors[slot].address, vectors[slot - 1].address, values[1]

    def enqueue(self, stream):
        handle = stream.__cuda_stream__()[1]
        if self.kind == "kernel":
            launch(stream, LaunchConfig(grid=self.grid, block=32), self.kernel, *self.args)
        elif self.kind == "fill":
            checked(driver.cuMemsetD32Async(self.to, bits(self.value), SIZE, handle))
        else:  # cuda.core 1.2 cannot update the "unified" copies that cuMemcpyAsync leaves
            checked(driver.cuMemcpyDtoDAsync(self.to, self.origin, 4 * self.count, handle))

    def update_theirs(self, view):
        if self.kind == "kernel":
            view.update(config=LaunchConfig(grid=self.grid, block=32), kernel=self.kernel, args=self.args)
        elif self.kind == "fill":
            view.update(dst=self.to, value=struct.pack("f", self.value), width=self.count)
        else:
            view.update(dst=self.to, src=self.origin, size=4 * self.count)

    def fields(self, params):
        if self.kind == "kernel":
            return {"function": self.kernel, "grid": self.grid, "arguments": self.args}
        if self.kind == "fill":
            return {"address": self.to, "value": bits(self.value), "width": self.count}
        return {
            "source": params.source._replace(address=self.origin),
            "destination": params.destination._replace(address=self.to),
            "extent": 4 * self.count,
        }


def test_any_series_of_changes_does_what_cuda_cores_own_do(device, stream):
    vectors = [Vector([0] * SIZE) for _ in range(3)]

    def outcome(executable):
        for slot, vector in enumerate(vectors):
            vector.write(np.arange(SIZE) + 10 * slot + 1)
        executable.launch(stream)
        return [vector.read() for vector in vectors]

    @settings(max_examples=60)
    @given(st.lists(st.sampled_from(sorted(WORK)), min_size=1, max_size=5), st.data())
    def check(kinds, data):
        def drawn(kind):
            return Work(kind, data.draw(WORK[kind]), vectors)

        def built():
            works, builder = [drawn(kind) for kind in kinds], device.create_graph_builder().begin_building()
            for work in works:
                work.enqueue(builder.stream)
            return builder.end_building()

        first = latest = built()
        theirs, ours, exported = first.complete(), gk.wrap(first).instantiate(), gk.wrap(first).to_document()
        their_nodes = sorted(first.graph_definition.nodes(), key=lambda node: gk.wrap(node).local_id)
        for change in data.draw(
            st.lists(st.sampled_from(["node", "node", "off", "on", "graph"]), max_size=8)
        ):
            index = data.draw(st.integers(0, len(kinds) - 1))
            view = theirs[their_nodes[index]]
            node = data.draw(st.sampled_from([their_nodes[index], gk.wrap(latest).nodes[index]]))
            if change == "node":
                work = drawn(kinds[index])
                work.update_theirs(view)
                ours.update_node(node, **work.fields(gk.wrap(node).params))
            elif change == "graph":
                latest = built()
                theirs.update(latest)
                ours.update(latest.graph_definition)
            else:
                view.enable() if change == "on" else view.disable()
                ours.set_enabled(node, change == "on")
            assert outcome(ours) == outcome(theirs)
            enabled = [node.type != "empty" for node in ours.to_document().nodes]
            assert enabled == [theirs[node].is_enabled for node in their_nodes]
        assert gk.wrap(first).to_document().graphs == exported.graphs

    check()


def test_fields_keep_their_last_values_and_the_definition_stays(stream):
    x = Vector([0, 0])
    graph = chain(stream, x, 1)
    exe, other, (node,) = graph.instantiate(), graph.instantiate(), graph.nodes
    before = node.params, node.tools_id, exe.tools_id_of(node)
    exe.update_node(node, arguments={1: np.float32(5)})
    exe.update_node(node, arguments={2: ctypes.c_int(1)}, grid=(2, 1))
    exe.launch(stream)
    other.launch(stream)
    assert x.read() == [6, 1]
    assert (node.params, node.tools_id, exe.tools_id_of(node)) == before
    kernel = exe.to_document().nodes[0].kernel
    assert (kernel.grid, kernel.arguments[1].data) == ((2, 1, 1), struct.pack("f", 5))
    exe.update_node(node, **node.params._asdict())
    assert exe.to_document().graphs == graph.to_document().graphs
    for name in ("params", "local_id", "tools_id"):
        with pytest.raises(AttributeError):
            setattr(node, name, 0)


def test_a_copy_keeps_its_kinds_of_memory(stream):
    x = Vector([1, 2, 3, 4])
    with gk.capture(stream) as graph:
        checked(driver.cuMemcpyAsync(x.address, x.address + 4, 4, stream.handle))
    exe, (node,) = graph.instantiate(), graph.nodes
    source = node.params.source
    exe.update_node(node, source=source._replace(address=x.address + 8), extent=8)
    assert source.memory == "unified"
    with pytest.raises(gk.UpdateError):
        exe.update_node(node, source=source._replace(memory="device"))
    with pytest.raises(TypeError, match="CopyEndpoint"):
        exe.update_node(node, source=x.address)
    exe.launch(stream)
    assert x.read() == [3, 4, 3, 4]


def test_a_node_of_a_child_graph_and_one_found_by_its_id(stream):
    x, parent = Vector([0]), gk.wrap(checked(driver.cuGraphCreate(0)), take_ownership=True)
    with chain(stream, x, 1, 2) as child:
        checked(driver.cuGraphAddChildGraphNode(parent.handle, None, 0, child.handle))
    exe = parent.instantiate()
    ids = [exe.tools_id_of(node) for node in parent.nodes[0].child_graphs[0].nodes]
    parent.close()
    exe.set_enabled(exe.node_of(ids[0]), False)
    exe.update_node(exe.node_of(ids[1]), arguments={1: np.float32(20)})
    exe.launch(stream)
    assert x.read() == [20]
    assert [node.type for node in exe.to_document().graphs[1].nodes] == ["empty", "kernel"]


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"gird": 1}, TypeError, "no parameter 'gird'. It has name, grid"),
        ({"grid": 1.5}, TypeError, "grid is up to three ints"),
        ({"grid": (1, 1, 1, 1)}, TypeError, "grid is up to three ints"),
        ({"block": -1}, ValueError, "out of range"),
        ({"grid": 0}, gk.UpdateError, "driver does not allow"),
        ({"arguments": {1: 0.5}}, TypeError, "np.float32"),
        ({"arguments": {1: np.float64(0.5)}}, ValueError, r"\[8, 4, 4\] bytes, and these have \[8, 8, 4\]"),
        ({"arguments": {3: b"1234"}}, ValueError, "3 arguments"),
        ({"arguments": ()}, ValueError, "bytes"),
        ({"function": 0}, TypeError, "Kernel"),
        ({"name": "negate"}, ValueError, "function="),
        ({"priority": -1}, gk.UpdateError, "launch attribute"),
    ],
)
def test_bad_fields_change_nothing(stream, fields, error, words):
    x = Vector([0])
    graph = chain(stream, x, 1)
    exe = graph.instantiate()
    with pytest.raises(error, match=words):
        exe.update_node(graph.nodes[0], **fields)
    exe.launch(stream)
    assert x.read() == [1]
    assert exe.to_document().graphs == graph.to_document().graphs


def test_nodes_that_cannot_be_changed(stream):
    x = Vector([0])
    graph = chain(stream, x, 1)
    empty = checked(driver.cuGraphAddEmptyNode(graph.handle, None, 0))
    exe = graph.instantiate()
    with pytest.raises(TypeError, match="Only kernel, copy and fill"):
        exe.set_enabled(graph.nodes[1], False)
    with pytest.raises(TypeError, match="Expected a GraphNode, not a Graph"):
        exe.update_node(graph)
    with pytest.raises(TypeError, match="True or False"):
        exe.set_enabled(graph.nodes[0], "no")
    with pytest.raises(ValueError, match="does not run"):
        exe.set_enabled(graph.clone().nodes[0], False)
    checked(driver.cuGraphDestroyNode(empty))
    with pytest.raises(gk.UpdateError, match="other nodes now"):
        exe.set_enabled(graph.nodes[0], False)
    exe.close()
    with pytest.raises(gk.ClosedError):
        exe.set_enabled(graph.nodes[0], False)


def test_update_takes_what_wrap_takes(device, stream):
    x, builder = Vector([0]), device.create_graph_builder().begin_building()
    add(x, 10, builder)
    builder.end_building()
    exe, raw = chain(stream, x, 1).instantiate(), chain(stream, x, 100)
    for graph in (builder, builder.graph_definition, raw.handle):
        exe.update(graph)
        exe.launch(stream)
    assert x.read() == [120]
    with pytest.raises(TypeError, match="definition, not a GraphExec"):
        exe.update(builder.complete())
    with pytest.raises(TypeError, match="Cannot wrap str"):
        exe.update("graph")


def test_a_profile_follows_changed_nodes(stream):
    x = Vector([0])
    with gk.capture(stream) as graph:
        with gk.label("first"):
            negate(x, x, stream)
        with gk.label("second"):
            add(x, 1, stream)
    exe, (first, second) = graph.instantiate(), graph.nodes
    with gk.profile() as prof:
        for amount in range(3):
            exe.update_node(second, arguments={1: np.float32(amount)})
            exe.launch(stream)
        exe.update_node(first, function=compiled()["square"])
        exe.launch(stream)
        exe.launch(stream)
        exe.set_enabled(second, False)
        exe.launch(stream)
    report = prof.report()
    assert report.counts == (11, 0, 0, 0, 0)
    assert len(prof._trace.documents) == 3  # other arguments need no other document
    assert {(row.name, row.tools_id, row.runs) for row in report.nodes} == {
        ("negate", first.tools_id, 3),
        ("square", first.tools_id, 3),
        ("add", second.tools_id, 5),
    }
    assert [(row.name, row.runs) for row in report.labels] == [("first", 6), ("second", 5)]
    assert [(each.launches, len(each.critical_path)) for each in report.graphs] == [(3, 2), (2, 2), (1, 1)]
    assert report.render("html").count("<svg") == 3


def test_a_profile_keeps_the_times_of_a_node_that_is_disabled_while_it_runs(fake, stream):
    x = Vector([0])
    graph = chain(stream, x, 1)
    exe = graph.instantiate()
    with gk.profile() as prof:
        exe.launch(stream)
        fake.set_busy(True)
        exe.set_enabled(graph.nodes[0], False)
    assert prof.report().counts == (1, 0, 0, 0, 0)


@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_disabling_a_node_in_a_profile_leaves_an_open_capture_whole(device, stream, mode):
    x, other = Vector([0]), device.create_stream()
    graph = chain(stream, x, 1)
    exe = graph.instantiate()
    with gk.profile():
        exe.launch(stream)
        with gk.capture(other, mode=mode) as captured:
            exe.set_enabled(graph.nodes[0], False)
            add(x, 10, other)
        exe.launch(stream)
        captured.instantiate().launch(stream)
    assert x.read() == [11]


def test_diff_takes_graphs_executables_and_documents(device, stream):
    x, y, builder = Vector([0]), Vector([0]), device.create_graph_builder().begin_building()
    add(y, 1, builder)
    graph = chain(stream, x, 1)
    exe = graph.instantiate()
    assert gk.diff(graph, builder.end_building()) == gk.diff(graph.to_document(), exe) == []
    (moved,) = gk.diff(graph, builder, addresses=True)
    assert moved == gk.Difference(
        "node 0 (add)", f"argument 0 points to {y.address:#x} instead of {x.address:#x}"
    )
    exe.update_node(graph.nodes[0], grid=2)
    assert list(map(str, gk.diff(graph, exe))) == ["node 0 (add): grid changed from (1, 1, 1) to (2, 1, 1)"]
    for bad, advice in (("graph.json", "GraphDocument.load"), (graph.nodes[0], "containing_graph")):
        with pytest.raises(TypeError, match=advice):
            gk.diff(graph, bad)


def test_each_form_that_ran_is_saved_for_another_profiler(stream, tmp_path):
    x = Vector([0])
    graph = chain(stream, x, 1, 2)
    exe = graph.instantiate()
    with gk.save_graphs(tmp_path):
        exe.launch(stream)
        exe.set_enabled(graph.nodes[0], False)
        exe.update_node(graph.nodes[1], grid=3)
        exe.launch(stream)
    saved = [gk.GraphDocument.load(path) for path in tmp_path.iterdir()]
    forms = [tuple(node.kernel and node.kernel.grid[0] for node in each.nodes) for each in saved]
    assert len(forms) == 2 and set(forms) == {(1, 1), (None, 3)}
