"""Programs to record, on our own kernels: `python programs.py NAME [FOLDER]`."""

import os
import resource
import signal
import sys

import numpy as np
from cuda.bindings import driver
from cuda.core import Device
from kernels import Vector, add, checked, compiled, enqueue, negate, scale, square
from support import filled, host_callback

import cuda_graphkit as gk


def chain(stream):
    """Duplicate and unnamed tensors, a uid that equals another's tid, and three launches on new inputs."""
    x, a, b, out, bystander = (Vector([0] * 16) for _ in range(5))
    with gk.capture(stream) as graph:
        with gk.label("first"):
            square(a, x, stream)
        with gk.label("second"):
            checked(driver.cuMemcpyAsync(b.address, a.address, 64, stream.handle))
            add(b, 1, stream)
        negate(out, b, stream)
        checked(driver.cuMemsetD32Async(bystander.address, 7, 16, stream.handle))
    for array, name, uid in ((x, "x", 4), (a, "x", None), (b, None, None), (out, None, 1)):
        graph.tensor(array, name, uid)
    exe = graph.instantiate()
    for value in (1, 2, 3):
        x.write([value] * 16)
        exe.launch(stream)
    stream.sync()


def cached(stream):
    def step(x, stream):
        scratch, out = (Device().allocate(64, stream=stream) for _ in range(2))
        enqueue("square", stream, scratch, x, np.int32(16))
        enqueue("negate", stream, out, scratch, np.int32(16))
        return out

    step, x = gk.graphed(step, stream=stream), Device().allocate(64, stream=stream)
    for value in range(4):
        x.fill(np.float32(value).tobytes(), stream=stream)
        step(x, generation=1)
    assert step.stats.bypassed_replays == 2


def cached_on_moving_arrays(stream):
    def step(x, stream):
        enqueue("negate", stream, out := Device().allocate(64, stream=stream), x, np.int32(16))
        return out

    step = gk.graphed(step, stream=stream)
    for x in [filled(stream, value) for value in range(4)]:
        step(x)
    assert step.stats.checked_replays == 2


def nested(stream):
    x = Vector([1] * 16)
    with gk.capture(stream) as child:
        scratch = int(checked(driver.cuMemAllocAsync(64, stream.handle)))
        enqueue("negate", stream, scratch, x.address, np.int32(16))
        enqueue("scale", stream, x.address, scratch, np.float32(3), np.int32(16))
        checked(driver.cuMemFreeAsync(scratch, stream.handle))
    child.instantiate().launch(stream)
    inner = Device().create_graph_builder().begin_building()
    add(x, 1, inner)
    outer = Device().create_graph_builder().begin_building()
    outer.embed(inner.end_building())
    square(x, x, outer)
    gk.wrap(outer.end_building()).instantiate().launch(stream)
    stream.sync()


def troubled(stream, trouble, launches=2):
    x, y, z = Vector([0] * 16), Vector([0] * 16), Vector([0] * 16)
    with gk.capture(stream) as graph:
        square(z, x, stream)
        with gk.label("culprit"):
            trouble(y, x)
        add(y, 1, stream)
        negate(z, y, stream)
    graph.tensor(y, "y")
    exe = graph.instantiate()
    for _ in range(launches):
        exe.launch(stream)
    driver.cuCtxSynchronize()


def nan(stream):
    troubled(stream, lambda y, x: scale(y, x, np.inf, stream))


def fault(stream):
    troubled(stream, lambda y, x: enqueue("negate", stream, y.address, 8, np.int32(16)), launches=1)


def callback(stream):
    troubled(stream, lambda y, x: host_callback(stream))


def pinned(stream):
    host = checked(driver.cuMemAllocHost(64))
    troubled(stream, lambda y, x: checked(driver.cuMemcpyAsync(y.address, host, 64, stream.handle)))


def killed(stream):
    chain(stream)
    os.kill(os.getpid(), signal.SIGKILL)


def full_disk(stream):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    x = Vector([0] * 16)
    step = gk.graphed(add, stream=stream)
    for number in range(40):
        if number == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
        step(x, 1)
    assert x.read() == [40] * 16


def with_attributes(stream):
    """The two kernels touch different memory, so the edge between them can be programmatic."""
    x, y = Vector([0] * 16), Vector([0] * 16)
    with gk.capture(stream) as graph, gk.label("both"):
        add(x, 1, stream)
        add(y, 2, stream)
    first, second = graph.nodes
    ends = int(first.handle), int(second.handle)
    graph._change_edges([(*ends, 0, 0, 0)], [(*ends, 1, 0, 1)])
    second._set_attribute(8, np.int32(-1).tobytes())
    second._set_attribute(10, np.int32(1).tobytes())
    graph.instantiate().launch(stream)
    stream.sync()


def late(stream):
    compiled()
    chain(stream)
    with gk.record(sys.argv[2]):
        chain(stream)


def block(stream):
    with gk.record(sys.argv[2], dump={2}):
        compiled()
        chain(stream)
    chain(stream)


if __name__ == "__main__":
    Device().set_current()
    if sys.argv[1] not in ("late", "block"):
        compiled()
    globals()[sys.argv[1]](Device().create_stream())
