"""The example workloads match eager bit for bit, and an audit of them raises no false alarm."""

import importlib

import pytest
from support import gpu_library, replays

import cuda_graphkit as gk

cupy, torch = gpu_library("cupy"), gpu_library("torch")


def as_bytes(array):
    torch.cuda.synchronize()
    if isinstance(array, torch.Tensor):
        return array.float().cpu().numpy().tobytes()
    return (cupy.asarray(array) if hasattr(array, "shape") else cupy.from_dlpack(array)).tobytes()


@pytest.mark.parametrize("options", [{}, {"audit": 2}])
@pytest.mark.parametrize(
    "name", ["llama_decode", "training_step", "cupy_stencil", "numba_chain", "core_chain"]
)
def test_workload(stream, name, options):
    if name == "llama_decode":
        pytest.importorskip("transformers")
    keywords, runs = {"stream": stream} if name == "core_chain" else {}, []
    for wrap in (lambda step: step, gk.graphed(**options)):
        step, args = importlib.import_module(name).setup()
        step = wrap(step)
        results = [step(*args, **keywords) for _ in range(10)]
        runs.append([as_bytes(each) for each in (*results, *args) if each is not None])
    assert runs[0] == runs[1]
    assert replays(step) >= 6, step.explain()
    assert bool(step.stats.audits) == bool(options)
