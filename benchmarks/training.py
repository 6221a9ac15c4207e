"""A training loop with default Adam and GradScaler, in which only the model is wrapped.

Each way of wrapping it gets a process of its own for its memory and its losses. The steps are timed in one.
"""

import json
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from timing import Measured, end_to_end, interleaved, report
from torch import nn

import cuda_graphkit as gk

TABLE = "Training, with only the model wrapped"
STEPS = 200
GRAPHED, BY_HAND, COMPILED = "`graphed`", "`make_graphed_callables`", "reduce-overhead"
torch.backends.cudnn.deterministic = True


def transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 6), nn.Flatten(), nn.Linear(32 * 256, 10))


MODELS = {
    "ResNet-18, batch 8": (torchvision.models.resnet18, (8, 3, 224, 224)),
    "6-layer transformer, batch 8": (transformer, (8, 32, 256)),
}


def by_hand(model: nn.Module, shape: tuple[int, ...]) -> Any:
    with torch.autocast("cuda", cache_enabled=False):
        return torch.cuda.make_graphed_callables(model, (torch.randn(shape, device="cuda"),))


WRAPPERS: dict[str, Callable[[nn.Module, tuple[int, ...]], Any]] = {
    GRAPHED: lambda model, _: gk.graphed(model),
    BY_HAND: by_hand,
    "eager": lambda model, _: model,
    COMPILED: lambda model, _: torch.compile(model, mode="reduce-overhead"),
}


def loop(name: str, way: str) -> Callable[[], float]:
    torch.manual_seed(0)
    build, shape = MODELS[name]
    model = WRAPPERS[way](build().cuda(), shape)
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler()

    def step() -> float:
        x, y = torch.randn(shape, device="cuda"), torch.randint(0, 10, shape[:1], device="cuda")
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = nn.functional.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return step


def alone(name: str, way: str) -> None:
    step = loop(name, way)
    losses = [step() for _ in range(STEPS)]
    print(json.dumps([torch.cuda.max_memory_reserved() / 2**20, losses]))


def compare(ways: list[str]) -> None:
    jobs = [(name, way) for name in MODELS for way in ways if way != COMPILED]
    children = {
        job: subprocess.Popen([sys.executable, __file__, *job], stdout=subprocess.PIPE) for job in jobs
    }
    steps = {name: {way: loop(name, way) for way in ways} for name in MODELS}
    for step in (each for by_way in steps.values() for each in by_way.values()):
        for _ in range(8):
            step()
    found = {job: json.loads(child.communicate()[0]) for job, child in children.items()}
    for name in MODELS:
        cases = {way: end_to_end(step, 5) for way, step in steps[name].items()}
        # These two differ by less than a round's noise, so they get many more rounds.
        close = {BY_HAND: cases[BY_HAND], GRAPHED: cases.pop(GRAPHED)}
        memory = {way: Measured(found[name, way][0]) for way in ways if way != COMPILED}
        for what, figures, unit, target in (
            ("step", interleaved(close, 160, 1), "us", "<= 1.08"),
            ("step", interleaved(cases, 10, 1), "us", ""),
            ("peak memory", memory, "MiB", "<= 1.15"),
        ):
            for way in (each for each in figures if each != BY_HAND):
                against, bound = (BY_HAND, figures[BY_HAND]), target * (way == GRAPHED)
                report(TABLE, f"{name}: {what}, {way}", figures[way], unit, against, bound)
        pairs = zip(found[name, GRAPHED][1], found[name, "eager"][1], strict=True)
        differing = Measured(sum(mine != eager for mine, eager in pairs))
        report(TABLE, f"{name}: losses that are not eager's, of {STEPS}", differing, "steps", target="<= 0")


if len(sys.argv) == 3:
    alone(*sys.argv[1:])
else:
    compare([way for way in WRAPPERS if way != COMPILED or sys.argv[1:] != ["--quick"]])
