"""Capture, IDs and the cache, on cuda.core kernels. With --time, also the speed-up and a profile."""

import sys
import time
from collections.abc import Callable

from cuda.core import Device, Stream
from kernels import Vector, add, compiled, negate, square, total

import cuda_graphkit as gk


def show_identity(stream: Stream, out: Vector, x: Vector) -> None:
    print("\n1. A captured graph and its IDs")
    with gk.capture(stream) as graph:
        negate(out, x, stream)
        add(out, 10, stream)
    exe = graph.instantiate()
    exe.launch(stream)
    print(f"   graph {graph.id}, executable {exe.id}, result {out.read()[0]:g}")
    for node in graph.nodes:
        print(f"   node {node.local_id}: {node.params.name:<7} tools ID {node.tools_id:#x}")


def show_cache(stream: Stream, out: Vector, x: Vector) -> None:
    print("\n2. One key and generation 0, so every call is checked")
    cache = gk.GraphCache()
    for operation, expected in ((negate, -3), (square, 9)):
        for _ in range(3):
            cache.run("step", operation, out, x, generation=0, stream=stream)
            if out.read() != [expected] * 16:
                sys.exit(f"Wrong result: {out.read()}")
        print(
            f"   {operation.__name__}(3) = {out.read()[0]:g}, replays so far: {cache.stats.checked_replays}"
        )
    print(f"   not a stale -3, because {cache.explain('step').splitlines()[0]}")

    print("\n3. A nonzero generation is checked once, and then bypasses the check")
    generation = gk.next_generation()
    for _ in range(3):
        cache.run("step", square, out, x, generation=generation, stream=stream)
    print(f"   checked replays: {cache.stats.checked_replays}, bypassed: {cache.stats.bypassed_replays}")


def show_speed(stream: Stream, x: Vector) -> None:
    def chain(x: Vector, stream: Stream) -> None:
        for _ in range(50):
            add(x, 0, stream)

    def microseconds(function: Callable[..., None]) -> float:
        for rounds in (5, 200):
            start = time.perf_counter()
            for _ in range(rounds):
                function(x, stream=stream)
            stream.sync()
        return (time.perf_counter() - start) / rounds * 1e6

    eager, cached = microseconds(chain), microseconds(gk.graphed(chain))
    print(f"\n4. 50 kernels take {eager:.0f} us eagerly and {cached:.0f} us cached: {eager / cached:.1f}x")


def show_profile(stream: Stream, out: Vector, x: Vector) -> None:
    print("\n5. A profile of replays, by label and node")

    @gk.graphed(stream=stream)
    def step(stream: Stream) -> None:
        for name, operation in (("flip", negate), ("sum", total), ("flip back", negate)):
            with gk.label(name):
                operation(out, x, stream)

    with gk.profile() as prof:
        for _ in range(20):
            step()
    print(prof.report())


def main() -> None:
    device = Device()
    device.set_current()
    print(f"Running on: {device.name}")
    compiled()
    stream, out, x = device.create_stream(), Vector([0] * 16), Vector([3] * 16)
    show_identity(stream, out, x)
    show_cache(stream, out, x)
    if "--time" in sys.argv:
        show_speed(stream, x)
        show_profile(stream, out, x)


if __name__ == "__main__":
    main()
