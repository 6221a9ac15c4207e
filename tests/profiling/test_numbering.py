"""The numbers that we work out for an executable's nodes are the ones that CUPTI reports."""

import functools
import itertools

import pytest
from cuda.bindings import driver
from cuda.core import Device, Program, ProgramOptions
from hypothesis import given, settings
from hypothesis import strategies as st
from kernels import Vector, checked
from support import chain, with_edge_data

import cuda_graphkit as gk

MOST_KERNELS = 200


def shapes(holders):
    def nodes(kinds):
        return st.lists(st.tuples(kinds, st.sets(st.integers(0, 3))), min_size=1, max_size=4)

    def nested(inner):
        bodies = st.tuples(
            st.sampled_from(holders), st.lists(inner, min_size=1, max_size=3), st.integers(0, 2)
        )
        return nodes(leaves | bodies | bodies)

    leaves = st.sampled_from(["kernel", "kernel", "kernel", "empty", "removed"])
    return st.recursive(nodes(leaves), nested, max_leaves=8)


@functools.cache
def distinct_kernels():
    source = "".join(f'extern "C" __global__ void k{n}() {{}}' for n in range(MOST_KERNELS))
    module = Program(source, "c++", ProgramOptions(arch=f"sm_{Device().arch}")).compile("cubin")
    return [module.get_kernel(f"k{n}") for n in range(MOST_KERNELS)]


def add_kernel(graph, after, kernel):
    params = driver.CUDA_KERNEL_NODE_PARAMS()
    params.kern = kernel.handle
    params.gridDimX = params.gridDimY = params.gridDimZ = params.blockDimX = params.blockDimY = (
        params.blockDimZ
    ) = 1
    return checked(driver.cuGraphAddKernelNode(graph, after, len(after), params))


def build(graph, shape, kernels, top):
    """`top` is the graph that holds condition handles, or None inside a child graph, which can have none."""
    nodes = []
    for kind, wanted in shape:
        after = [node for index, node in enumerate(nodes) if index in wanted]
        if kind in ("kernel", "removed"):
            nodes.append(add_kernel(graph, after, next(kernels)))
            if kind == "removed":
                checked(driver.cuGraphDestroyNode(nodes.pop()))
        elif kind == "empty":
            nodes.append(checked(driver.cuGraphAddEmptyNode(graph, after, len(after))))
        elif kind[0] == "child" or top is None:
            with gk.wrap(checked(driver.cuGraphCreate(0)), take_ownership=True) as child:
                build(child.handle, kind[1][0], kernels, None)
                nodes.append(checked(driver.cuGraphAddChildGraphNode(graph, after, len(after), child.handle)))
        else:
            _, bodies, choice = kind
            params, context = driver.CUgraphNodeParams(), checked(driver.cuCtxGetCurrent())
            params.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
            params.conditional.handle = checked(
                driver.cuGraphConditionalHandleCreate(top, context, choice % len(bodies), 1)
            )
            params.conditional.type = driver.CUgraphConditionalNodeType(2 if len(bodies) != 2 else 0)
            params.conditional.size, params.conditional.ctx = len(bodies), context
            edges = [driver.CUgraphEdgeData() for _ in after]
            nodes.append(checked(with_edge_data("cuGraphAddNode")(graph, after, edges, len(after), params)))
            for body, inner in zip(params.conditional.phGraph_out, bodies, strict=True):
                build(body, inner, kernels, top)


def built(shape, kernels):
    graph = gk.wrap(checked(driver.cuGraphCreate(0)), take_ownership=True)
    build(graph.handle, shape, kernels, graph.handle)
    return graph


def check_records(exe, stream, may_be_unknown=False):
    with gk.profile() as prof:
        exe.launch(stream)
    # Now and then CUPTI reports a kernel in a conditional body as a node of a destroyed graph.
    records = [record for record in prof._trace.records if record[4] or record[3] >> 32 == exe.id]
    known = 0
    for record in records:
        try:
            node = exe.node_of(record[3])
        except ValueError:
            assert may_be_unknown
        else:
            known += 1
            assert (node.params.name, exe.tools_id_of(node)) == (prof._trace.names[record[2]], record[3])
    assert prof.report().counts[:3] == (known, 0, len(prof._trace.records) - known)
    return len(records)


@pytest.mark.parametrize("holders", [["child"], ["child", "conditional", "conditional"]])
def test_nested_graphs_with_removed_nodes(stream, driver_version, holders):
    seen = []

    @settings(max_examples=100)
    @given(shapes(holders))
    def check(shape):
        kernels = iter(distinct_kernels())
        graph = built(shape, kernels)
        exe = graph.instantiate()
        seen.append(check_records(exe, stream, "conditional" in holders and driver_version < 13020))
        if "conditional" not in holders:
            check_records(graph.instantiate(), stream)
            exe.update(built(shape, kernels))
            check_records(exe, stream)

    check()
    assert sum(seen) > 100


def test_an_update_from_a_graph_that_was_built_in_another_order(stream):
    graphs, kernels = [], iter(distinct_kernels())
    for branches in itertools.permutations(range(3)):
        graph = gk.wrap(checked(driver.cuGraphCreate(0)), take_ownership=True)
        nodes = {branch: add_kernel(graph.handle, [], next(kernels)) for branch in branches}
        add_kernel(graph.handle, [nodes[branch] for branch in range(3)], next(kernels))
        graphs.append(graph)
    exe = graphs[0].instantiate()
    graphs[0].close()
    for graph in graphs[1:]:
        exe.update(graph)
        assert check_records(exe, stream) == 4


def test_changes_after_instantiating(stream):
    x = Vector([0])
    graph = chain(stream, x, 1, 2, 3)
    assert graph.id
    exe = graph.instantiate()
    checked(driver.cuGraphDestroyNode(graph.nodes[0].handle))
    added = gk.GraphNode.from_handle(checked(driver.cuGraphAddEmptyNode(graph.handle, None, 0)), owner=graph)
    kept = next(node for node in graph.nodes if node.local_id == 2)
    assert exe.tools_id_of(kept) == exe.id << 32 | 2 != kept.tools_id
    for stranger in (added, chain(stream, x, 1).nodes[0]):
        with pytest.raises(ValueError, match="does not run the node"):
            exe.tools_id_of(stranger)
    with pytest.raises(ValueError, match="no known node"):
        exe.node_of(kept.tools_id)
