"""Small programs for `doctor --self-test`. Each must yield the same values with and without the cache.

`wrap` is `graphed`, or leaves the function as it is. The file is run under another module name, since the
cache does not trace this package's own code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from cuda_graphkit import eager

Wrap = Callable[..., Any]
SCALES = (1.0,) * 6 + (2.0,) * 6


def pytorch_inference(wrap: Wrap) -> Iterator[object]:
    import torch

    torch.manual_seed(0)
    model, settings = torch.nn.Linear(32, 32).cuda().requires_grad_(False), SimpleNamespace()
    generator = torch.Generator("cuda").manual_seed(1)
    noise: dict[str, Any] = {"device": "cuda", "generator": generator}
    step = wrap(lambda x: model(x) * settings.scale + torch.rand(32, **noise) + torch.rand_like(x))
    for settings.scale in SCALES:
        yield step(torch.randn(4, 32, device="cuda")).tolist()


def pytorch_training(wrap: Wrap) -> Iterator[object]:
    import torch

    torch.manual_seed(0)
    nn = torch.nn
    model = wrap(nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 1)).cuda())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in SCALES:
        optimizer.zero_grad()
        (loss := model(torch.randn(8, 32, device="cuda")).square().mean()).backward()
        optimizer.step()
        yield loss.item()


def pytorch_marked_function_and_overlap(wrap: Wrap) -> Iterator[object]:
    import torch

    torch.manual_seed(0)
    seen: list[float] = []
    note = eager(lambda y: seen.append(y.sum().item()))

    def step(x: Any) -> Any:
        note(y := x.sin() * x.cos())
        return y.exp() + y.tanh()

    wrapped = wrap(step, overlap=True)
    for _ in SCALES:
        yield wrapped(torch.randn(32, device="cuda")).tolist(), seen[-1]


def cupy_solver(wrap: Wrap) -> Iterator[object]:
    import cupy

    state, matrix = SimpleNamespace(u=cupy.arange(16.0)), cupy.eye(16, k=1)

    def advance() -> None:
        state.u = matrix @ state.u * state.scale + 1

    step = wrap(advance)
    for state.scale in SCALES:
        step()
        yield state.u.tolist()


def numba_kernel(wrap: Wrap) -> Iterator[object]:
    import numpy
    from numba import cuda

    def add(x: Any, amount: float) -> None:
        x[cuda.grid(1)] += amount

    kernel, x = cuda.jit(add), cuda.to_device(numpy.zeros(256 * 32))
    step = wrap(lambda amount: kernel[256, 32](x, amount))
    for scale in SCALES:
        step(scale)
        yield x.copy_to_host().sum()


def core_buffers(wrap: Wrap) -> Iterator[object]:
    from cuda.bindings import driver
    from cuda.core import Device

    (device := Device()).set_current()
    stream, host = device.create_stream(), bytearray(16)

    def filled(byte: int, stream: Any) -> Any:
        (buffer := device.allocate(len(host), stream=stream)).fill(byte, stream=stream)
        return buffer

    step = wrap(filled)
    for scale in SCALES:
        result = step(int(scale), stream=stream)
        stream.sync()
        driver.cuMemcpyDtoH(host, result.handle, len(host))
        yield bytes(host)


# The keys are the modules that users import.
SAMPLES = {
    "torch": [pytorch_inference, pytorch_training, pytorch_marked_function_and_overlap],
    "cupy": [cupy_solver],
    "numba.cuda": [numba_kernel],
    "cuda.core": [core_buffers],
}
