"""Settings, patched functions, and modules that code finds by name.

Line 4 of the contract: We check the array libraries' documented settings, modes and hooks, the functions
that you patch, the environment and the stream.
"""

import decimal
import fractions
import importlib
import importlib.util
import json
import logging
import math
import operator
import string
import sys
import threading
import types
import typing
from functools import cache, partial

import cuda.core
import numpy as np
import pytest
from changes import Cases, assert_replays_on_both_sides
from kernels import Vector, add
from support import against_eager, beside, replays, run_python, until_replayed

import cuda_graphkit as gk

state = Cases()


def module_with(gain):
    module = types.ModuleType("a_plugin")
    module.gain, module.__spec__ = gain, importlib.util.spec_from_loader("a_plugin", None)
    return module


def installing(patch):
    return partial(patch.setitem, sys.modules, "a_plugin", module_with(5))


@state
def patched_function(patch):
    return lambda: np.log2(2), partial(patch.setattr, np, "log2", lambda _: 5)


@state
def patched_function_under_a_computed_name(patch):
    return lambda: getattr(np, f"log{2}")(2), partial(patch.setattr, np, "log2", lambda _: 5)


@state
def new_attribute_of_a_library(patch):
    return lambda: getattr(np, f"gain{2}", 1), partial(patch.setattr, np, "gain2", 5, raising=False)


@state
def entry_among_a_librarys_variables(patch):
    return lambda: int(vars(math)["PI".lower()]), partial(patch.setattr, math, "pi", 9)


@state
def patched_method(patch):
    text = string.Template("$a")
    read = lambda: len(text.substitute(a=1))  # noqa: E731
    return read, partial(patch.setattr, string.Template, "substitute", lambda self, a: "abc")


@state
def patched_operator(patch):
    one = fractions.Fraction(1)
    return lambda: int(one + one), partial(patch.setattr, fractions.Fraction, "__add__", lambda *_: 5)


@state
def table_that_was_put_into_numpy(patch):
    patch.setattr(np, "gains", {"a": 1}, raising=False)
    return lambda: np.gains["a"], partial(np.gains.update, a=5)


@state
def object_that_was_put_into_an_array_library(patch):
    patch.setattr(cuda.core, "options", types.SimpleNamespace(gain=1), raising=False)
    return lambda: cuda.core.options.gain, partial(setattr, cuda.core.options, "gain", 5)


@state
def arguments_of_the_program(patch):
    patch.setattr(sys, "argv", ["a"])
    return lambda: len(sys.argv), partial(sys.argv.append, "b")


@state
def error_mode_of_numpy(patch):
    def read():
        try:
            return 1 + (operator.truediv(1, np.float64(0)) < 0)
        except FloatingPointError:
            return 5

    return read, partial(np.seterr, divide="raise")


@state
def decimal_context(patch):
    values = ((decimal.Decimal(100), 3),)
    return lambda: int(values[0][0] / values[0][1]), lambda: decimal.setcontext(decimal.Context(prec=1))


@state
def level_of_a_logger_that_is_looked_up(patch):
    patch.setattr(logging.getLogger("a_plugin"), "level", logging.INFO)
    read = lambda: logging.getLogger("a_plugin").getEffectiveLevel()  # noqa: E731
    return read, partial(logging.getLogger("a_plugin").setLevel, logging.ERROR)


@state
def name_of_the_thread(patch):
    patch.setattr(thread := threading.current_thread(), "name", "a")
    return lambda: len(threading.current_thread().name), partial(setattr, thread, "name", "abc")


@state
def module_that_is_looked_for(patch):
    return lambda: 2 if "a_plugin" in sys.modules else 1, installing(patch)


@state
def module_that_is_got(patch):
    return lambda: getattr(sys.modules.get("a_plugin"), "gain", 1), installing(patch)


@state
def module_that_is_imported_if_it_can_be(patch):
    def read():
        try:
            import a_plugin
        except ImportError:
            return 1
        return a_plugin.gain

    return read, installing(patch)


@state
def module_from_importlib(patch):
    patch.setitem(sys.modules, "a_plugin", module := module_with(1))
    name = "_".join(["a", "plugin"])
    return lambda: importlib.import_module(name).gain, partial(setattr, module, "gain", 5)


@pytest.mark.parametrize("name", state)
def test_a_changed_setting_is_noticed(stream, name):
    assert_replays_on_both_sides(state[name], stream)


def test_a_change_in_a_module_under_a_computed_name_is_noticed():
    """This has a process of its own. With all frameworks imported, sys.modules is too large to compare."""
    done = run_python(
        code="""
        import sys, types
        import cuda_graphkit as gk
        from cuda.core import Device
        from kernels import Vector, add

        Device().set_current()
        x, stream = Vector([0]), Device().create_stream()
        plugin = sys.modules["a_plugin"] = types.ModuleType("a_plugin")
        add(x, 0, stream)
        step = gk.graphed(lambda: add(x, sys.modules["_".join(["a", "plugin"])].gain, stream), stream=stream)
        for plugin.gain in [1] * 5 + [5] * 5:
            step()
        print(x.read(), step.stats.captures, step.stats.checked_replays >= 4)
        """
    )
    assert done.stdout == "[30.0] 2 True\n" and "Warning" not in done.stderr, done.stderr


def test_a_message_is_logged_once_its_level_is_enabled(stream, caplog):
    x = Vector([0])
    cached = gk.graphed(lambda: (logging.debug("step"), add(x, 1, stream)), stream=stream)
    until_replayed(cached, cached)
    with caplog.at_level(logging.DEBUG):
        cached()
    assert caplog.messages.count("step") == 1


def test_a_call_that_leaves_a_setting_changed(stream):
    def program(wrap):
        def step():
            decimal.getcontext().prec += 1
            add(x, 1, stream)

        x, step = Vector([0]), wrap(step)
        with decimal.localcontext() as context:
            return [(step(), context.prec, x.read()) for _ in range(6)]

    assert "it leaves decimal.getcontext() changed" in against_eager(program, stream=stream)[1][0]


def test_what_the_rest_of_the_process_does_causes_no_capture(stream, monkeypatch):
    @cache
    def has_plugin():
        return importlib.util.find_spec("a_plugin")

    def work(name):
        logging.getLogger(name).debug(typing.Optional[typing.Literal[name]])  # noqa: UP045
        is_there = "a_plugin" in sys.modules or sys.modules[__name__] is sys.modules.get("a", None)
        return len(json.loads(json.dumps([name]))) + is_there + bool(has_plugin())

    x = Vector([0])
    cached = gk.graphed(lambda: add(x, work("a"), stream), stream=stream)
    calls = len(until_replayed(cached, cached))
    monkeypatch.setitem(sys.modules, "another_plugin", module_with(1))
    with beside("idle"):
        work("another")
        cached()
    assert (x.read(), replays(cached)) == ([calls + 1], 2)
