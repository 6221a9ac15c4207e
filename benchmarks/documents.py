"""How export and load grow with the graph, and the cost of reading every node's ID."""

import ctypes
import timeit
import tracemalloc
from collections.abc import Callable
from functools import partial

from cuda.bindings import driver
from cuda.core import Device
from floor import driver_function
from kernels import Vector, add, checked
from timing import Measured, interleaved, report

import cuda_graphkit as gk
from cuda_graphkit._driver.api import load

TABLE = "Documents"


def chain(length: int) -> gk.Graph:
    with gk.capture(stream) as graph, gk.label("chain"):
        for _ in range(length):
            add(x, 1, stream)
    graph.tensor(x, "x")
    return graph


def milliseconds(function: Callable[[], object]) -> Callable[[], float]:
    return lambda: timeit.timeit(function, "import gc; gc.enable()", number=1) * 1e3


def peak_mebibytes(function: Callable[[], object]) -> Measured:
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return Measured(peak / 2**20)


def ids_through_bindings(graph: gk.Graph) -> list[int]:
    count = checked(driver.cuGraphGetNodes(graph.handle))[1]
    return [driver.cuGraphNodeGetToolsId(node)[1] for node in driver.cuGraphGetNodes(graph.handle, count)[1]]


Device().set_current()
stream, x = Device().create_stream(), Vector([0])
small, large = chain(10_000), chain(100_000)
loads = [partial(gk.GraphDocument.from_json, graph.to_json()) for graph in (small, large)]
for verb, (of_small, of_large) in {"export": (small.to_json, large.to_json), "load": loads}.items():
    found = interleaved({"small": milliseconds(of_small), "large": milliseconds(of_large)}, 3, warm_up=0)
    name = f"{verb} 100,000 nodes"
    report(TABLE, name, found["large"], "ms", ("10,000 nodes", found["small"]), "<= 12")
    report(
        TABLE,
        f"{name}, peak",
        peak_mebibytes(of_large),
        "MiB",
        ("10,000 nodes", peak_mebibytes(of_small)),
        "<= 12",
    )

if load() >= 13010:
    assert list(small.tools_ids) == ids_through_bindings(small)
    listing = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(
        driver_function("cuGraphGetNodes", 10000)
    )
    room, address = (ctypes.c_void_p * 10_000)(), int(small.handle)
    cases = {
        "ours": lambda: small.tools_ids,
        "loop": partial(ids_through_bindings, small),
        "listing": lambda: listing(address, room, ctypes.byref(ctypes.c_size_t(len(room)))),
    }
    found = interleaved({name: milliseconds(case) for name, case in cases.items()}, 100)
    loop = "a loop over cuda-bindings", found["loop"]
    report(TABLE, "read 10,000 node IDs", found["ours"], "ms", loop)
    report(TABLE, "one `cuGraphGetNodes` of them", found["listing"], "ms", loop)
