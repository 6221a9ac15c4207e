"""A chain of cuda.core kernels. cuda.core has no current stream, so each call names one."""

from collections.abc import Callable

import numpy as np
from cuda.core import Buffer, Device, Stream
from kernels import enqueue

import cuda_graphkit as gk

COUNT = np.int32(1024)


def decay(x: Buffer, y: Buffer, stream: Stream) -> None:
    for _ in range(25):
        enqueue("scale", stream, y, x, np.float32(0.999), COUNT)
        enqueue("negate", stream, x, y, COUNT)


def setup() -> tuple[Callable[..., None], tuple[Buffer, ...]]:
    device = Device()
    device.set_current()
    buffers = tuple(device.allocate(4 * COUNT, stream=device.default_stream) for _ in range(2))
    buffers[0].fill(np.float32(1).tobytes(), stream=device.default_stream)
    device.sync()
    return decay, buffers


if __name__ == "__main__":
    step, args = setup()
    stream = Device().create_stream()
    step = gk.graphed(step, stream=stream)
    for _ in range(10):
        step(*args)
    stream.sync()
    print(step.stats)
