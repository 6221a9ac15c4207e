"""What compiled code does for a call without a profile event: addresses, calls of builtins, and modes."""

import collections
import ctypes.util
import io
import operator
import os
import platform
import queue
import sqlite3
import sys
import threading
import types
import warnings
from functools import partial

import numpy as np
import pytest
from changes import Cases, Plain, assert_replays_on_both_sides, assert_runs_eagerly_and_says_so
from kernels import Vector, add
from support import against_eager, replays

import cuda_graphkit as gk

modes, outside = Cases(), Cases()
ALIKE = {
    "objects": Plain,
    "lists": list,
    "namespaces": types.SimpleNamespace,
    "host arrays": partial(np.ones, 2),
    "functions": lambda: lambda: 1,
    "tuples": lambda: tuple([1, 2]),
    "strings": lambda: " ".join("ab"),
}
KEYS = {
    "id": id,
    "hash": hash,
    "a tuple's hash": lambda value: hash((value,)),
    "text": lambda value: f"{value}",
    "address": lambda array: array.ctypes.data,
}


@pytest.mark.parametrize(
    ("kind", "key"),
    [(kind, "id") for kind in ALIKE]
    + [(kind, key) for kind in ("objects", "functions") for key in ("hash", "a tuple's hash", "text")]
    + [("host arrays", "address")],
)
def test_objects_that_are_alike_differ_to_a_call_that_sees_their_addresses(stream, kind, key):
    def make(patch):
        first, second, key_of = ALIKE[kind](), ALIKE[kind](), KEYS[key]
        current, gains = [first], {key_of(first): 1, key_of(second): 5}
        return lambda: gains[key_of(current[0])], lambda: (current.__setitem__(0, second), first)

    assert_replays_on_both_sides(make, stream)


def one_or_two(function, *args):
    def read():
        try:
            function(*args)
        except Exception:
            return 2
        return 1

    return read


@modes
def numpy_error_mode(patch):
    return one_or_two(operator.truediv, 1, np.float64(0)), partial(np.seterr, divide="raise")


def filter_after(action):
    np.seterr(divide="warn")
    warnings.simplefilter(action, RuntimeWarning)
    (read := one_or_two(operator.truediv, 1, np.float64(0)))()
    return read, partial(warnings.simplefilter, "error", RuntimeWarning)


@modes
def filter_for_a_compiled_warning_that_was_ignored(patch):
    return filter_after("ignore")


@modes
def filter_for_a_compiled_warning_that_was_shown_once(patch):
    return filter_after("default")


@modes
def limit_on_digits(patch):
    return one_or_two(str, 10**700), partial(sys.set_int_max_str_digits, 640)


@pytest.mark.parametrize("name", modes)
def test_a_change_of_mode_is_noticed(stream, name):
    def make(patch):
        sys.set_int_max_str_digits(digits)
        return modes[name](patch)

    digits = sys.get_int_max_str_digits()
    try:
        with warnings.catch_warnings(record=True):
            assert_replays_on_both_sides(make, stream)
    finally:
        sys.set_int_max_str_digits(digits)


def test_the_processors_rounding_mode(stream):
    def make(patch):
        round_to(0)
        return lambda: 1 + (1.0 + small > 1.0), partial(round_to, upward)

    round_to, small = ctypes.CDLL(ctypes.util.find_library("m")).fesetround, 1e-30
    upward = {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]
    try:
        assert_replays_on_both_sides(make, stream)
    finally:
        round_to(0)


LINES = "a\n" * 5 + "abc\n" * 9


@outside
def builtin_under_map(path):
    return lambda: len(next(map(os.listdir, [path.parent]))), path.unlink


@outside
def builtin_as_a_factory(path):
    return lambda: len(collections.defaultdict(partial(os.listdir, path.parent))[0]), path.unlink


@outside
def file_that_numpy_opens(path):
    return lambda name=str(path): len(np.fromfile(name, np.uint8)), partial(path.write_text, "a")


@outside
def raw_file(path):
    return lambda name=str(path): len([*io.FileIO(name)]), partial(path.write_text, "a")


@outside
def lines_of_a_held_file(path):
    file = io.TextIOWrapper(io.BytesIO(LINES.encode()))
    return lambda: len(next(file)), int


@outside
def rows_of_a_held_cursor(path):
    cursor = sqlite3.connect(":memory:").execute("values " + ", ".join(f"({row})" for row in range(1, 12)))
    return lambda: next(cursor)[0], int


@outside
def method_under_iter(path):
    file = io.StringIO(LINES)
    return lambda: len(next(iter(file.readline, ""))), int


@outside
def held_method_under_iter(path):
    read = io.StringIO(LINES).readline
    return lambda: len(next(iter(read, ""))), int


@outside
def method_inside_a_held_iterator(path):
    waiting = queue.SimpleQueue()
    for line in LINES.split():
        waiting.put(line)
    lines = iter(waiting.get, None)
    return lambda: len(next(lines)), int


@outside
def unbound_method_under_map(path):
    file = io.StringIO(LINES)
    return lambda: len(next(map(io.StringIO.readline, [file]))), int


@outside
def text_of_a_lock(path):
    lock = threading.Lock()
    return lambda: repr(lock).index(" "), lock.acquire


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", outside)
def test_what_reaches_outside_runs_eagerly_and_says_so(stream, tmp_path, name):
    def make(patch):
        (path := tmp_path / "lines").write_text(LINES)
        return outside[name](path)

    assert_runs_eagerly_and_says_so(make, stream)


def test_errors_that_numpy_prints_are_printed_at_every_call(stream, capfd):
    def program(wrap):
        x, zero = Vector([0]), np.float64(0)
        step = wrap(lambda: (1 / zero, add(x, 1, stream))[1])
        with np.errstate(divide="print"):
            return [(step(), "".join(capfd.readouterr()).count("divide by zero")) for _ in range(6)]

    cached, texts = against_eager(program, stream=stream)
    assert replays(cached) == 0 and "NumPy prints its errors" in texts[0]


def test_numpy_reading_the_clock(stream):
    x = Vector([0])
    cached = gk.graphed(lambda: add(x, int(np.datetime64("now").astype(int)) % 60, stream), stream=stream)
    with pytest.warns(gk.EagerFallbackWarning, match="reads the clock"):
        for _ in range(6):
            cached()
    assert replays(cached) == 0


def test_a_builtin_that_is_held_and_not_called_does_no_harm(stream):
    def program(wrap):
        x, log, is_verbose = Vector([0]), partial(print, "step"), False
        step = wrap(lambda: (is_verbose and log(), add(x, 1, stream))[1])
        return [(step(), x.read()) for _ in range(6)]

    assert replays(against_eager(program, stream=stream)[0]) == 4
