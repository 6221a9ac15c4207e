"""The survey's whole jobs. In each, `wrap` stands for `gk.graphed`, and is the only change."""

from __future__ import annotations

import random
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cupy
import generate
import llama_decode
import torch
import transformers
from torch import nn

Wrap = Callable[[Any], Any]
Step = Callable[[], Any]


def static_llama(wrap: Wrap) -> Step:
    """Each prompt has another length. The plain model is kept from compiling itself."""
    model = wrap(plain := llama_decode.make_model(layers=30))
    options = {"cache_implementation": "static", **({"disable_compile": True} if model is plain else {})}
    lengths = iter(range(24, 0, -1))
    return lambda: generate.generate(
        model, torch.randint(3, 2000, (1, next(lengths)), device="cuda"), 128, **options
    )


def whisper(wrap: Wrap) -> Step:
    # With one query and 1,500 keys, cuDNN's attention does not repeat its own bits, so eager runs differ too.
    torch.backends.cuda.enable_cudnn_sdp(False)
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


def jacobi(wrap: Wrap) -> Step:
    """A sweep of a damped Poisson problem, which starts again once it has converged."""
    load = cupy.random.default_rng(0).standard_normal((126, 126))

    @wrap
    def sweep(grid: Any) -> Any:
        better = grid.copy()
        better[1:-1, 1:-1] = (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:] + load) / 5
        if cupy.linalg.norm(better - grid) < 0.02:
            return cupy.zeros_like(grid)
        return better

    grids = [cupy.zeros((128, 128))]

    def step() -> Any:
        grids[0] = sweep(grids[0])
        return grids[0]

    return step


class Agent(nn.Module):
    """An actor and a critic. The distribution validates its arguments, which reads to the host."""

    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
            for outputs in (6, 1)
        )
        self.log_deviation = nn.Parameter(torch.zeros(6))

    def forward(self, states: torch.Tensor, actions: torch.Tensor) -> tuple[torch.Tensor, ...]:
        policy = torch.distributions.Normal(self.actor(states), self.log_deviation.exp())
        return policy.log_prob(actions).sum(1), policy.entropy().sum(1), self.critic(states)[:, 0]


def ppo(wrap: Wrap) -> Step:
    """An update with the clipped objective. Only the agent is wrapped."""
    agent = wrap(Agent().cuda())
    optimizer = torch.optim.Adam(agent.parameters(), 3e-4)

    def step() -> torch.Tensor:
        states, actions = (torch.randn(64, size, device="cuda") for size in (17, 6))
        earlier, advantages, returns = torch.randn(3, 64, device="cuda")
        likelihood, entropy, value = agent(states, actions)
        ratio = (likelihood - earlier + 8).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) + entropy / 100
        loss = nn.functional.mse_loss(value, returns) - gain.mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimizer.step()
        return loss.detach()

    return step


class Job(NamedTuple):
    make: Callable[[Wrap], Step]
    compared_steps: int
    steps_in_a_round: int
    rounds: int = 5


JOBS = {
    "`generate()` with a static cache, 128 tokens of a 30-layer Llama": Job(static_llama, 3, 1, 2),
    "Whisper's `generate()`, 48 tokens": Job(whisper, 12, 1),
    "`SentenceTransformer.encode`, 16 sentences": Job(sentences, 1000, 20),
    "A GPT training step with AdamW, a schedule, clipping and `loss.item()`": Job(gpt, 40, 10),
    "A PINN's step, with second derivatives": Job(pinn, 20, 20),
    "A PPO update, with `torch.distributions`": Job(ppo, 100, 40),
    "A Jacobi sweep in CuPy that tests its residual": Job(jacobi, 100, 100),
}
