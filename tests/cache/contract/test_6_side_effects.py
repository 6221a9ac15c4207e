"""Output, locks, clocks, files and warnings.

Line 6 of the contract: A call is not replayed whole if it prints, sleeps, takes a lock, reads a clock or a
file, or calls compiled code that we do not know and that launches nothing.
"""

import datetime
import gc
import io
import logging
import multiprocessing
import queue
import random
import secrets
import sqlite3
import sys
import threading
import time
import warnings
from functools import partial

import numpy as np
import pytest
from changes import Cases, changing
from kernels import Vector, add
from support import against_eager, replays, until_replayed

import cuda_graphkit as gk

files = Cases()
LINES = "a\n" * 5 + "abc\n" * 9


@files
def file_that_is_opened(path):
    return lambda: len(path.read_text()), partial(path.write_text, "a")


@files
def file_that_numpy_opens(path):
    return lambda name=str(path): len(np.fromfile(name, np.uint8)), partial(path.write_text, "a")


@files
def raw_file(path):
    return lambda name=str(path): len([*io.FileIO(name)]), partial(path.write_text, "a")


@files
def lines_of_a_held_file(path):
    file = io.TextIOWrapper(io.BytesIO(LINES.encode()))
    return lambda: len(next(file)), int


@files
def rows_of_a_held_cursor(path):
    cursor = sqlite3.connect(":memory:").execute("values " + ", ".join(f"({row})" for row in range(1, 12)))
    return lambda: next(cursor)[0], int


@files
def queue_behind_an_iterator(path):
    waiting = queue.SimpleQueue()
    for line in LINES.split():
        waiting.put(line)
    lines = iter(waiting.get, None)
    return lambda: len(next(lines)), int


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", files)
def test_reading_a_file(stream, tmp_path, name):
    def make(patch):
        (path := tmp_path / "lines").write_text(LINES)
        return files[name](path)

    cached, texts = against_eager(partial(changing, make, stream), stream=stream)
    assert replays(cached) == 0 and "reaches outside the call" in texts[0]


def holding(lock):
    def hold():
        with lock:
            pass

    return hold


ACTS = {
    "time": (time.time, "reads the clock"),
    "date": (datetime.datetime.now, "reads the clock"),
    "NumPy's date": (lambda: np.datetime64("now"), "reads the clock"),
    "sleep": (partial(time.sleep, 0), r"`sleep\(\)` reaches outside"),
    "lock": (holding(threading.Lock()), "uses a lock"),
    "reentrant lock": (holding(threading.RLock()), "uses a lock"),
    "condition": (holding(threading.Condition()), "uses a lock"),
    "semaphore": (holding(multiprocessing.Semaphore()), "uses a lock"),
    "state of a lock": (threading.Lock().locked, "uses a lock"),
    "queue": (queue.Queue().qsize, "uses a lock"),
    "event": (threading.Event().clear, "uses a lock"),
    "NumPy's seed from the system": (lambda: np.random.default_rng().random(), "random numbers on the host"),
    "Python's seed from the system": (lambda: random.Random().random(), "random numbers on the host"),
    "secret": (secrets.token_bytes, "random numbers on the host"),
    "collector": (gc.isenabled, "reaches outside"),
    "caller's variables": (lambda: sys._getframe().f_globals, "Pass them as arguments"),
}


@pytest.mark.parametrize("name", ACTS)
def test_the_call_runs_eagerly_and_says_why(stream, name):
    (act, cause), x = ACTS[name], Vector([0])
    cached = gk.graphed(lambda: (act(), add(x, 1, stream))[1], stream=stream)
    with pytest.warns(gk.EagerFallbackWarning, match=cause):
        for _ in range(6):
            cached()
    assert (x.read(), replays(cached)) == ([6], 0)


def test_printing_and_logging_repeat(stream, capsys, caplog):
    x = Vector([0])
    for report in (partial(print, "step"), lambda: logging.getLogger("user").error("step")):
        cached = gk.graphed(lambda report=report: (add(x, 1, stream), report()), stream=stream)
        with pytest.warns(gk.EagerFallbackWarning, match="reaches outside the call"):
            for _ in range(6):
                cached()
    assert (capsys.readouterr().out.count("step"), caplog.messages.count("step")) == (6, 6)


def test_what_is_held_and_not_used_does_no_harm(stream):
    x, log, lock, is_verbose = Vector([0]), partial(print, "step"), threading.Lock(), False
    cached = gk.graphed(
        lambda: (is_verbose and lock.acquire() and log(file=sys.stderr), add(x, 1, stream)), stream=stream
    )
    assert len(until_replayed(cached, cached)) == 3 and x.read() == [3]


def test_errors_that_numpy_prints_are_printed_at_every_call(stream, capfd):
    def program(wrap):
        x, zero = Vector([0]), np.float64(0)
        step = wrap(lambda: (1 / zero, add(x, 1, stream))[1])
        with np.errstate(divide="print"):
            return [(step(), "".join(capfd.readouterr()).count("divide by zero")) for _ in range(6)]

    cached, texts = against_eager(program, stream=stream)
    assert replays(cached) == 0 and "NumPy prints its errors" in texts[0]


WARNERS = {"Python": lambda: warnings.warn("old", RuntimeWarning, 1), "NumPy": lambda: np.float64(1) / 0}


@pytest.mark.parametrize("source", WARNERS)
@pytest.mark.parametrize(("action", "shown"), [("always", 6), ("default", 1), ("ignore", 0)])
def test_each_warning_that_eager_shows_is_shown(stream, source, action, shown):
    x = Vector([0])
    cached = gk.graphed(lambda: (WARNERS[source](), add(x, 1, stream))[1], stream=stream)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action, RuntimeWarning)
        warnings.simplefilter("ignore", gk.EagerFallbackWarning)
        for _ in range(6):
            cached()
    assert (len(caught), x.read(), replays(cached) > 0) == (shown, [6], action != "always")


def test_a_call_that_hides_its_own_warning_replays(stream):
    def step():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.warn("old", stacklevel=1)
        add(x, 1, stream)

    x, cached = Vector([0]), gk.graphed(step, stream=stream)
    assert len(until_replayed(cached, cached)) == 3 and x.read() == [3]


def test_a_call_that_turns_the_collector_off(stream):
    def program(wrap):
        x = Vector([0])
        step = wrap(lambda: (gc.disable(), add(x, 1, stream)))
        return [(step(), gc.isenabled(), gc.enable(), x.read()) for _ in range(6)]

    assert "`disable()`" in against_eager(program, stream=stream)[1][0]
