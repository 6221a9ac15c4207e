"""Other libraries' models, unedited, behind `gk.graphed`: whether they replay, their bits, and their gain.

The weights are random, and each call gets a new batch. Text is padded. A training step has the loss, the
backward pass and AdamW, of which only the model is wrapped. Name models as arguments to run only those.
"""

from __future__ import annotations

import copy
import hashlib
import itertools
import statistics
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from typing import Any

import torch
from timing import Measured, end_to_end, interleaved, report
from workers import Remote, end_processes, new_process

import cuda_graphkit as gk

TABLE, SUMMARY = "Survey, per call", "Survey, in all"
PROCESSES, COMPARED_CALLS, ROWS, LENGTH, WORDS = 14, 16, 4, 64, 4000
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


def make_step(model: Any, batch: Callable[[], Batch], trains: bool) -> Callable[[], torch.Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    @torch.set_grad_enabled(trains)
    def step() -> torch.Tensor:
        result = model(**batch())
        result = result if isinstance(result, torch.Tensor) else result.last_hidden_state
        if trains:
            optimizer.zero_grad()
            result.float().sub(1).square().mean().backward()
            optimizer.step()
        return result.detach()

    return step


def digest_of(step: Callable[[], torch.Tensor]) -> bytes:
    """In training, each result also depends on all earlier gradients."""
    torch.manual_seed(1)
    results = torch.stack([step().float() for _ in range(COMPARED_CALLS)])
    return hashlib.sha256(results.cpu().numpy().tobytes()).digest()


class Run:
    """One model in one mode, eagerly and through the cache."""

    def __init__(self, name: str, trains: bool) -> None:
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        torch.backends.cudnn.deterministic = True
        torch.manual_seed(0)
        model, batch = MODELS[name]()
        model.cuda().train(trains)
        self.wrapped = gk.graphed(copy.deepcopy(model))
        self.eager, self.cached = (
            make_step(each, batch, trains) for each in (copy.deepcopy(model), self.wrapped)
        )
        wanted = digest_of(self.eager)
        self.bits = "eager's bits"
        if digest_of(self.cached) != wanted:
            is_repeatable = digest_of(make_step(model, batch, trains)) == wanted
            self.bits = "other bits" if is_repeatable else "eager does not repeat itself"

    def measure(self) -> tuple[dict[str, Measured], bool, str]:
        """Return the times, whether every timed call replayed whole, and the verdict on the bits."""
        before = self.wrapped.stats
        times = interleaved({"eager": end_to_end(self.eager, 3), "cached": end_to_end(self.cached, 3)}, 4, 1)
        after = self.wrapped.stats
        return (
            times,
            after.eager == before.eager and after.checked_replays > before.checked_replays,
            self.bits,
        )


def main() -> None:
    processes = itertools.cycle([new_process() for _ in range(PROCESSES)])
    runs = {
        (name, mode): Remote(next(processes), Run, name, mode == "training")
        for mode in ("training", "inference")
        for name in sys.argv[1:] or MODELS
    }
    wait([each.made for each in runs.values()])
    gains: dict[str, list[float]] = {"inference": [], "training": []}
    whole, different, failed = 0, 0, []
    for name, mode in sorted(runs):
        try:
            times, is_whole, bits = runs[name, mode].ask("measure")
        except Exception as error:
            failed.append(f"{name}, {mode}: {error!r}")
            continue
        gains[mode].append(times["eager"].median / times["cached"].median)
        whole, different = whole + is_whole, different + (bits == "other bits")
        label = f"{name}, {mode}: {'whole' if is_whole else 'not whole'}, {bits}"
        report(TABLE, label, times["cached"], "us", ("eager", times["eager"]))
    end_processes()
    for mode, values in gains.items():
        report(
            SUMMARY, f"speed-up in {mode}, geometric mean", Measured(statistics.geometric_mean(values)), "x"
        )
    report(SUMMARY, "runs that replay whole", Measured(100 * whole / len(runs)), "%")
    report(SUMMARY, "runs with other bits than a repeatable eager's", Measured(different), "runs")
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
