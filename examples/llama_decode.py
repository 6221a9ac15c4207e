"""Greedy decoding with a transformers Llama. The model has random weights, so nothing is downloaded."""

from collections.abc import Callable

import torch
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

import cuda_graphkit as gk


def make_model(layers: int) -> LlamaForCausalLM:
    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
    )
    with torch.device("cuda"):
        return LlamaForCausalLM(config).to(torch.bfloat16).eval()


def setup(model: LlamaForCausalLM | None = None) -> tuple[Callable[..., torch.Tensor], tuple[torch.Tensor]]:
    model = model or make_model(layers=2)
    cache = StaticCache(config=model.config, max_cache_len=256)

    @torch.no_grad()
    def step(token: torch.Tensor) -> torch.Tensor:
        logits = model(token, past_key_values=cache, use_cache=True).logits
        token.copy_(logits.argmax(-1))
        return logits

    return step, (torch.ones(1, 1, dtype=torch.long, device="cuda"),)


if __name__ == "__main__":
    step, args = setup()
    step = gk.graphed(step)
    print([step(*args).argmax().item() for _ in range(10)], step.stats)
