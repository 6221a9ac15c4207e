"""The example workloads, end to end: cached, eager, and captured by hand with the same copies."""

from collections.abc import Callable
from functools import partial
from typing import Any

import core_chain
import cupy
import cupy_stencil
import llama_decode
import numba_chain
import torch
import training_step
from cuda.bindings import driver
from cuda.core import Device
from kernels import checked
from numba import cuda
from timing import Measured, end_to_end, interleaved, report

import cuda_graphkit as gk

WARM_UP = 3
Call = Callable[[], Any]


def by_pytorch(step: Call) -> Call:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        out = step()
    return lambda step=step: graph.replay() or out.clone()


def by_cupy(step: Call) -> Call:
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(non_blocking=True) as side, cupy.cuda.using_allocator(pool.malloc):
        side.begin_capture()
        out = step()
        graph = side.end_capture()
    return lambda kept=(pool, step): graph.launch() or out.copy()


def by_driver(step: Callable[..., None], stream: Any) -> Call:
    handle = int(stream.__cuda_stream__()[1])
    checked(driver.cuStreamBeginCapture(handle, driver.CUstreamCaptureMode(1)))
    step(stream=stream)
    executable = checked(driver.cuGraphInstantiate(checked(driver.cuStreamEndCapture(handle)), 0))
    return lambda step=step: driver.cuGraphLaunch(executable, handle)[0] or None


def used_memory() -> int:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()
    free, total = torch.cuda.mem_get_info()
    return total - free


def as_bytes(array: Any) -> bytes:
    torch.cuda.synchronize()
    if isinstance(array, torch.Tensor):
        return array.float().cpu().numpy().tobytes()
    return (cupy.asarray(array) if hasattr(array, "shape") else cupy.from_dlpack(array)).tobytes()


def measure(
    name: str,
    setup: Callable[[], Any],
    by_hand: Callable[[Any], Call],
    steps: int,
    rounds: int = 21,
    **keywords: Any,
) -> None:
    calls, memory, outputs = {}, {}, {}
    for way in ("eager", "by hand", "cached"):
        step, args = setup()
        cached = gk.graphed(step)
        call = partial(step, *args, **keywords)
        for _ in range(WARM_UP):
            call()
        before = used_memory()
        if way != "eager":
            call = by_hand(call) if way == "by hand" else partial(cached, *args, **keywords)
        results = [call() for _ in range(5)]
        outputs[way] = [as_bytes(each) for each in (*results, *args) if each is not None]
        del results
        calls[way], memory[way] = call, Measured((used_memory() - before) / 2**20)
    assert outputs["cached"] == outputs["by hand"] == outputs["eager"], name
    eager = calls.pop("eager")
    found = interleaved(
        {"eager": end_to_end(eager, 2), **{w: end_to_end(c, steps) for w, c in calls.items()}}, rounds, 1
    )
    assert cached.stats.checked_replays >= (rounds + 1) * steps, cached.explain()
    target = "<= 0.1" if "Llama" in name else ""
    report("Workloads, per step", name, found["cached"], "us", ("by hand", found["by hand"]), "<= 1.03")
    report("Workloads, per step", name, found["cached"], "us", ("eager", found["eager"]), target)
    if memory["by hand"].median:
        report(
            "Device memory of one entry",
            name,
            memory["cached"],
            "MiB",
            ("by hand", memory["by hand"]),
            "<= 1.1",
        )


Device().set_current()
stream = Device().create_stream()
measure(
    "Llama decode", partial(llama_decode.setup, llama_decode.make_model(layers=30)), by_pytorch, 40, rounds=5
)
measure("training step", training_step.setup, by_pytorch, 100)
measure("CuPy stencil, 512 x 512", cupy_stencil.setup, by_cupy, 100)
measure("CuPy stencil, 4096 x 4096", partial(cupy_stencil.setup, 4096), by_cupy, 5, rounds=5)
measure("Numba chain", numba_chain.setup, partial(by_driver, stream=cuda.stream()), 100)
measure("cuda.core chain", core_chain.setup, partial(by_driver, stream=stream), 100, stream=stream)
