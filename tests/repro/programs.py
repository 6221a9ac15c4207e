"""Programs to record, on our own kernels: `python programs.py NAME [FOLDER]`."""

import os
import resource
import signal
import sys
import time
from pathlib import Path

import numpy as np
from cuda.bindings import driver
from cuda.core import Device, Program, ProgramOptions, launch
from kernels import CONFIG, Vector, add, checked, compiled, enqueue, negate, scale, square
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


def built(work):
    builder = Device().create_graph_builder().begin_building()
    work(builder)
    return builder.end_building()


def foreign(stream):
    """cuda.core launches. One graph is destroyed first, and the other's tensors are declared late."""
    x, out = Vector([1] * 16), Vector([0] * 16)
    builder = built(lambda builder: add(x, 1, builder))
    executable = builder.complete()
    builder.close()
    executable.launch(stream)
    builder = built(lambda builder: square(out, x, builder))
    executable, graph = builder.complete(), gk.wrap(builder)
    graph.tensor(out, "out")
    executable.launch(stream)
    assert out.read() == [4] * 16
    graph.instantiate().launch(stream)
    stream.sync()


def changed(stream):
    """Each launch has other work, changed by us or by the driver's own calls. It prints each result."""
    x, y, out = Vector([2] * 16), Vector([5] * 16), Vector([0] * 16)

    def captured(amount):
        with gk.capture(stream) as graph:
            checked(driver.cuMemsetD32Async(out.address, 0, 16, stream.handle))
            checked(driver.cuMemcpyAsync(out.address, x.address, 32, stream.handle))
            add(out, amount, stream)
        graph.tensor(out, "out")
        return graph

    def run():
        out.write([-1] * 16)
        checked(driver.cuGraphLaunch(exe.handle, stream.handle))
        print(out.read()[0], out.read()[15])

    graph = captured(1)
    exe, (fill, copy, kernel) = graph.instantiate(), graph.nodes
    run()
    exe.update_node(kernel, arguments={1: np.float32(10)})
    run()
    exe.update_node(copy, source=copy.params.source._replace(address=y.address))
    run()
    exe.update_node(fill, value=int(np.float32(3).view("I")))
    run()
    checked(driver.cuGraphNodeSetEnabled(exe.handle, copy.handle, 0))
    run()
    exe.update(second := captured(20))
    run()
    arguments = np.uint64(out.address), np.uint64(y.address), np.int32(16)
    exe.update_node(second.nodes[2], function=compiled()["square"], arguments=arguments)
    run()
    exe.update(graph)
    exe.set_enabled(copy, True)
    run()
    params = driver.CUgraphNodeParams()
    params.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMSET
    params.memset.dst, params.memset.value = out.address, int(np.float32(7).view("I"))
    params.memset.elementSize, params.memset.width, params.memset.height = 4, 16, 1
    params.memset.ctx = checked(driver.cuCtxGetCurrent())
    checked(driver.cuGraphExecNodeSetParams(exe.handle, fill.handle, params))
    run()


def definition_changed(stream):
    """The graph changes after instantiation, and the executable does not."""
    x = Vector([0] * 16)
    with gk.capture(stream) as graph:
        add(x, 1, stream)
        add(x, 2, stream)
    exe = graph.instantiate()
    checked(driver.cuGraphDestroyNode(graph.nodes[1].handle))
    exe.launch(stream)
    stream.sync()


def indirect(stream):
    """The kernel reads a constant, and arrays whose addresses are in memory and in a variable."""
    source = Path(__file__).with_name("indirect.cu").read_text()
    code = Program(source, "c++", ProgramOptions(arch=f"sm_{Device().arch}")).compile("cubin")
    kernel = code.get_kernel("weigh")
    row, bias, rows, out = (Vector([value] * 16) for value in (2, 100, 0, 0))
    rows.write(np.array([0, row.address] * 4, np.uint64).view("f"))
    library = checked(driver.cuKernelGetLibrary(kernel.handle))
    for name, value in ((b"weight", np.float32(3)), (b"bias", np.uint64(bias.address))):
        address, size = checked(driver.cuLibraryGetGlobal(library, name))
        checked(driver.cuMemcpyHtoD(address, value.tobytes(), size))
    with gk.capture(stream) as graph:
        add(row, 1, stream)
        launch(stream, CONFIG, kernel, out.address, rows.address)
    graph.tensor(out, "out", uid=1)
    exe = graph.instantiate()
    for _ in range(2):
        exe.launch(stream)
    assert out.read()[:2] == [114, 112]


def diverging(stream):
    """Execution 7 overflows in its third node, which the fourth turns into a NaN. The first makes a mask."""
    x, mask, big, out, one = Vector([2] * 16), *(Vector([value] * 16) for value in (0, 0, 0, 1))
    with gk.capture(stream) as graph:
        scale(mask, one, -np.inf, stream)
        negate(big, x, stream)
        with gk.label("culprit"):
            square(x, big, stream)
        scale(out, x, float(sys.argv[2]), stream)
        add(out, 1, stream)
    if sys.argv[3] != "none":
        graph.tensor(out, "out")
    if sys.argv[3] == "masked":
        graph.tensor(mask, "mask")
    exe = graph.instantiate()
    for _ in range(9):
        exe.launch(stream)
    stream.sync()


def negative_overflow(stream):
    x, out = Vector([1e30] * 16), Vector([0] * 16)
    with gk.capture(stream) as graph:
        scale(out, x, -1e30, stream)
        add(out, 1, stream)
    for array in (x, out):
        graph.tensor(array)
    graph.instantiate().launch(stream)
    stream.sync()


class Bytes:
    """A vector's memory as an array of bytes."""

    def __init__(self, shape, value):
        self.vector = Vector(np.full(shape, value, np.uint8).view("f").ravel())
        self.__cuda_array_interface__ = {
            "shape": shape,
            "typestr": "|u1",
            "data": (self.vector.address, False),
            "version": 3,
        }


def mxfp8(stream):
    """Copies stand in for MXFP8 kernels. The second execution's fill writes FP8's NaN."""
    data, scales, out, out_scales = (
        Bytes((4, 64), 0x38),
        Bytes((4, 4), 127),
        Bytes((4, 64), 0),
        Bytes((4, 4), 0),
    )
    with gk.capture(stream) as graph:
        checked(driver.cuMemcpyAsync(out_scales.vector.address, scales.vector.address, 16, stream.handle))
        checked(driver.cuMemsetD8Async(data.vector.address + 3, 0x40, 1, stream.handle))
        checked(driver.cuMemcpyAsync(out.vector.address, data.vector.address, 256, stream.handle))
    for uid, array, its_scales, shape in ((1, data, scales, None), (3, out, out_scales, (1, 16))):
        scale = graph.tensor(its_scales, uid=None if uid == 1 else uid + 1, dtype="float8_e8m0fnu")
        graph.tensor(array, uid=uid, dtype="float8_e4m3fn", block_scale=scale, block_shape=shape)
    exe = graph.instantiate()
    exe.launch(stream)
    exe.update_node(graph.nodes[1], value=0x7F)
    exe.launch(stream)
    stream.sync()


def checkpointing(stream):
    """Launches until a signal comes, and then takes a while over its checkpoint."""
    signals = []

    def stop(number, frame):
        signals.append(signal.Signals(number).name)
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    x = Vector([0] * 16)
    executable = built(lambda builder: add(x, 1, builder)).complete()
    try:
        executable.launch(stream)
        print("ready", flush=True)
        while True:
            executable.launch(stream)
    except KeyboardInterrupt:
        time.sleep(0.6)
        print("checkpoint after", *signals)
        sys.exit(3)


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


def two_blocks(stream):
    with gk.record(sys.argv[2]):
        x = Vector([0] * 16)
        compiled()
    with gk.capture(stream) as graph:
        add(x, 1, stream)
    kept, changed = graph.instantiate(), graph.instantiate()
    changed.set_enabled(graph.nodes[0], False)
    with gk.record(sys.argv[2]):
        kept.launch(stream)
        changed.launch(stream)


def child_replaced(stream):
    x = Vector([0] * 16)
    first, second = (built(lambda builder, n=n: add(x, n, builder)) for n in (1, 2))
    graph = gk.wrap(built(lambda builder: builder.embed(first)))
    exe = graph.instantiate()
    checked(
        driver.cuGraphExecChildGraphNodeSetParams(exe.handle, graph.nodes[0].handle, gk.wrap(second).handle)
    )
    exe.launch(stream)
    stream.sync()


if __name__ == "__main__":
    Device().set_current()
    if sys.argv[1] not in ("late", "block", "two_blocks"):
        compiled()
    globals()[sys.argv[1]](Device().create_stream())
