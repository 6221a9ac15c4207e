"""Compiled code that we do not know replays if it launches kernels, and otherwise runs once in every call."""

import contextlib
import ctypes
import functools
import importlib
import subprocess
import sysconfig
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from changes import Plain
from cuda.bindings import driver
from kernels import Vector, add, checked, scale
from support import against_eager, beside, filled, first, replays, until_replayed

import cuda_graphkit as gk

CALLS = range(8)


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    folder, options = (
        tmp_path_factory.mktemp("extension"),
        ["-shared", "-fPIC", "-I", sysconfig.get_path("include")],
    )
    subprocess.run(
        ["cc", *options, "-o", folder / "extension.so", Path(__file__).with_name("extension.c")], check=True
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return importlib.import_module("extension")


def reset(module):
    module.use_driver(int(driver.cuGetProcAddress(b"cuMemsetD32Async", 10000, 1)[1]))
    return module


@pytest.fixture
def extension(device, module):
    return reset(module)


DRAWS = {
    "a function": lambda ext: ext.draw,
    "a function without a module": lambda ext: ext.unowned_draw,
    "a partial": lambda ext: partial(ext.draw),
    "a bound method": lambda ext: ext.Reader().draw,
    "a method": lambda ext: partial(lambda reader: reader.draw(), ext.Reader()),
    "an instance": lambda ext: ext.Reader(),
    "ctypes": lambda ext: ctypes.CDLL(ext.__file__).draw_for_ctypes,
}


@pytest.mark.parametrize("synchronises", [False, True])
@pytest.mark.parametrize("way", DRAWS)
def test_code_that_launches_nothing_runs_once_in_every_call(stream, extension, way, synchronises):
    def program(wrap):
        draw, x = DRAWS[way](reset(extension)), Vector([1])

        @wrap
        def step():
            scale(x, x, 2, stream)
            add(x, draw(), stream)
            if synchronises:
                stream.sync()

        return [step() or x.read() for _ in CALLS]

    cached, warned = against_eager(program, stream=stream)
    assert replays(cached) == 0 and "adds nothing to the graph" in warned[0]


def test_it_runs_once_among_arrays_that_move(stream, extension):
    def program(wrap):
        def step(x):
            extension.fill(int(x.handle), 1, int(stream.handle))
            extension.fill(int(x.handle), extension.draw(), int(stream.handle))

        reset(extension)
        step, inputs = wrap(step, copy_inputs="x"), [filled(stream, 0) for _ in CALLS]
        return [step(x) or first(x) for x in inputs]

    assert replays(against_eager(program, stream=stream)[0]) == 0


def test_buckets_do_not_run_it_twice_for_a_comparison(stream, extension):
    def program(wrap):
        reset(extension)
        step = wrap(lambda x: x + extension.draw(), buckets={"axes": "n", "n": [8]})
        return [step(np.ones(size)).tolist() for size in (5, 3, 3, 3, 2)]

    against_eager(program, stream=stream)


def test_buckets_pad_once_it_has_been_seen_to_launch(stream, extension):
    out, handle = Vector([0]), int(stream.handle)
    cached = gk.graphed(
        lambda x: extension.fill(out.address, 7, handle), stream=stream, buckets={"axes": "n", "n": [8]}
    )
    cached.capture_buckets(np.ones(2))
    before = replays(cached)
    for size in (4, 5, 7):
        cached(np.ones(size))
    assert replays(cached) - before == 3


def test_it_can_be_ignored(stream, extension):
    x = Vector([0])
    cached = gk.graphed(lambda: add(x, extension.draw() > 0, stream), stream=stream, ignore=[extension.draw])
    assert len(until_replayed(cached, cached)) == 3 and x.read() == [3]


@pytest.mark.parametrize("neighbour", [None, "idle"])
@pytest.mark.parametrize("is_root", [False, True])
def test_code_that_launches_replays(stream, extension, is_root, neighbour):
    x, handle = Vector([0]), int(stream.handle)
    cached = gk.graphed(extension.fill if is_root else lambda *args: extension.fill(*args), stream=stream)
    with beside(neighbour):
        seen = [(x.write([0]), cached(x.address, 7, handle), x.read())[2] for _ in CALLS]
    assert seen == [[7]] * 8 and replays(cached) == 6


def test_beside_a_busy_thread_it_replays_with_the_guard_off(stream, extension):
    x, handle = Vector([0]), int(stream.handle)
    careful, trusting = (
        gk.graphed(lambda: extension.fill(x.address, 7, handle), stream=stream, guard=each)
        for each in (None, False)
    )
    with beside("busy"), pytest.warns(gk.EagerFallbackWarning, match="guard=False"):
        seen = [(x.write([0]), each(), x.read())[2] for _ in CALLS for each in (careful, trusting)]
    assert seen == [[7]] * 16 and (replays(careful), replays(trusting)) == (0, 6)


def fill_by_bindings(extension, address, value, stream):
    checked(
        driver.cuMemsetD32Async(address, ctypes.c_uint.from_buffer(ctypes.c_float(value)).value, 1, stream)
    )


def fill_and_catch(*args):
    with contextlib.suppress(Exception):
        fill_by_bindings(*args)


FILLS = {
    "extension": lambda ext, *args: ext.fill(*args),
    "bindings": fill_by_bindings,
    "caught": fill_and_catch,
}


@pytest.mark.parametrize("neighbour", [None, "idle", "busy"])
@pytest.mark.parametrize("target", ["default", "bare handle"])
@pytest.mark.parametrize("way", FILLS)
def test_work_on_another_stream_runs_in_every_call(device, stream, extension, way, target, neighbour):
    other = device.create_stream()
    handle = 0 if target == "default" else int(other.handle)

    def program(wrap):
        x, y = Vector([0]), Vector([0])
        step = wrap(lambda: (add(x, 1, stream), FILLS[way](extension, y.address, 7, handle))[0])
        with beside(neighbour):
            return [(y.write([0]), step(), x.read(), y.read()) for _ in CALLS]

    cached, warned = against_eager(program, stream=stream)
    assert replays(cached) == 0 and warned


ROUTES = {
    "a variable": lambda value: lambda fill: fill(value),
    "a function": lambda value: partial(lambda get, fill: fill(get()), lambda: value),
    "a table": lambda value: partial(lambda table, fill: fill(table.get(0)), {0: value}),
    "a memo": lambda value: partial(lambda get, fill: fill(get()), functools.lru_cache(lambda: value)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_all_attributes_count_of_what_it_is_given(stream, extension, route):
    x, options = Vector([0]), Plain()
    give = ROUTES[route](options)
    cached = gk.graphed(
        lambda: give(lambda each: extension.fill_with_total(x.address, each, int(stream.handle))),
        stream=stream,
    )
    for value in (1, 5):
        vars(options)["".join(["un", "named"])] = value
        assert set(until_replayed(cached, lambda: (cached(), x.read()[0])[1])) == {value}
