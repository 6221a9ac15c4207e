"""A cache lends out its graphs, and names them after their functions."""

import functools

import numpy as np
import pytest
from kernels import Vector, add
from support import settle, until_replayed

import cuda_graphkit as gk


def bump(x, amount, stream):
    add(x, amount, stream)


def test_the_graphs_are_borrowed(stream):
    x, step = Vector([0]), gk.graphed(bump, stream=stream)
    assert step.graphs() == []
    calls = len(until_replayed(step, lambda: step(x, 1)))
    ((graph, exe),) = step.graphs()
    assert [each.id for each in graph.to_document().executables] == [exe.id]
    with graph, exe, pytest.raises(gk.UpdateError, match="belongs to a cache"):
        exe.update(graph)
    step(x, 1)
    assert x.read() == [calls + 1] and step.stats.captures == 1
    exe.update_node(graph.nodes[-1], arguments={1: np.float32(100)})
    step(x, 1)
    assert x.read() == [calls + 101]
    step.clear()
    assert graph.closed and exe.closed and step.graphs() == []


def test_a_disabled_node_does_not_pass_to_the_entry_that_evicts_it(stream):
    x, step = Vector([0]), gk.graphed(bump, stream=stream, max_entries=1)
    until_replayed(step, lambda: step(x, 0))
    ((graph, exe),) = step.graphs()
    exe.set_enabled(graph.nodes[-1], False)
    for _ in range(300):
        step(x, 1)
    settle()  # An evicted executable stays open until its launches have finished.
    assert exe.closed and x.read() == [300]


def test_reports_and_documents_name_the_function(stream):
    x, cache, pause = Vector([0]), gk.GraphCache(), gk.eager(lambda: None)

    def twice(stream):
        add(x, 1, stream)
        pause()
        add(x, 1, stream)

    single = functools.partial(bump, x, 1)
    with gk.profile() as prof:
        for _ in range(4):
            cache.run(1, single, stream=stream)
            cache.run(2, twice, stream=stream)
    names = ["bump", "twice, segment 1", "twice, segment 2"]
    documents = [
        gk.GraphDocument.from_json(each.to_json()) for key in (1, 2) for each in cache.documents(key)
    ]
    assert [(each.name, each.version) for each in documents] == [(name, "2.2") for name in names]
    titles, report = [f"{each.name} (graph {each.id})" for each in documents], prof.report()
    assert [each.name for each in report.graphs] == titles
    assert all(title in report.render(format) for title in titles for format in ("text", "json", "html"))
    graph = cache.graphs(1)[0][0]
    assert repr(graph) == f"<Graph 'bump' id={graph.id} nodes=1 borrowed>"
