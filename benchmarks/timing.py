"""Interleaved timing, and the rows that every benchmark reports."""

from __future__ import annotations

import gc
import json
import random
import statistics
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

from cuda.bindings import driver

BURST = 8
Case = Callable[[], float]


class Measured(NamedTuple):
    median: float
    spread: float = 0  # the interquartile range


def warmed(case: Case) -> Case:
    """Run a burst once untimed. Otherwise its time includes refilling the caches that other cases used."""

    def second_run() -> float:
        case()
        driver.cuCtxSynchronize()
        return case()

    return second_run


def burst(statement: str, names: dict[str, Any], length: int = BURST) -> Case:
    """Host microseconds per statement, written out `length` times so that no loop is timed."""
    timer = timeit.Timer("\n".join([statement] * length), globals=names)
    return warmed(lambda: timer.timeit(1) / length * 1e6)


def end_to_end(call: Callable[[], object], count: int) -> Case:
    """Microseconds per call, until the device has finished."""

    def run() -> None:
        for _ in range(count):
            call()
        driver.cuCtxSynchronize()

    return lambda: timeit.timeit(run, number=1) / count * 1e6


def interleaved(cases: dict[str, Case], rounds: int, warm_up: int = 3) -> dict[str, Measured]:
    """Run the cases in a new order each round, each on an idle device, so that drift hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in cases}
    order, shuffler = list(cases), random.Random(0)
    gc.collect()
    for _ in range(warm_up + rounds):
        shuffler.shuffle(order)
        for name in order:
            driver.cuCtxSynchronize()
            samples[name].append(cases[name]())
    quartiles = {name: statistics.quantiles(values[warm_up:], n=4) for name, values in samples.items()}
    return {name: Measured(middle, high - low) for name, (low, middle, high) in quartiles.items()}


def report(
    table: str,
    name: str,
    value: Measured,
    unit: str,
    against: tuple[str, Measured] | None = None,
    target: str = "",
    **details: object,
) -> None:
    """Print one row for run.py. `target` bounds the ratio, or else the value, as in "<= 1.1"."""
    row = {
        "table": table,
        "name": name,
        "median": value.median,
        "spread": value.spread,
        "unit": unit,
        "target": target,
        **details,
    }
    if against:
        row |= {"against": against[0], "ratio": value.median / against[1].median}
    print(json.dumps(row), flush=True)
