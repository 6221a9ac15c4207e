"""Records the files of tests/data on a GPU: `PYTHONPATH=examples python tests/record_fixtures.py FOLDER`.

graph-2.0.json stands for the files that users have stored, so add to it rather than replace it.
"""

import sys
from pathlib import Path

from cuda.bindings import driver
from cuda.core import Device
from kernels import Vector, add, checked, compiled, negate, square

import cuda_graphkit as gk


def record_document(folder, stream):
    out, x, offsets = (Vector([1] * 16) for _ in range(3))
    child = stream.create_graph_builder().begin_building()
    add(out, 1, child)
    add(out, 2, child)
    child.end_building()
    builder = Device().create_graph_builder().begin_building()
    with gk.label("prepare", step=1):
        checked(driver.cuMemsetD32Async(offsets.address, 0, 16, builder.stream.handle))
        checked(driver.cuMemcpyAsync(out.address, x.address, 64, builder.stream.handle))
    left, right = builder.split(2)
    with gk.label("branches"):
        negate(out, x, left)
        square(offsets, x, right)
    builder = builder.join(left, right)
    builder.embed(child)
    body = builder.if_then(builder.create_condition(default_value=1)).begin_building()
    add(out, 3, body)
    body.end_building()
    graph = gk.wrap(builder.end_building())
    ragged = graph.tensor(offsets)
    graph.tensor(x, "x", uid=3, ragged_offset=ragged)
    graph.tensor(out, "x", ragged_offset=ragged)
    with graph.instantiate():
        graph.to_document().save(folder / "graph-2.0.json")


if __name__ == "__main__":
    Device().set_current()
    compiled()
    record_document(Path(sys.argv[1]), Device().create_stream())
