"""Programs that need a process of their own: `python framework_programs.py NAME [FOLDER]`."""

import sys
import time
from pathlib import Path

import torch

import cuda_graphkit as gk


def warm_llama(plant_nan=False):
    import llama_decode

    model = llama_decode.make_model(layers=30)
    step, (token,) = llama_decode.setup(model)
    step = gk.graphed(step, strict=True)
    with gk.label_modules(model):
        while not step.stats.captures:
            step(token)
        if plant_nan:
            model.model.layers[17].post_attention_layernorm.weight.data[5] = float("nan")
        yield lambda: [step(token) for _ in range(20)] and torch.cuda.synchronize()


def llama_profiled():
    folder = Path(sys.argv[2])
    for decode in warm_llama():
        with gk.profile() as prof:
            decode()
        prof.save(folder / "own.json.gz")
        with gk.save_graphs(folder / "pytorch"), torch.profiler.profile() as prof:
            decode()
        prof.export_chrome_trace(str(folder / "pytorch.json.gz"))


def llama_traced():
    for decode in warm_llama():
        with gk.save_graphs(Path(sys.argv[2], "nsight")):
            decode()


def llama_with_a_nan():
    """Execution 1 is sound, and 2 and 3 are not."""
    for decode in warm_llama(plant_nan=True):
        decode()


def once_captured(function, *args):
    cached = gk.graphed(function, strict=True)
    for _ in range(2):
        cached(*args)


def wide_graph():
    """Execution 2 is the wide graph's."""
    cached, x = (
        gk.graphed(lambda x: x.sin() * x.cos() + x.exp(), overlap=True),
        torch.rand(256, device="cuda"),
    )
    for _ in range(3):
        cached(x)
    assert "being tried; depth" in cached.explain(), cached.explain()


def fused_graph():
    """The last execution is the fused graph's."""
    cached = gk.graphed(lambda x: x.sin() * x.cos() + x.exp(), fuse=True)
    x, deadline = torch.rand(256, device="cuda"), time.monotonic() + 60
    while "kernels and copies" not in cached.explain():
        assert time.monotonic() < deadline, cached.explain()
        cached(x)
        time.sleep(0.1)


def libraries():
    import cupy_stencil
    from torch.nn.attention.varlen import varlen_attn

    relax, args = cupy_stencil.setup()
    once_captured(relax, *args)

    def attention(q, k, v):
        leaves = [each.detach().requires_grad_() for each in (q, k, v)]
        out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True)
        return out.detach(), *torch.autograd.grad(out.square().sum(), leaves)

    once_captured(attention, *(torch.randn(2, 4, 512, 64, device="cuda").bfloat16() for _ in range(3)))

    a, b = (torch.randn(256, 256, device="cuda").to(torch.float8_e4m3fn) for _ in range(2))
    one = torch.ones((), device="cuda")
    once_captured(lambda a, b: torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16), a, b.T)

    q, k, v = (torch.randn(300, 4, 64, device="cuda").half() for _ in range(3))
    offsets, theirs = (
        torch.tensor([0, 17, 200, 300], dtype=torch.int32, device="cuda"),
        torch.cuda.CUDAGraph(True),
    )
    varlen_attn(q, k, v, offsets, offsets, 183, 183)
    with torch.cuda.graph(theirs):
        out = varlen_attn(q, k, v, offsets, offsets, 183, 183)
    graph = gk.wrap(theirs)
    shared = graph.tensor(offsets, "offsets")
    for tensor in (q, k, v, out):
        graph.tensor(tensor, ragged_offset=shared)
    graph.instantiate().launch(0)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
