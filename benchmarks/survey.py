"""Other people's models and jobs, unedited, behind `gk.graphed`: how they replay, their bits, and their gain.

Each call gets a new batch, and text is padded. A model's training step has the loss, the backward pass and
AdamW, of which only the model is wrapped. Give the beginnings of names as arguments to run only those.
"""

from __future__ import annotations

import copy
import itertools
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from typing import Any

import torch
from survey_jobs import JOBS, Step
from survey_models import MODELS
from timing import bits_verdict, digest_of, end_to_end, interleaved, report
from workers import Remote, end_processes, new_process

import cuda_graphkit as gk

PROCESSES, COMPARED_CALLS, MOST_CALLS_TO_SETTLE = 10, 6, 60
Result = dict[str, Any]


def how_it_replays(wrapper: Any, run: Callable[[], Result]) -> Result:
    """Add to the result of `run` what the calls of `wrapper` did meanwhile."""
    before, result, after = wrapper.stats, run(), wrapper.stats
    if after.checked_replays == before.checked_replays:
        return {**result, "replays": "no"}
    return {**result, "replays": "whole" if after.eager == before.eager else "partly"}


class ModelRun:
    """One model in one mode: eager, graphed, and with both passes."""

    def __init__(self, name: str, mode: str) -> None:
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        torch.backends.cudnn.deterministic = True
        torch.manual_seed(0)
        model, self._batch = MODELS[name]()
        self._trains = mode == "training"
        self._start = model.cuda().train(self._trains).state_dict()
        self._models = {
            "eager": copy.deepcopy(model),
            "graphed": gk.graphed(copy.deepcopy(model)),
            "rewritten": gk.graphed(copy.deepcopy(model), fuse=True, overlap=True),
        }
        self._eager = {self._digest("eager") for _ in range(2)}
        self._digests = {"graphed": self._digest("graphed")}
        # Kernels are compiled now, while other processes work. The trial's timing waits for a quiet machine.
        self._settle(lambda line: "being tried" in line and "kernels" not in line, pause=1)

    def _step(self, way: str) -> Step:
        model = self._models[way]
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

        @torch.set_grad_enabled(self._trains)
        def step() -> torch.Tensor:
            result = model(**self._batch())
            result = result if isinstance(result, torch.Tensor) else result.last_hidden_state
            if self._trains:
                optimizer.zero_grad()
                result.float().sub(1).square().mean().backward()
                optimizer.step()
            return result.detach()

        return step

    def _digest(self, way: str) -> str:
        """In training, each result also depends on all earlier gradients."""
        self._models[way].load_state_dict(self._start)
        step = self._step(way)
        torch.manual_seed(1)
        return digest_of(step() for _ in range(COMPARED_CALLS))

    def _settle(self, is_open: Callable[[str], bool], pause: float = 0) -> None:
        step, wrapper = self._step("rewritten"), self._models["rewritten"]
        for call in range(MOST_CALLS_TO_SETTLE):
            step().sum().item()
            if call >= 4 and not any(map(is_open, wrapper.explain().splitlines())):
                return
            time.sleep(pause * (call >= 4))

    def measure(self) -> Result:
        self._settle(lambda line: "being tried" in line)
        self._digests["rewritten"] = self._digest("rewritten")
        cases = {way: end_to_end(self._step(way), 1 if way == "eager" else 3) for way in self._models}
        interleaved(cases, 3, 0)  # The new optimiser moves the batches, which can lead to one more capture.
        bits = {way: bits_verdict(each, self._eager) for way, each in self._digests.items()}
        return how_it_replays(self._models["graphed"], lambda: {**interleaved(cases, 7, 0), "bits": bits})


class JobRun:
    """One job, eagerly and through the cache."""

    def __init__(self, name: str, mode: str) -> None:
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        self._job, self._steps, digests = JOBS[name], {}, {}
        for way, wrap in {"eager": lambda each: each, "graphed": self._wrap}.items():
            torch.manual_seed(0)
            step = self._steps[way] = self._job.make(wrap)
            digests[way] = digest_of(step() for _ in range(self._job.compared_steps))
        self._bits = {"graphed": bits_verdict(digests["graphed"], {digests["eager"]})}

    def _wrap(self, target: Any) -> Any:
        self._wrapper = gk.graphed(target)
        return self._wrapper

    def measure(self) -> Result:
        cases = {way: end_to_end(step, self._job.steps_in_a_round) for way, step in self._steps.items()}
        interleaved(cases, 1, 0)  # Taking turns moves the batches, which can lead to one more capture.
        timed = partial(interleaved, cases, self._job.rounds, 0)
        return how_it_replays(self._wrapper, lambda: {**timed(), "bits": self._bits})


def main() -> None:
    processes, wanted = (
        itertools.cycle([new_process() for _ in range(PROCESSES)]),
        tuple(sys.argv[1:] or [""]),
    )
    cases = [*itertools.product(MODELS, ["training"]), *itertools.product(MODELS, ["inference"])]
    runs = {each: Remote(next(processes), ModelRun, *each) for each in cases if each[0].startswith(wanted)}
    runs |= {
        (each, "job"): Remote(new_process(), JobRun, each, "job") for each in JOBS if each.startswith(wanted)
    }
    wait([each.made for each in runs.values()])
    failed = []
    for (name, mode), run in runs.items():
        try:
            report(name=name, mode=mode, **run.ask("measure"))
        except Exception as error:
            failed.append(f"{name}, {mode}: {error!r}")
    end_processes()
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
