"""The survey's models: other libraries' architectures with random weights, each with a maker of batches."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

ROWS, LENGTH, WORDS = 4, 64, 4000
Batch = dict[str, torch.Tensor]
Built = tuple[torch.nn.Module, Callable[[], Batch]]

ENCODER = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
TEXT = {**ENCODER, "vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 2, "dtype": torch.bfloat16}
TWO_STACKS = {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 1024))
} | {"d_model": 256, "vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def words(length: int) -> torch.Tensor:
    return torch.randint(3, WORDS, (ROWS, length), device="cuda")


def text() -> Batch:
    lengths = torch.randint(LENGTH // 2, LENGTH, (ROWS, 1), device="cuda")
    mask = (torch.arange(LENGTH, device="cuda") < lengths).long()
    return {"input_ids": words(LENGTH) * mask, "attention_mask": mask}


def text_pair() -> Batch:
    return {**text(), "decoder_input_ids": words(32)}


def speech() -> Batch:
    return {"input_features": torch.randn(ROWS, 80, 400, device="cuda"), "decoder_input_ids": words(32)}


def images(name: str = "pixel_values") -> Batch:
    return {name: torch.randn(ROWS, 3, 224, 224, device="cuda")}


def from_transformers(name: str, batch: Callable[[], Batch], **settings: Any) -> Built:
    import transformers

    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings)), batch


def from_timm(name: str) -> Built:
    import timm

    return timm.create_model(name), partial(images, "x")


MODELS: dict[str, Callable[[], Built]] = {
    name: partial(from_transformers, name, batch, **settings)
    for name, batch, settings in (
        ("bert", text, TEXT),
        ("deberta-v2", text, {**TEXT, "relative_attention": True, "position_buckets": 64}),
        ("electra", text, TEXT),
        ("gpt2", text, {**TEXT, "dtype": torch.bfloat16}),
        ("llama", text, DECODER),
        ("qwen3", text, {**DECODER, "head_dim": 64}),
        ("gemma2", text, {**DECODER, "head_dim": 64}),
        ("mistral", text, {**DECODER, "sliding_window": 32}),
        ("mixtral", text, {**DECODER, "num_local_experts": 4}),
        ("opt", text, {**TEXT, "ffn_dim": 1024, "word_embed_proj_dim": 256, "dtype": torch.bfloat16}),
        ("t5", text_pair, {"vocab_size": WORDS, "d_model": 256, "d_ff": 1024, "num_layers": 2}),
        ("bart", text_pair, TWO_STACKS),
        ("whisper", speech, {**TWO_STACKS, "max_source_positions": 200}),
        ("vit", images, ENCODER),
        ("dinov2", images, ENCODER),
    )
} | {
    name: partial(from_timm, name)
    for name in ("resnet50", "efficientnet_b0", "convnext_atto", "swin_tiny_patch4_window7_224", "levit_128s")
}
