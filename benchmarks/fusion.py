"""`fuse=True` against a hand-written graph of the same step, or against eager. Results are read back."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from timing import Measured, end_to_end, interleaved, report

import cuda_graphkit as gk

TABLE = "Fusion"
STEPS, ROUNDS, MOST_SECONDS_TO_SETTLE = 10, 15, 30
SIZES = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 32000}
HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
Step = Callable[[], torch.Tensor]
Reset = Callable[[], object]


def decoding(family: str) -> tuple[Step, Reset]:
    config = getattr(transformers, f"{family}Config")(**SIZES, **HEADS)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config).bfloat16().eval()
        token = torch.ones(1, 1, dtype=torch.long)
    cache = transformers.StaticCache(config=config, max_cache_len=256)
    return torch.no_grad()(lambda: model(token, past_key_values=cache).logits), cache.reset


def stencil() -> tuple[Step, Reset]:
    start = torch.rand(4096, 4096, device="cuda")
    u = start.clone()

    def step() -> torch.Tensor:
        for _ in range(2):
            around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
            u[1:-1, 1:-1] += 0.1 * (around - 4 * u[1:-1, 1:-1])
        return u[::64, ::64]

    return step, lambda: u.copy_(start)


def by_hand(step: Step) -> Step:
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        out = step()
    return lambda: graph.replay() or out


def settled(step: Step, reset: Reset, **options: bool) -> tuple[Any, float]:
    """Return the graphed step, and the seconds until its trial was decided."""
    cached, started = gk.graphed(step, **options), time.perf_counter()
    while cached.stats.checked_replays < 3 or "being tried" in cached.explain():
        assert time.perf_counter() - started < MOST_SECONDS_TO_SETTLE, cached.explain()
        reset()
        cached().argmax().item()
    print(options, cached.explain(), file=sys.stderr)
    return cached, time.perf_counter() - started


def measure(name: str, step: Step, reset: Reset, against: str, target: float) -> None:
    step()
    both, seconds = settled(step, reset, fuse=True, overlap=True)
    ways = {
        "`graphed`": settled(step, reset)[0],
        "`fuse`": settled(step, reset, fuse=True)[0],
        "`fuse` and `overlap`": both,
    }

    def results_of(way: Step) -> torch.Tensor:
        reset()
        return torch.stack([way().clone() for _ in range(STEPS)])

    assert all(torch.equal(results_of(way), results_of(step)) for way in ways.values())

    def timed(way: Step) -> Callable[[], float]:
        case = end_to_end(lambda: way().argmax().item(), STEPS)
        return lambda: (reset(), torch.cuda.synchronize(), case())[2]

    baseline = step if against == "eager" else by_hand(step)
    found = interleaved({way: timed(each) for way, each in {**ways, against: baseline}.items()}, ROUNDS, 1)
    for way, cached in ways.items():
        bound = f"<= {target}" if cached is both else ""
        report(TABLE, f"{name}, {way}", found[way], "us", (against, found[against]), bound)
        cached.clear()
    report(TABLE, f"{name}, until both are in use", Measured(seconds), "s", target="<= 3")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        measure("Llama decode", *decoding("Llama"), "by hand", 0.52)
        measure("Qwen3 decode", *decoding("Qwen3"), "by hand", 0.55)
        measure("Stencil on 4096 x 4096", *stencil(), "eager", 0.4)
