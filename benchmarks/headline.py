"""Whole workloads as users would time them, each in every way that applies.

Each compilation has a process and an empty cache of its own, and they all run side by side.
"""

from __future__ import annotations

import gc
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from typing import Any

import torch
from headline_page import TABLE
from headline_workloads import BY_HAND, COMPILED, EAGER, GRAPHED, OVERLAP, REDUCED, ROWS
from timing import Measured, interleaved, report
from workers import Remote, end_processes, new_process

import cuda_graphkit as gk
from cuda_graphkit.cache.memory import pools

ROUNDS, CALLS_TO_SETTLE = 15, 45
OWN_POOL = {"max_bytes": 1 << 34}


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


def wrapped(way: str, function: Any) -> Any:
    """Of a pair, the first takes the second as `forward`, and only that can be compiled."""
    whole, forward = function if isinstance(function, tuple) else (function, None)
    if way in (REDUCED, COMPILED):
        compiled = torch.compile(forward or whole, mode="reduce-overhead" if way == REDUCED else None)
        whole = partial(whole, forward=compiled) if forward else compiled
    if way in (GRAPHED, OVERLAP, COMPILED):
        return gk.graphed(whole, overlap=way == OVERLAP, **OWN_POOL)
    return by_hand(whole) if way == BY_HAND else whole


def held_bytes(row: str) -> int:
    if row.startswith("CuPy"):
        return sys.modules["cupy"].get_default_memory_pool().total_bytes() + pools.bytes_in_pools()
    return torch.cuda.memory_reserved() + sum(each.arena.size() for each in pools._pools)


class Cell:
    """One workload in one way."""

    def __init__(self, row: str, way: str) -> None:
        self.row, self.way, self.wrappers = row, way, []
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        if way in (EAGER, REDUCED, COMPILED):  # the first in its process, where libraries have yet to load
            ROWS[row].build(partial(wrapped, EAGER)).call()
        self.workload = ROWS[row].build(self._wrap)
        if way in (REDUCED, COMPILED):
            self.start()
            print(f"{row}, {way}: compiled in {self.first_rounds[0]:.0f} s", file=sys.stderr)

    def _wrap(self, function: Any) -> Any:
        self.wrappers.append(wrapped(self.way, function))
        return self.wrappers[-1]

    def start(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        if self.row.startswith("CuPy"):
            sys.modules["cupy"].get_default_memory_pool().free_all_blocks()
        before, calls = held_bytes(self.row), ROWS[self.row].calls
        rounds = 2 if calls == 1 else CALLS_TO_SETTLE // calls if self.way == OVERLAP else 1
        self.first_rounds = [self.time() * calls for _ in range(rounds)]
        self.mebibytes = (held_bytes(self.row) - before) / 2**20

    def time(self) -> float:
        """Seconds for a call."""
        self.workload.reset()
        torch.cuda.synchronize()
        started, calls = time.perf_counter(), ROWS[self.row].calls
        for _ in range(calls):
            self.workload.call()
        return (time.perf_counter() - started) / calls

    def costs(self, seconds: float) -> dict[str, float]:
        if self.way in (GRAPHED, OVERLAP, COMPILED):
            print(self.row, self.way, self.wrappers[0].stats, self.wrappers[0].explain(), file=sys.stderr)
        steady = seconds * ROWS[self.row].calls * len(self.first_rounds)
        return {"start_up": max(sum(self.first_rounds) - steady, 0), "mebibytes": self.mebibytes}


def measure(row: str, cells: dict[str, Remote]) -> None:
    for way in cells.keys() - {REDUCED, COMPILED}:
        cells[way].ask("start")
    cases = {way: lambda cell=cell: cell.ask("time") * 1e6 for way, cell in cells.items()}
    found: dict[str, Measured] = interleaved(cases, ROUNDS, 1)
    for way, cell in cells.items():
        costs = cell.ask("costs", found[way].median / 1e6)
        report(TABLE, row, found[way], "us", (EAGER, found[EAGER]), way=way, **costs)
    if row.startswith("Llama"):
        name = f"{row}, {COMPILED}"
        report("Over torch.compile", name, found[COMPILED], "us", (REDUCED, found[REDUCED]), "<= 0.8")


def main() -> None:
    cells: dict[str, dict[str, Remote]] = {}
    for row in (each for each in ROWS if each.startswith(tuple(sys.argv[1:] or [""]))):
        shared = new_process()
        cells[row] = {
            way: Remote(new_process() if way in (REDUCED, COMPILED) else shared, Cell, row, way)
            for way in ROWS[row].ways
        }
    wait([cell.made for ways in cells.values() for cell in ways.values()])
    failed = []
    for row, ways in cells.items():
        failed += [
            f"{row}, {way}: {each.made.exception()!r}" for way, each in ways.items() if each.made.exception()
        ]
        try:
            measure(row, {way: each for way, each in ways.items() if not each.made.exception()})
        except Exception as error:
            failed.append(f"{row}: {error!r}")
    end_processes()
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
