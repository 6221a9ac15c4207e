"""Whole jobs, with `gk.graphed(...)` as the only change. Each result is compared with eager's."""

from __future__ import annotations

import random
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from typing import Any, NamedTuple

import generate
import llama_decode
import torch
import transformers
from timing import Measured, end_to_end, interleaved, report
from torch import nn
from workers import Remote, end_processes, new_process

import cuda_graphkit as gk

TABLE = "Whole jobs"
Wrap = Callable[[Any], Any]
Step = Callable[[], torch.Tensor]


def llama(wrap: Wrap, **options: Any) -> Step:
    """Each prompt has another length. The plain model is kept from compiling itself for a static cache."""
    model = wrap(plain := llama_decode.make_model(layers=30))
    options |= {"disable_compile": True} if options and model is plain else {}
    lengths = iter(range(24, 0, -1))
    return lambda: generate.generate(
        model, torch.randint(3, 2000, (1, next(lengths)), device="cuda"), 128, **options
    )


def whisper(wrap: Wrap) -> Step:
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(**tokens, begin_suppress_tokens=None)  # the size of whisper-tiny
    model = wrap(transformers.WhisperForConditionalGeneration(config).cuda().half().eval())
    speech = partial(torch.randn, 1, 80, 3000, device="cuda", dtype=torch.half)
    return lambda: model.generate(speech(), min_new_tokens=48, max_new_tokens=48)


def sentences(wrap: Wrap) -> Step:
    """A model of the size of all-MiniLM-L6-v2, on sentences of 4 to 16 words."""
    from sentence_transformers import SentenceTransformer

    words = [f"word{number}" for number in range(1000)]
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words])}
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
        transformers.BertModel(config).save_pretrained(folder)
        transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
        model = wrap(SentenceTransformer(folder, device="cuda").half())
    chance = random.Random(0)

    def step() -> torch.Tensor:
        texts = [" ".join(chance.choices(words, k=chance.randint(4, 16))) for _ in range(16)]
        return model.encode(texts, convert_to_tensor=True)

    return step


def gpt(wrap: Wrap) -> Step:
    """A step like nanoGPT's, with AdamW, a schedule, a gradient scaler, clipping and a read of the loss."""
    config = transformers.GPT2Config(
        vocab_size=128, n_embd=256, n_layer=6, n_head=4, use_cache=False, bos_token_id=0, eos_token_id=0
    )
    model, scaler, losses = transformers.GPT2LMHeadModel(config).cuda(), torch.amp.GradScaler(), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)

    @wrap
    def train(ids: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.half):
            loss = model(ids, labels=ids).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        losses.append(loss.item())
        return loss.detach()

    return lambda: train(torch.randint(128, (8, 64), device="cuda"))


def pinn(wrap: Wrap) -> Step:
    """A network that learns to solve the heat equation. Only its residual is wrapped."""
    hidden = (layer for _ in range(5) for layer in (nn.Linear(32, 32), nn.Tanh()))
    net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), *hidden, nn.Linear(32, 1)).cuda()
    optimizer = torch.optim.Adam(net.parameters())

    @wrap
    def residual(points: torch.Tensor) -> torch.Tensor:
        (slopes,) = torch.autograd.grad(net(points).sum(), points, create_graph=True)
        (bends,) = torch.autograd.grad(slopes[:, 0].sum(), points, create_graph=True)
        return (slopes[:, 1] - bends[:, 0] - points[:, 0].sin()).square().mean()

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        (loss := residual(torch.rand(1024, 2, device="cuda", requires_grad=True))).backward()
        optimizer.step()
        return loss.detach()

    return step


class Job(NamedTuple):
    make: Callable[[Wrap], Step]
    compared_steps: int
    steps_in_a_round: int
    speed_up: float


JOBS = {
    "`generate()`, 128 tokens of a 30-layer Llama": Job(llama, 2, 1, 4),
    "the same with a static cache": Job(partial(llama, cache_implementation="static"), 3, 1, 7),
    "Whisper's `generate()`, 48 tokens": Job(whisper, 12, 1, 3),
    "`SentenceTransformer.encode`, 16 sentences": Job(sentences, 1000, 20, 3),
    "a GPT training step that cannot replay whole": Job(gpt, 40, 10, 2),
    "a PINN's step": Job(pinn, 20, 20, 2),
}


class Pair:
    """One job, eagerly and through the cache."""

    def __init__(self, name: str) -> None:
        warnings.simplefilter("ignore", gk.EagerFallbackWarning)
        torch.set_num_threads(1)
        self.job, self.steps, results = JOBS[name], [], []
        for wrap in (lambda each: each, gk.graphed):
            torch.manual_seed(0)
            self.steps.append(step := self.job.make(wrap))
            results.append([step() for _ in range(self.job.compared_steps)])
        self.has_eagers_bits = all(map(torch.equal, *results))

    def measure(self) -> tuple[dict[str, Measured], bool]:
        eager, cached = (end_to_end(each, self.job.steps_in_a_round) for each in self.steps)
        cases = {"eager": lambda: eager() / 1e3, "cached": lambda: cached() / 1e3}
        return interleaved(cases, 2, 0), self.has_eagers_bits


def main() -> None:
    pairs = {name: Remote(new_process(), Pair, name) for name in JOBS}
    wait([each.made for each in pairs.values()])
    failed = []
    for name, pair in pairs.items():
        try:
            times, has_eagers_bits = pair.ask("measure")
        except Exception as error:
            failed.append(f"{name}: {error!r}")
            continue
        label, target = (
            name + ("" if has_eagers_bits else " (other bits)"),
            f"<= {1 / JOBS[name].speed_up:.3}",
        )
        report(TABLE, label, times["cached"], "ms", ("eager", times["eager"]), target)
    end_processes()
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
