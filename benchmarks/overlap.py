"""`overlap=True` against a hand-written graph of the same step."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import llama_decode
import torch
import torchvision
from timing import end_to_end, interleaved, report
from transformers import BertConfig, BertModel, StaticCache

import cuda_graphkit as gk

TABLE = "Overlap, against a hand-written graph"
CALLS_OF_A_TRIAL, STEPS, ROUNDS = 24, 10, 15
Step = Callable[[], torch.Tensor]


def llama() -> tuple[Step, Callable[[], object]]:
    model, token = llama_decode.make_model(layers=30), torch.ones(1, 1, dtype=torch.long, device="cuda")
    cache = StaticCache(config=model.config, max_cache_len=256)
    return torch.no_grad()(lambda: model(token, past_key_values=cache).logits.argmax(-1)), cache.reset


def bert() -> tuple[Step, Callable[[], object]]:
    config = BertConfig(num_hidden_layers=6, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    with torch.device("cuda"):
        encoder, x = BertModel(config).encoder.bfloat16(), torch.randn(4, 128, 768).bfloat16()
    weights = list(encoder.parameters())
    return lambda: torch.autograd.grad(encoder(x)[0].float().square().mean(), weights)[0], lambda: None


def inception() -> tuple[Step, Callable[[], object]]:
    layout: dict[str, Any] = {"device": "cuda", "dtype": torch.half, "memory_format": torch.channels_last}
    model = torchvision.models.inception_v3(init_weights=False).eval().to(**layout)
    images = torch.randn(1, 3, 299, 299).to(**layout)
    return torch.no_grad()(lambda: model(images)), lambda: None


def measure(name: str, step: Step, reset: Callable[[], object], gain: float) -> None:
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        out = step()
    cached = gk.graphed(step, overlap=True)
    for _ in range(CALLS_OF_A_TRIAL):
        reset()
        graph.replay()
        reset()
        assert torch.equal(cached(), out)
    print(f"{name}: {cached.stats.bytes} bytes; {cached.explain()}", file=sys.stderr)

    def compare(how: str, by_hand: Callable[[], object], ours: Callable[[], object], target: float) -> None:
        cases = {"by hand": end_to_end(by_hand, STEPS), "ours": end_to_end(ours, STEPS)}
        fresh = {
            way: lambda case=case: (reset(), torch.cuda.synchronize(), case())[2]
            for way, case in cases.items()
        }
        found = interleaved(fresh, ROUNDS, 1)
        report(
            TABLE, f"{name}, {how}", found["ours"], "us", ("by hand", found["by hand"]), f"<= {target:.3f}"
        )

    compare("launches back to back", graph.replay, cached, 1 / gain)
    if out.numel() == 1:
        compare("the token read back", lambda: graph.replay() or out.item(), lambda: cached().item(), 0.97)
    cached.clear()


if __name__ == "__main__":
    measure("Llama decode", *llama(), 1.12)
    measure("BERT training pass", *bert(), 1.3)
    measure("Inception v3", *inception(), 1.5)
