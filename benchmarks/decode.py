"""The 30-layer Llama with its token read back at each step, so that no launch hides the next call's check."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import llama_decode
import torch
from timing import Measured, end_to_end, interleaved, report

import cuda_graphkit as gk

TABLE = "Llama decode, the token read back"
STEPS, ROUNDS = 20, 11  # all within the 256 places of the cache

model = llama_decode.make_model(layers=30)


def prepared() -> tuple[Callable[[torch.Tensor], torch.Tensor], torch.Tensor]:
    step, (token,) = llama_decode.setup(model)
    step(token)  # the prompt, which also makes the cache's tensors
    return step, token


def read_back(call: Callable[[], Any], token: torch.Tensor) -> Callable[[], Any]:
    return lambda: (call(), token.item())[1]


step, token = prepared()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    step(token)
by_hand = read_back(graph.replay, token)

other_step, other_token = prepared()
graphed = gk.graphed(other_step)
cached = read_back(partial(graphed, other_token), other_token)
tokens, started = [], time.perf_counter()
while not graphed.stats.checked_replays:
    assert len(tokens) < 4, graphed.explain()
    tokens.append(cached())
ready = time.perf_counter() - started
assert tokens == [by_hand() for _ in tokens]

found = interleaved({"by hand": end_to_end(by_hand, STEPS), "cached": end_to_end(cached, STEPS)}, ROUNDS, 1)
assert graphed.stats.checked_replays > ROUNDS * STEPS and cached() == by_hand()
report(TABLE, "per token", found["cached"], "us", ("a hand-written graph", found["by hand"]), "<= 1.07")
report(TABLE, "from the first call to the end of the first replay", Measured(ready), "s", target="<= 1")
