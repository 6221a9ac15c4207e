import ctypes
import struct

import pytest
from cuda.bindings import driver
from kernels import Vector, add, checked, compiled, negate
from support import chain, raw_graph, vectors, with_edge_data

import cuda_graphkit as gk
from cuda_graphkit._cupti.library import open_cupti
from cuda_graphkit._tools_id import join_tools_id, split_tools_id


def cupti_id(function, wrapper, width=ctypes.c_uint32):
    value = width()
    assert getattr(open_cupti(), function)(ctypes.c_void_p(int(wrapper.handle)), ctypes.byref(value)) == 0
    return value.value


def test_ids_equal_cuptis(stream):
    graph = chain(stream, Vector([0]), 1, 2, 3)
    exe = graph.instantiate()
    assert graph.id == cupti_id("cuptiGetGraphId", graph)
    assert exe.id == cupti_id("cuptiGetGraphExecId", exe)
    expected = [cupti_id("cuptiGetGraphNodeId", node, ctypes.c_uint64) for node in graph.nodes]
    assert [node.tools_id for node in graph.nodes] == list(graph.tools_ids) == expected


def test_a_tools_id_is_the_graph_id_above_the_local_id(stream):
    graph = chain(stream, Vector([0]), 1, 2, 3)
    assert [split_tools_id(node.tools_id) for node in graph.nodes] == [(graph.id, n) for n in range(3)]
    assert [join_tools_id(graph.id, node.local_id) for node in graph.nodes] == list(graph.tools_ids)


def test_ids_are_read_only(stream):
    graph = chain(stream, Vector([0]), 1)
    node, exe = graph.nodes[0], graph.instantiate()
    for owner, name in (
        (graph, "id"),
        (exe, "id"),
        (node, "local_id"),
        (node, "tools_id"),
        (node, "containing_graph"),
    ):
        with pytest.raises(AttributeError):
            setattr(owner, name, 1)


def test_clones_and_executables_get_new_ids(stream):
    graph = chain(stream, Vector([0]), 1, 2)
    clone = graph.clone()
    assert len({graph.id, clone.id, graph.instantiate().id, graph.instantiate().id}) == 4
    assert [node.local_id for node in clone.nodes] == [0, 1]
    assert clone.nodes[0].containing_graph is clone


def test_a_removed_node_leaves_a_hole_and_closes(device):
    graph = gk.wrap(raw_graph(3), take_ownership=True)
    removed = graph.nodes[1]
    checked(driver.cuGraphDestroyNode(removed.handle))
    assert [node.local_id for node in graph.nodes] == [0, 2]
    checked(driver.cuGraphAddEmptyNode(graph.handle, None, 0))
    assert sorted(node.local_id for node in graph.nodes) == [0, 2, 3]
    with pytest.raises(gk.ClosedError):
        _ = removed.local_id


def test_kernel_copy_and_fill_parameters(stream):
    out, x = vectors()
    with gk.capture(stream) as graph:
        add(x, 2.5, stream)
        checked(driver.cuMemcpyAsync(out.address, x.address, 32, stream.handle))
        checked(driver.cuMemsetD32Async(x.address, 7, 4, stream.handle))
    assert [node.type.name for node in graph.nodes] == ["KERNEL", "MEMCPY", "MEMSET"]
    kernel, copy, fill = (node.params for node in graph.nodes)
    assert kernel[:4] == ("add", (1, 1, 1), (128, 1, 1), 0)
    assert kernel.arguments == (struct.pack("Q", x.address), struct.pack("f", 2.5), struct.pack("i", 16))
    assert (copy.source.address, copy.destination.address, copy.extent) == (
        x.address,
        out.address,
        (32, 1, 1),
    )
    assert fill[:5] == (x.address, 7, 4, 4, 1)


def test_a_diamond(device, stream):
    out, x = vectors()
    side = device.create_stream()
    with gk.capture(stream) as graph:
        add(x, 1, stream)
        side.wait(stream)
        add(x, 2, stream)
        add(out, 3, side)
        stream.wait(side)
        negate(out, x, stream)
    top, left, right, bottom = graph.nodes
    assert graph.roots == (top,)
    assert set(top.successors) == set(bottom.predecessors) == {left, right}
    assert top.predecessors == bottom.successors == ()
    assert {edge[:2] for edge in graph.edges} == {(top, left), (top, right), (left, bottom), (right, bottom)}


def test_edge_data(device, stream):
    x = Vector([0])
    graph = chain(stream, x, 1, 2, 3)
    first, _, last = graph.nodes
    data = driver.CUgraphEdgeData()
    data.from_port, data.type = 1, 1
    checked(with_edge_data("cuGraphAddDependencies")(graph.handle, [first.handle], [last.handle], [data], 1))
    assert (first, last, 1, 0, 1) in graph.edges
    assert last in first.successors


def test_an_empty_graph(stream):
    graph = chain(stream, None)
    assert graph.nodes == graph.edges == graph.roots == ()
    graph.instantiate().launch(stream)


def test_a_child_graph_is_an_embedded_copy(stream):
    child = chain(stream, Vector([0]), 1, 2)
    parent = gk.wrap(raw_graph(0), take_ownership=True)
    checked(driver.cuGraphAddChildGraphNode(parent.handle, None, 0, child.handle))
    (embedded,) = parent.nodes[0].child_graphs
    assert embedded.id not in (child.id, parent.id)
    assert embedded.nodes[1].local_id == 1
    assert embedded.nodes[1].containing_graph is embedded is parent.nodes[0].child_graphs[0]
    parent.close()
    assert embedded.closed


def test_conditional_bodies(stream, driver_version):
    x = Vector([0])
    builder = stream.create_graph_builder().begin_building()
    for amount, branch in enumerate(builder.if_else(builder.create_condition(default_value=1))):
        add(x, amount, branch.begin_building())
        branch.end_building()
    (node,) = gk.wrap(builder.end_building()).nodes
    assert node.type is gk.NodeType.CONDITIONAL
    if driver_version < 13020:
        with pytest.raises(gk.UnavailableError, match=r"CUDA 13\.2"):
            _ = node.child_graphs
    else:
        assert node.params == ("if", 2)
        assert [body.nodes[0].params.arguments[1] for body in node.child_graphs] == [
            bytes(4),
            struct.pack("f", 1),
        ]


def test_allocation_nodes(stream):
    with gk.capture(stream) as graph:
        address = checked(driver.cuMemAllocAsync(512, stream.handle))
        checked(driver.cuMemFreeAsync(address, stream.handle))
    assert [node.params for node in graph.nodes] == [(int(address), 512), (int(address), None)]
    with pytest.raises(gk.CudaError, match="cannot be cloned") as caught:
        graph.clone()
    assert caught.value.code == 801


def test_a_node_type_from_the_future(fake, device):
    graph = gk.wrap(raw_graph(), take_ownership=True)
    fake.set_node_type(graph.nodes[0], 77)
    node = graph.nodes[0]
    assert (node.type, node.type.name, node.params, node.child_graphs) == (77, "UNKNOWN_77", None, ())
    assert gk.GraphDocument.from_json(graph.to_json()).nodes[0].type == "unknown_77"


def test_the_graph_of_a_bare_node(device, driver_version):
    handle = raw_graph(0)
    node = gk.wrap(checked(driver.cuGraphAddEmptyNode(handle, None, 0)))
    if driver_version < 13010:
        with pytest.raises(gk.UnavailableError, match=r"CUDA 13\.1"):
            _ = node.containing_graph
    else:
        assert int(node.containing_graph.handle) == int(handle)
    graph = gk.wrap(handle, take_ownership=True)
    assert gk.GraphNode.from_handle(node.handle, owner=graph).containing_graph is graph


def test_device_node_update_supported(stream, driver_version):
    node = chain(stream, Vector([0]), 1).nodes[0]
    if driver_version < 13030:
        for read in (
            lambda: node.device_node_update_supported,
            lambda: gk.device_node_update_supported(compiled()["add"]),
        ):
            with pytest.raises(gk.UnavailableError, match=r"CUDA 13\.3"):
                read()
    else:
        assert node.device_node_update_supported is gk.device_node_update_supported(compiled()["add"])
    with pytest.raises(TypeError, match="Kernel"):
        gk.device_node_update_supported("add")
    with pytest.raises(TypeError, match="EMPTY"):
        _ = gk.wrap(raw_graph(), take_ownership=True).nodes[0].device_node_update_supported


@pytest.mark.simulated
def test_device_node_update_supported_comes_from_the_driver(device, driver_version):
    if driver_version < 13030:
        pytest.skip("needs CUDA 13.3")
    assert [gk.device_node_update_supported(compiled()[name]) for name in ("add", "spin")] == [True, False]


def test_a_repr_shows_ids_and_names(stream):
    x = Vector([0])
    with gk.capture(stream) as graph:
        add(x, 1, stream)
        checked(driver.cuMemsetD32Async(x.address, 0, 1, stream.handle))
        assert repr(graph) == "<Graph being captured>"
    exe, (kernel, fill), number = graph.instantiate(), graph.nodes, graph.id
    assert list(map(repr, (graph, exe, kernel, fill))) == [
        f"<Graph id={number} nodes=2 owned>",
        f"<GraphExec id={exe.id} graph={number} owned>",
        f"<GraphNode local_id=0 tools_id={kernel.tools_id} kernel add>",
        f"<GraphNode local_id=1 tools_id={fill.tools_id} memset>",
    ]
    graph.close()
    assert (repr(graph), repr(kernel)) == ("<Graph closed>", "<GraphNode closed>")
