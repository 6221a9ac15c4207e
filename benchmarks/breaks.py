"""What a marked function adds to a call's host time, beyond its own work and the next launch."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from timing import Measured, burst, interleaved, report

import cuda_graphkit as gk

TABLE, BREAKS = "Host time of a break, beyond its function and the next launch", 4
warnings.simplefilter("error", gk.EagerFallbackWarning)
x, answer = torch.ones(256, device="cuda"), torch.ones(256, device="cuda")
nothing, takes, answers = gk.eager(lambda: None), gk.eager(lambda y: None), gk.eager(lambda y: answer)


def without_arrays(y: Any) -> Any:
    nothing()
    return y


def given_a_tensor(y: Any) -> Any:
    takes(y)
    return y


def given_and_returning_one(y: Any) -> Any:
    return y + answers(y)


def cached(middle: Callable[[Any], Any]) -> Any:
    def step(x: Any) -> Any:
        for _ in range(BREAKS):
            x = middle(x * 2 + 1)
        return x * 2

    graphed = gk.graphed(step)
    for _ in range(5):
        graphed(x)
    assert graphed.stats.checked_replays >= 2, graphed.explain()
    return graphed


CASES = {
    "no arguments": without_arrays,
    "given a tensor": given_a_tensor,
    "given a tensor, and returning one": given_and_returning_one,
}
whole = cached(lambda y: y)
with gk.capture(side := torch.cuda.Stream()) as graph, torch.cuda.stream(side):
    for _ in range(4):
        x.mul_(1)
names = {"x": x, "launch": graph.instantiate().launch, "stream": torch.cuda.current_stream().cuda_stream}
cases = {name: burst("f(x)", {**names, "f": cached(middle)}, 4) for name, middle in CASES.items()}
cases |= {"whole": burst("f(x)", {**names, "f": whole}, 4), "launch": burst("launch(stream)", names)}
found = interleaved(cases, 300)
for name in CASES:
    each = (found[name].median - found["whole"].median) / BREAKS - found["launch"].median
    report(TABLE, name, Measured(each, found[name].spread / BREAKS), "us", target="<= 10")
report(TABLE, "the launch that is left out", found["launch"], "us")
