import copy
import gc
import weakref

import pytest
from cuda.bindings import driver
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    consumes,
    invariant,
    rule,
    run_state_machine_as_test,
)
from kernels import Vector, add, checked
from support import chain, raw_graph, run_python

import cuda_graphkit as gk


def built(stream, x):
    builder = stream.create_graph_builder().begin_building()
    add(x, 1, builder)
    return builder.end_building()


def test_a_handle_is_borrowed_unless_ownership_is_taken(device):
    handle = raw_graph(2)
    gk.wrap(handle).close()
    assert checked(driver.cuGraphGetNodes(handle))[1] == 2
    graph = gk.wrap(handle, take_ownership=True)
    assert graph is gk.Graph.from_handle(int(handle)) is gk.wrap(graph.handle) is gk.wrap(graph)


def test_the_owner_is_kept_alive(device):
    class Owner:
        pass

    owner, handle = Owner(), raw_graph()
    watcher = weakref.ref(owner)
    node = gk.Graph.from_handle(handle, owner=owner, take_ownership=True).nodes[0]
    del owner
    gc.collect()
    assert watcher() is not None
    del node
    assert watcher() is None


def test_a_reused_address_gives_a_new_wrapper_and_id(device):
    seen, addresses = [], set()
    while len(seen) < len(addresses) + 10:  # until an address has come back ten times
        assert len(seen) < 100_000
        handle = raw_graph()
        graph = gk.wrap(handle)
        seen.append((graph, graph.id))
        addresses.add(int(handle))
        checked(driver.cuGraphDestroy(handle))
    assert len({id(graph) for graph, _ in seen}) == len({graph_id for _, graph_id in seen}) == len(seen)


def test_use_after_close(stream):
    with chain(stream, Vector([0]), 1) as graph, graph.instantiate() as exe:
        node = graph.nodes[0]
    graph.close()
    uses = [
        graph.clone,
        graph.instantiate,
        graph.to_json,
        lambda: exe.launch(stream),
        lambda: exe.upload(stream),
    ]
    uses += [
        lambda n=name: getattr(graph, n) for name in ("id", "nodes", "edges", "roots", "handle", "tools_ids")
    ]
    uses += [
        lambda n=name: getattr(node, n) for name in ("local_id", "tools_id", "containing_graph", "params")
    ]
    for use in [*uses, lambda: exe.id]:
        with pytest.raises(gk.ClosedError):
            use()


def test_an_executable_outlives_its_graph(stream):
    x = Vector([0])
    with chain(stream, x, 4) as graph:
        exe = graph.instantiate()
    exe.launch(stream)
    assert x.read() == [4]


def test_cuda_core_graphs(stream):
    x = Vector([0])
    builder = built(stream, x)
    theirs = builder.complete()
    graph, exe = gk.wrap(builder), gk.wrap(theirs)
    assert (type(graph), type(exe)) == (gk.Graph, gk.GraphExec)
    assert gk.wrap(builder.graph_definition) is graph
    assert gk.wrap(next(iter(builder.graph_definition.nodes()))) is graph.nodes[0]
    exe.launch(stream)
    assert x.read() == [1]
    with pytest.raises(ValueError, match="Borrow it"):
        gk.wrap(theirs, take_ownership=True)
    theirs.close()
    with pytest.raises(gk.ClosedError):
        exe.launch(stream)
    with pytest.raises(gk.ClosedError):
        gk.wrap(theirs)


def test_ids_equal_cuda_cores_own(stream, driver_version):
    x = Vector([0])
    builder = built(stream, x)
    definition, theirs = builder.graph_definition, builder.complete()
    if not hasattr(type(definition), "id") or driver_version < 13010:
        pytest.skip("needs cuda.core 1.3 and CUDA 13.1")
    (node,) = definition.nodes()
    assert (gk.wrap(definition).id, gk.wrap(theirs).id) == (definition.id, theirs.id)
    assert (gk.wrap(node).local_id, gk.wrap(node).tools_id) == (node.local_id, node.tools_id)


def test_a_closed_builder_closes_its_wrapper(stream):
    builder = built(stream, Vector([0]))
    node = gk.wrap(builder).nodes[0]
    builder.close()
    with pytest.raises(gk.ClosedError):
        _ = node.params


def test_what_is_not_a_graph(stream):
    graph = chain(stream, Vector([0]), 1)
    for attempt, error in (
        (lambda: gk.wrap(int(graph.handle)), TypeError),
        (lambda: gk.wrap(stream), TypeError),
        (lambda: gk.GraphExec.from_handle(graph.handle), TypeError),
        (lambda: gk.Graph.from_handle(0), ValueError),
        (lambda: gk.wrap(graph.handle, executable=True), ValueError),
        (lambda: copy.copy(graph), TypeError),
        (gk.Graph, TypeError),
    ):
        with pytest.raises(error):
            attempt()


@pytest.mark.parametrize("mode", ["thread_local", "global"])
def test_destruction_during_a_capture(stream, mode):
    x = Vector([0])
    old = chain(stream, x, 1).instantiate()
    with gk.capture(stream, mode=mode) as graph:
        del old
        add(x, 2, stream)
    assert len(graph.nodes) == 1


def test_exit_with_graphs_alive_and_in_flight():
    done = run_python(
        code="""
        import numpy, cuda.core, cuda_graphkit as gk, kernels
        device = cuda.core.Device(); device.set_current()
        stream = device.create_stream()
        slow = gk.graphed(lambda stream: kernels.enqueue("spin", stream, numpy.int64(10**8)))
        for _ in range(3):
            slow(stream=stream)
        with gk.capture(stream) as graph:
            slow(stream=stream)
        cycle = [graph, graph.instantiate()]; cycle.append(cycle)
        cycle[1].launch(stream)
        """
    )
    assert (done.returncode, done.stderr) == (0, "")


class Wrappers(RuleBasedStateMachine):
    graphs = Bundle("graphs")

    def __init__(self):
        super().__init__()
        self.open, self.closed, self.ids = {}, [], set()

    def remember(self, wrapper):
        assert wrapper.id not in self.ids
        self.ids.add(wrapper.id)
        self.open[wrapper] = wrapper.id
        return wrapper.id

    def find(self, graph_id):
        return next(wrapper for wrapper, known in self.open.items() if known == graph_id)

    @rule(target=graphs, nodes=st.integers(0, 6))
    def create(self, nodes):
        return self.remember(gk.wrap(raw_graph(nodes), take_ownership=True))

    @rule(target=graphs, graph=graphs)
    def clone(self, graph):
        return self.remember(self.find(graph).clone())

    @rule(graph=graphs, keep=st.booleans())
    def instantiate(self, graph, keep):
        exe = self.find(graph).instantiate()
        self.remember(exe)
        if not keep:
            del self.open[exe]

    @rule(graph=graphs, index=st.integers(0, 5))
    def replace_a_node(self, graph, index):
        graph = self.find(graph)
        if index < len(graph.nodes):
            node, old_ids = graph.nodes[index], graph.tools_ids
            assert node.tools_id == old_ids[index]
            checked(driver.cuGraphDestroyNode(node.handle))
            new = gk.GraphNode.from_handle(
                checked(driver.cuGraphAddEmptyNode(graph.handle, None, 0)), owner=graph
            )
            assert new is not node and new.tools_id not in old_ids
            self.closed.append(node)

    @rule(graph=consumes(graphs), close=st.booleans())
    def let_go(self, graph, close):
        graph = self.find(graph)
        del self.open[graph]
        if close:
            self.closed += [graph, *graph.nodes]
            graph.close()

    @invariant()
    def wrappers_are_unique_and_keep_their_ids(self):
        for wrapper, known in self.open.items():
            assert gk.wrap(wrapper.handle) is wrapper and wrapper.id == known
            for node in getattr(wrapper, "nodes", ()):
                assert node.containing_graph is wrapper and node.tools_id >> 32 == known
            if isinstance(wrapper, gk.Graph):
                ids = [node.tools_id for node in wrapper.nodes]
                assert ids == sorted(ids) == list(wrapper.tools_ids)
        assert all(wrapper.closed for wrapper in self.closed)


def test_wrapper_lifetimes_and_ids(device):
    run_state_machine_as_test(Wrappers)
