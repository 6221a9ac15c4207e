"""How a hit's cost grows with nodes, arguments and keys; what a miss and each check cost; import time."""

import itertools
import subprocess
import sys
import timeit
from collections.abc import Callable
from typing import Any

import torch
from cuda.core import Device
from floor import c_loop
from kernels import Vector, add
from timing import Measured, burst, interleaved, report

import cuda_graphkit as gk

Device().set_current()
stream, vector = Device().create_stream(), Vector([0] * 16)


def chain(length: int, stream: Any) -> None:
    for _ in range(length):
        add(vector, 1, stream)


def ten_kernels(x: torch.Tensor, *unused: object) -> None:
    for _ in range(10):
        x.add_(1)


def nodes() -> None:
    for length in (1, 10, 100, 1000):
        with gk.capture(stream) as graph:
            chain(length, stream)
        exe, names = graph.instantiate(), {"f": gk.graphed(chain, stream=stream), "n": length}
        found = interleaved(
            {"C": c_loop(exe, stream), "hit": burst("f(n, generation=1)", names)}, 30 if length > 100 else 200
        )
        report("Scaling", f"bypassed hit, nodes: {length:,}", found["hit"], "us", ("C loop", found["C"]))


def arguments() -> None:
    names = {
        count: {"f": gk.graphed(ten_kernels), "args": tuple(tensors[:count])} for count in (1, 4, 16, 64)
    }
    found = interleaved({str(count): burst("f(*args)", each) for count, each in names.items()}, 300)
    for count, value in found.items():
        report("Scaling", f"checked hit, tensors: {count}", value, "us", ("1 tensor", found["1"]))


def keys() -> None:
    """Hits on one key among many, and on each key in turn, where the driver's own state is cold too."""
    cases = {}
    for count in (1, 100, 10_000):
        cache = gk.GraphCache(max_entries=count)
        for key in range(count):
            for _ in range(3):
                cache.run(key, chain, 1, generation=1, stream=stream)
        assert cache.stats.entries == count
        for name, order in (("one of", itertools.repeat(0)), ("each of", itertools.cycle(range(count)))):
            names = {"cache": cache, "key": order.__next__, "chain": chain, "stream": stream}
            cases[f"{name} {count:,} keys"] = burst(
                "cache.run(key(), chain, 1, generation=1, stream=stream)", names
            )
    with gk.capture(stream) as graph:
        chain(1, stream)
    for count in (1, 100, 10_000):
        names = {
            "exe": itertools.cycle([graph.instantiate() for _ in range(count)]).__next__,
            "stream": stream,
        }
        cases[f"{count:,} executables"] = burst("exe().launch(stream)", names)
    found = interleaved(cases, 500)
    for name in ("100 executables", "10,000 executables"):
        report(
            "Scaling",
            f"no cache, each of {name}",
            found[name],
            "us",
            ("1 executable", found["1 executables"]),
        )
    for name in ("one of 100 keys", "one of 10,000 keys", "each of 100 keys", "each of 10,000 keys"):
        target = "<= 1.2" if name.startswith("one") else ""
        report(
            "Scaling", f"bypassed hit, {name}", found[name], "us", ("1 key", found["one of 1 keys"]), target
        )


def check_modes() -> None:
    cases = {}
    for check in ("arguments", "graph"):
        cases[check] = burst("f(*args)", {"f": gk.graphed(ten_kernels, check=check), "args": tensors[:4]})
    cases["bypass"] = burst(
        "f(a, b, c, d, generation=1)", dict(zip("fabcd", [gk.graphed(ten_kernels), *tensors], strict=False))
    )
    found = interleaved(cases, 12)
    for check in ("arguments", "graph"):
        report(
            "Misses and checks",
            "bypassed hit, 4 tensors",
            found["bypass"],
            "us",
            (f'`check="{check}"`', found[check]),
        )


def miss() -> None:
    def microseconds(function: Callable[[], object]) -> float:
        return timeit.timeit(function, number=1) * 1e6

    def ours() -> float:
        cached = gk.graphed(ten_kernels)
        cached(tensors[0])
        return microseconds(lambda: cached(tensors[0]))

    def theirs() -> None:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            ten_kernels(tensors[0])
        graph.replay()

    found = interleaved({"ours": ours, "theirs": lambda: microseconds(theirs)}, 20)
    report(
        "Misses and checks",
        "capture and first launch",
        found["ours"],
        "us",
        ("`torch.cuda.graph`", found["theirs"]),
    )


def idle_label() -> None:
    found = interleaved(
        {
            "label": burst("with marker: pass", {"marker": gk.label("name"), "stream": stream}),
            "kernel": burst("x.add_(1)", {"x": tensors[0]}),
        },
        200,
    )
    kernel = "one eager PyTorch kernel", found["kernel"]
    report("Misses and checks", "a label outside a capture", found["label"], "us", kernel)


def import_time() -> None:
    code = (
        "import time; start = time.perf_counter(); import cuda_graphkit; print(time.perf_counter() - start)"
    )
    seconds = sorted(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))
    report(
        "Misses and checks",
        "`import cuda_graphkit`",
        Measured(seconds[2] * 1e3, (seconds[3] - seconds[1]) * 1e3),
        "ms",
    )


keys()
nodes()
# Only now, since PyTorch takes part in every capture once it has started.
tensors = [torch.zeros(16, device="cuda") for _ in range(64)]
for measure in (arguments, check_modes, miss, idle_label, import_time):
    measure()
