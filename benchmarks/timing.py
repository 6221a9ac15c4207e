"""What every benchmark shares: interleaved timing, the comparison of bits, and the report of a row."""

from __future__ import annotations

import gc
import hashlib
import json
import random
import statistics
import timeit
from collections.abc import Callable, Iterable
from typing import Any

from cuda.bindings import driver

BURST = 8
Case = Callable[[], float]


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


def interleaved(cases: dict[str, Case], rounds: int, warm_up: int = 3) -> dict[str, float]:
    """Return each case's median. They take turns in a new order each round, so that drift hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in cases}
    order, shuffler = list(cases), random.Random(0)
    gc.collect()
    for _ in range(warm_up + rounds):
        shuffler.shuffle(order)
        for name in order:
            driver.cuCtxSynchronize()
            samples[name].append(cases[name]())
    return {name: statistics.median(values[warm_up:]) for name, values in samples.items()}


def digest_of(results: Iterable[Any]) -> str:
    """Return a hash of the bits of some PyTorch tensors or CuPy arrays."""
    arrays = (each.get() if hasattr(each, "get") else each.double().cpu().numpy() for each in results)
    return hashlib.sha256(b"".join(each.tobytes() for each in arrays)).hexdigest()


def bits_verdict(found: str, eager: set[str]) -> str:
    """Compare a digest with those of two eager runs."""
    return "same bits" if found in eager else "other bits" if len(eager) == 1 else "eager varies"


def report(**row: object) -> None:
    """Print one row for run.py."""
    print(json.dumps({"row": row}), flush=True)
