"""Whole workloads in every way that applies. Each result is read back, and compared with eager's.

Each compilation has a process and an empty cache of its own, and they all run side by side.
"""

from __future__ import annotations

import importlib
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from typing import Any

import torch
from headline_workloads import BY_HAND, EAGER, GRAPHED, REDUCED, REWRITTEN, ROWS
from timing import bits_verdict, digest_of, interleaved, report
from workers import Remote, end_processes, new_process

import cuda_graphkit as gk

QUIET_SECONDS, MOST_SECONDS_TO_SETTLE = 3, 30


def by_hand(function: Any) -> Callable[..., Any]:
    """Captured at its first call. Inputs are copied to fixed places, and the result is read where it lies."""
    made: list[Callable[..., Any]] = []

    def capture(*args: torch.Tensor) -> Callable[..., Any]:
        if isinstance(function, torch.nn.Module):
            return torch.cuda.make_graphed_callables(function, args)
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            function(*args)
        with torch.cuda.graph(graph, stream=side):
            result = function(*args)
        return lambda *fresh: (list(map(torch.Tensor.copy_, args, fresh)), graph.replay(), result)[-1]

    def call(*args: torch.Tensor) -> Any:
        if not made:
            made.append(capture(*args))
        return made[0](*args)

    return call


def wrapped(way: str, target: Any) -> Any:
    """Of a pair, the first takes the second as `forward`, and only that can be compiled."""
    whole, forward = target if isinstance(target, tuple) else (target, None)
    if way == REDUCED:
        compiled = torch.compile(forward or whole, mode="reduce-overhead")
        return partial(whole, forward=compiled) if forward else compiled
    if way in (GRAPHED, REWRITTEN):
        return gk.graphed(whole, fuse=way == REWRITTEN, overlap=way == REWRITTEN)
    return by_hand(whole) if way == BY_HAND else whole


class Cell:
    """One workload in one way."""

    def __init__(self, row: str, way: str, folder: str) -> None:
        self.row, self.way, self.wrapper = ROWS[row], way, None
        self._seed = importlib.import_module("cupy").random.seed if "CuPy" in row else torch.manual_seed
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=folder)
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        torch.backends.cudnn.deterministic = True
        torch.manual_seed(0)
        self.workload = self.row.build(self._wrap)
        self.digests = {self.digest() for _ in range(2)} if way == EAGER else set()
        self.start_up = self.settle() if way == REDUCED else 0

    def _wrap(self, target: Any) -> Any:
        if isinstance(target, tuple) and target[1] == "generate":
            # With a static cache, generate() compiles its own steps in the mode `reduce-overhead`.
            if self.way == REDUCED:
                return target[0], {"cache_implementation": "static"}
            return self._wrap(target[0]), {}
        self.wrapper = wrapped(self.way, target)
        return self.wrapper

    def settle(self) -> float:
        """Call until the way is in full use. Return the seconds that this took."""
        started = time.perf_counter()
        self.time()
        changed = time.perf_counter()
        if self.way in (GRAPHED, REWRITTEN):
            # A trial stays open if its entry is never called again, so this waits for a time without changes.
            state = self._state()
            while (
                time.perf_counter() - changed < QUIET_SECONDS and changed - started < MOST_SECONDS_TO_SETTLE
            ):
                self.time()
                if state != (state := self._state()):
                    changed = time.perf_counter()
            print(self.way, self.wrapper.stats, self.wrapper.explain(), file=sys.stderr)
        return changed - started

    def _state(self) -> tuple[int, ...]:
        stats = self.wrapper.stats
        return stats.eager, stats.captures, self.wrapper.explain().count("being tried")

    def start(self) -> tuple[float, set[str]]:
        """Return the seconds of start-up, and the digests of the results."""
        start_up = self.start_up if self.way in (EAGER, REDUCED) else self.settle()
        return start_up, self.digests or {self.digest()}

    def digest(self) -> str:
        self.workload.reset()
        self._seed(1)
        return digest_of(self.workload.call() for _ in range(self.row.calls))

    def time(self) -> float:
        """Return the seconds for a call."""
        self.workload.reset()
        if self.row.calls > 1:  # After a reset, an optimiser's first step has to make its state.
            self.workload.call()
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(self.row.calls):
            self.workload.call().ravel()[0].item()
        return (time.perf_counter() - started) / self.row.calls


def measure(row: str, cells: dict[str, Remote]) -> None:
    print(row, file=sys.stderr)
    started = {way: cell.ask("start") for way, cell in cells.items()}
    found = interleaved({way: partial(cell.ask, "time") for way, cell in cells.items()}, ROWS[row].rounds, 0)
    for way, (start_up, digests) in started.items():
        bits = bits_verdict(min(digests), started[EAGER][1])
        report(name=row, way=way, seconds=found[way], start_up=start_up, bits=bits)


def main(folder: str) -> None:
    cells: dict[str, dict[str, Remote]] = {}
    for row in (each for each in ROWS if each.startswith(tuple(sys.argv[1:] or [""]))):
        shared = new_process()
        cells[row] = {
            way: Remote(new_process() if way == REDUCED else shared, Cell, row, way, folder)
            for way in ROWS[row].ways
        }
    wait([cell.made for ways in cells.values() for cell in ways.values()])
    failed = []
    for row, ways in cells.items():
        errors = {way: error for way, each in ways.items() if (error := each.made.exception())}
        failed += [f"{row}, {way}: {error!r}" for way, error in errors.items()]
        try:
            measure(row, {way: each for way, each in ways.items() if way not in errors})
        except Exception as error:
            failed.append(f"{row}: {error!r}")
    end_processes()
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as caches:
        main(caches)
