"""Code that was not written for graphs: arrays that never repeat, and many shapes."""

import random
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import cupy_stencil
import torch
from timing import Measured, end_to_end, interleaved, report
from transformers import BertConfig, BertModel

import cuda_graphkit as gk

TABLE = "Ordinary code"
warnings.simplefilter("ignore", gk.EagerFallbackWarning)
torch.set_grad_enabled(False)


def stencil() -> None:
    """Windows that slide through one allocation, so that no address comes again."""
    size, rounds, calls = 4096, 9, 4
    whole = cupy.zeros((size + 2 * calls * (rounds + 1), size), "f")
    windows = (whole[row : row + size] for row in range(len(whole) - size))
    functions = {"cached": gk.graphed(cupy_stencil.relax), "eager": cupy_stencil.relax}
    cases = {name: end_to_end(lambda f=f: f(next(windows)), calls) for name, f in functions.items()}
    found = interleaved(cases, rounds, 1)
    name = "4096 x 4096 stencil on arrays that never repeat"
    report(TABLE, name, found["cached"], "us", ("eager", found["eager"]), "<= 1.03")


def bert() -> None:
    with torch.device("cuda"):
        model = BertModel(BertConfig(num_hidden_layers=6)).half().eval()
    cached = gk.graphed(model, buckets={"axes": "batch length", "batch": [2, 4, 8], "length": [32, 64, 128]})
    chance = random.Random(0)
    shapes = [(chance.randint(1, 8), chance.randint(8, 128)) for _ in range(64)]
    ids = [torch.randint(0, 30000, shape, device="cuda") for shape in shapes]
    requests = [{"input_ids": each, "attention_mask": torch.ones_like(each)} for each in ids]
    cached.capture_buckets(**requests[0])
    for request in requests:
        torch.testing.assert_close(cached(**request)[0], model(**request)[0], atol=0.05, rtol=0)

    def case(function: Any) -> Callable[[], float]:
        microseconds = end_to_end(lambda: [function(**request) and None for request in requests], 1)
        return lambda: microseconds() / len(requests)

    found = interleaved({"cached": case(cached), "eager": case(model)}, 7, 1)
    name = "6-layer BERT with buckets, random batch and length"
    report(TABLE, name, found["cached"], "us", ("eager", found["eager"]), "<= 0.333")


def used_mebibytes() -> float:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 2**20


def many_shapes(order: str) -> None:
    """By hand, inputs and results are slices of one buffer each, and only the temporaries are in the pool."""
    model = torch.nn.Sequential(
        torch.nn.Linear(1024, 8192), torch.nn.GELU(), torch.nn.Linear(8192, 1024)
    ).cuda()
    whole, out = torch.randn(2, 4096, 1024, device="cuda")
    inputs = [whole[:rows] for rows in sorted(range(64, 4097, 64), reverse=order == "largest")]
    side, cached = torch.cuda.Stream(), gk.graphed(model, strict=True)  # which captures without waiting
    with torch.cuda.stream(side):
        list(map(model, inputs))
    list(map(model, inputs))

    def by_hand() -> list[Any]:
        pool, graphs = torch.cuda.graph_pool_handle(), [torch.cuda.CUDAGraph() for _ in inputs]
        with torch.cuda.stream(side):
            for graph, x in zip(graphs, inputs, strict=True):
                graph.capture_begin(pool=pool)
                out[: len(x)] = model(x)
                graph.capture_end()
                graph.replay()
        return graphs

    def by_cache() -> None:
        for x in inputs * 2:
            assert all(torch.equal(cached(x), model(x)) for _ in range(3))
        assert cached.stats.entries == 64, (cached.stats, cached.explain())

    used = []
    for capture in (by_hand, by_cache):
        before, kept = used_mebibytes(), capture()
        used.append(Measured(used_mebibytes() - before))
        del kept
    report(
        TABLE,
        f"64 shapes of one MLP, {order} first",
        used[1],
        "MiB",
        ("one PyTorch pool", used[0]),
        "<= 1.25",
    )
    cached.clear()


for measure in (partial(many_shapes, "largest"), partial(many_shapes, "smallest"), stencil, bert):
    measure()
