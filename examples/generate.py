"""transformers' generate() with one line added. The models have random weights, so nothing is downloaded."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, Cache, LlamaConfig, MistralConfig, StaticLayer

import cuda_graphkit as gk

SIZE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": 2000}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def make_model(config: Any) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config).eval()


def generate(model: Any, prompt: torch.Tensor, tokens: int, **options: Any) -> torch.Tensor:
    """Each call makes a new static cache. Left to itself, transformers would compile the model for it."""
    if "past_key_values" not in options:
        options["cache_implementation"] = "static"
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    mask = torch.ones_like(prompt)
    return model.generate(
        prompt, attention_mask=mask, pad_token_id=0, disable_compile=True, **lengths, **options
    )


def cache_for_sliding_windows(model: Any, length: int) -> Cache:
    """A sliding layer counts its tokens on the host, so that no step is like another, and none can replay.

    A plain static layer counts on the device, and the attention mask still applies the window. The price is
    room for `length` tokens in every layer.
    """
    return Cache(layers=[StaticLayer(max_cache_len=length) for _ in range(model.config.num_hidden_layers)])


if __name__ == "__main__":
    prompt = torch.randint(3, 2000, (1, 8), device="cuda")

    llama = make_model(LlamaConfig(**SIZE, **HEADS))
    llama.forward = gk.graphed(llama.forward)
    for options in ({}, {"do_sample": True}, {"num_beams": 3}):
        print(generate(llama, prompt, 24, **options)[0].tolist())
    print(llama.forward.stats)

    mistral = make_model(MistralConfig(**SIZE, **HEADS, sliding_window=16))
    mistral.forward = gk.graphed(mistral.forward)
    print(generate(mistral, prompt, 24, past_key_values=cache_for_sliding_windows(mistral, 32))[0].tolist())
    print(mistral.forward.stats)
