"""transformers' generate() with one line added. The models have random weights, so nothing is downloaded."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, MistralConfig

import cuda_graphkit as gk

SIZE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": 2000}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def make_model(config: Any) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config).eval()


def generate(model: Any, prompt: torch.Tensor, tokens: int, **options: Any) -> torch.Tensor:
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return model.generate(
        prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, **lengths, **options
    )


if __name__ == "__main__":
    prompt = torch.randint(3, 2000, (1, 8), device="cuda")
    for config in (LlamaConfig(**SIZE, **HEADS), MistralConfig(**SIZE, **HEADS, sliding_window=16)):
        model = gk.graphed(make_model(config))  # the only change
        for options in ({}, {"do_sample": True}, {"num_beams": 3}, {"cache_implementation": "static"}):
            print(generate(model, prompt, 24, **options)[0].tolist())
        print(model.stats)
