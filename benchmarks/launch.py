"""Host time per call of one 10-kernel graph: ours, the C floor, and each peer's unchecked replay."""

import warnings
from typing import Any

import cupy
import numpy as np
import torch
from cuda.bindings import driver
from cuda.core import Device
from floor import c_loop
from kernels import Vector, enqueue
from timing import burst, interleaved, report

import cuda_graphkit as gk

TABLE = "Host time per call"
warnings.simplefilter("error", gk.EagerFallbackWarning)
device = Device()
device.set_current()
stream, x = device.create_stream(), Vector([0] * 16)
torch.cuda.set_stream(torch.cuda.ExternalStream(int(stream.handle)))
cupy_stream = cupy.cuda.Stream.from_external(stream).use()


def ten_kernels(address: int, stream: Any) -> None:
    for _ in range(10):
        enqueue("add", stream, address, np.float32(1), np.int32(16))


ten_kernels(x.address, stream)
with gk.capture(stream) as graph:
    ten_kernels(x.address, stream)
exe = graph.instantiate()
handle, stream_handle = exe.handle, stream.handle

builder = stream.create_graph_builder().begin_building()
ten_kernels(x.address, builder)
core_graph = builder.end_building().complete()

cupy_stream.begin_capture()
ten_kernels(x.address, stream)
cupy_graph = cupy_stream.end_capture()

torch_graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(torch_graph, stream=torch.cuda.current_stream()):
    ten_kernels(x.address, stream)

t1, t2, t3, t4 = [torch.zeros(4, 4, device="cuda") for _ in range(4)]
a1, a2, a3, a4 = [cupy.zeros((4, 4), "f") for _ in range(4)]


@gk.graphed
def on_tensors(a: Any, b: Any, c: Any, d: Any) -> None:
    for _ in range(5):
        a.add_(b)
        c.add_(d)


@gk.graphed
def on_arrays(a: Any, b: Any, c: Any, d: Any) -> None:
    for _ in range(5):
        a += b
        c += d


cache, address, generation = gk.GraphCache(), x.address, gk.next_generation()
decorated = gk.graphed(ten_kernels, stream=stream)
PEERS = {
    "CuPy `Graph.launch`": "cupy_graph.launch(cupy_stream)",
    "cuda-bindings `cuGraphLaunch`": "launch(handle, stream_handle)",
    "PyTorch `CUDAGraph.replay`": "torch_graph.replay()",
    "cuda.core `Graph.launch`": "core_graph.launch(stream)",
}
OURS = {
    "`GraphExec.launch`": ("exe.launch(stream)", ""),
    "bypassed hit, a bare address": ("decorated(address, generation=generation)", "<= 1.20"),
    "bypassed hit, 4 PyTorch tensors": ("on_tensors(t1, t2, t3, t4, generation=generation)", "<= 1.50"),
    "bypassed hit, `cache.run`": (
        "cache.run('k', ten_kernels, address, generation=generation, stream=stream)",
        "",
    ),
    "checked hit, 4 PyTorch tensors": ("on_tensors(t1, t2, t3, t4)", ""),
    "checked hit, 4 CuPy arrays": ("on_arrays(a1, a2, a3, a4)", ""),
}
names = {**globals(), "launch": driver.cuGraphLaunch}


def main() -> None:
    cases = {name: burst(statement, names) for name, statement in PEERS.items()}
    cases |= {name: burst(statement, names) for name, (statement, _) in OURS.items()}
    cases["C loop that releases the GIL"] = c_loop(exe, stream, drop_gil=True)
    found = interleaved({"C loop": c_loop(exe, stream), **cases}, rounds=2000)
    assert (
        cache.stats.bypassed_replays and on_tensors.stats.checked_replays and on_arrays.stats.checked_replays
    )

    floor = "C loop", found["C loop"]
    for name in sorted(found, key=found.__getitem__):
        report(TABLE, name, found[name], "us", floor, OURS.get(name, ("", ""))[1])
    fastest, pytorch = min(PEERS, key=found.__getitem__), "PyTorch `CUDAGraph.replay`"
    for name, peer, target in (
        ("bypassed hit, a bare address", fastest, "< 1"),
        ("bypassed hit, `cache.run`", fastest, "< 1"),
        ("checked hit, 4 PyTorch tensors", pytorch, "<= 1.05"),
        ("checked hit, 4 CuPy arrays", pytorch, "< 1"),
    ):
        report("Beside the peers", name, found[name], "us", (peer, found[peer]), target)


if __name__ == "__main__":
    main()
