"""State that the interpreter keeps for itself, and the standard library's settings."""

import abc
import calendar
import collections.abc
import datetime
import decimal
import functools
import importlib
import importlib.util
import inspect
import logging
import multiprocessing
import signal
import sys
import tempfile
import threading
import time
import types
import typing
import warnings
from functools import partial

import numpy as np
import pytest
from changes import Cases, assert_replays_on_both_sides, assert_runs_eagerly_and_says_so
from kernels import Vector, add
from support import against_eager, replays, until_replayed

import cuda_graphkit as gk

state, unseen = Cases(), Cases()  # no guard can read the second kind


def module_with(gain):
    module = types.ModuleType("a_plugin")
    module.gain, module.__spec__ = gain, importlib.util.spec_from_loader("a_plugin", None)
    return module


def installing(patch):
    return partial(patch.setitem, sys.modules, "a_plugin", module_with(5))


def setting_precision():
    decimal.getcontext().prec = 1


@state
def decimal_context_through_the_module(patch):
    return lambda: int(decimal.Decimal(100) / 3), setting_precision


@state
def decimal_context_through_values_alone(patch):
    values = ((decimal.Decimal(100), 3),)
    return lambda: int(values[0][0] / values[0][1]), setting_precision


@state
def decimal_context_through_a_subclass(patch):
    value = type("Price", (decimal.Decimal,), {})(100)
    return lambda: int(value / 3), lambda: decimal.setcontext(decimal.Context(prec=1))


@state
def decimal_context_that_is_held(patch):
    context = decimal.Context()

    def read():
        with decimal.localcontext(context):
            return int(decimal.Decimal(100) / 3)

    return read, lambda: setattr(context, "prec", 1)


@state
def module_that_is_looked_for(patch):
    return lambda: 2 if "a_plugin" in sys.modules else 1, installing(patch)


@state
def module_that_is_looked_for_under_one_of_two_names(patch):
    is_on = True
    return lambda: 2 if ("a_plugin" if is_on else "another") in sys.modules else 1, installing(patch)


@state
def module_that_is_got(patch):
    return lambda: getattr(sys.modules.get("a_plugin"), "gain", 1), installing(patch)


@state
def module_that_a_helper_looks_for(patch):
    def has(table, suffix):
        return f"a_{suffix}" in table

    return lambda: 1 + has(sys.modules, "plugin"), installing(patch)


@state
def module_under_a_computed_name(patch):
    patch.setitem(sys.modules, "a_plugin", module := module_with(1))
    return lambda: sys.modules["_".join(["a", "plugin"])].gain, partial(setattr, module, "gain", 5)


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
def module_that_is_replaced(patch):
    patch.setitem(sys.modules, "a_plugin", module_with(1))

    def read():
        from a_plugin import gain

        return gain

    return read, installing(patch)


@state
def module_from_importlib(patch):
    patch.setitem(sys.modules, "a_plugin", module := module_with(1))
    name = "_".join(["a", "plugin"])
    return lambda: importlib.import_module(name).gain, partial(setattr, module, "gain", 5)


@state
def module_from_the_builtin(patch):
    patch.setitem(sys.modules, "a_plugin", module_with(1))
    return lambda: __import__("a_plugin").gain, installing(patch)


@state
def class_of_a_module(patch):
    module, other = module_with(1), type("Other", (types.ModuleType,), {"scale": 5})
    return lambda: getattr(module, "scale", 1), partial(setattr, module, "__class__", other)


@state
def name_of_a_class(patch):
    cls = type("A", (), {})
    return lambda: len(cls.__name__), partial(setattr, cls, "__name__", "ABC")


@state
def name_of_a_class_in_its_repr(patch):
    value = type("A", (), {})()
    return lambda: len(f"{type(value)}"), partial(setattr, type(value), "__qualname__", "ABC")


@state
def bases_of_a_class(patch):
    one, other = (type("Base", (), {"gain": gain}) for gain in (1, 5))
    value = type("Child", (one,), {})()
    return lambda: value.gain, partial(setattr, type(value), "__bases__", (other,))


@state
def subclasses_of_a_class(patch):
    base, kept = type("Base", (), {}), []
    return lambda: 1 + len(base.__subclasses__()), lambda: kept.append(type("Child", (base,), {}))


@state
def attribute_of_a_subclass(patch):
    base = type("Base", (), {})
    child = type("Child", (base,), {"gain": 1})
    return lambda: base.__subclasses__()[0].gain, partial(setattr, child, "gain", 5)


@state
def conversion_that_a_class_gains(patch):
    value = type("Amount", (float,), {})(1)
    return lambda: int(value), partial(setattr, type(value), "__int__", lambda _: 5)


@state
def name_of_a_function(patch):
    def other():
        pass

    return lambda: len(other.__name__), partial(setattr, other, "__name__", "f")


@state
def default_of_a_function_that_does_not_run(patch):
    def other(gain=1):
        pass

    read = lambda: inspect.signature(other).parameters["gain"].default  # noqa: E731
    return read, partial(setattr, other, "__defaults__", (5,))


@state
def cell_of_a_function_that_does_not_run(patch):
    gain = 1
    other = lambda: gain  # noqa: E731
    return lambda: other.__closure__[0].cell_contents, partial(
        setattr, other.__closure__[0], "cell_contents", 5
    )


@state
def annotations_of_a_function(patch):
    def other(first: int):
        pass

    return lambda: len(other.__annotations__), partial(other.__annotations__.update, second=int)


@state
def method_under_a_computed_name(patch):
    value, event = type("Plain", (), {"on_step": lambda _: 1})(), "step"
    return lambda: getattr(value, f"on_{event}")(), partial(setattr, type(value), "on_step", lambda _: 5)


@state
def method_that_a_class_gains_under_a_computed_name(patch):
    value, event = type("Plain", (), {})(), "step"
    return lambda: 1 + hasattr(value, f"on_{event}"), partial(setattr, type(value), "on_step", lambda _: 5)


@state
def callable_object_under_a_computed_name(patch):
    module, number = module_with(1), 0
    module.layer0 = type("Layer", (), {"__call__": lambda self: self.gain})()
    module.layer0.gain = 1
    return lambda: getattr(module, f"layer{number}")(), partial(setattr, module.layer0, "gain", 5)


@state
def class_under_a_computed_name(patch):
    module, number = module_with(1), 0
    module.Layer0 = type("Layer", (), {"gain": 1})
    return lambda: getattr(module, f"Layer{number}").gain, partial(setattr, module.Layer0, "gain", 5)


@state
def new_global_under_a_computed_name(patch):
    namespace = {"__name__": "settings", "number": 0}
    return eval("lambda: globals().get(f'gain{number}', 1)", namespace), partial(namespace.update, gain0=5)


@state
def field_of_an_exception(patch):
    error = OSError(1, "none")
    return lambda: error.errno, partial(setattr, error, "errno", 5)


@state
def end_of_a_generator(patch):
    items = (each for each in range(3))
    return lambda: 1 + (inspect.getgeneratorstate(items) == inspect.GEN_CLOSED), partial(list, items)


@state
def registration_that_a_pattern_depends_on(patch):
    value = type("Empty", (), {"__len__": lambda _: 0})()

    def read():
        match value:
            case []:
                return 5
        return 1

    return read, partial(collections.abc.Sequence.register, type(value))


@state
def registration_of_an_instances_class(patch):
    abstract, value = abc.ABCMeta("Abstract", (), {}), type("Plain", (), {})()
    return lambda: 1 + isinstance(value, abstract), partial(abstract.register, type(value))


@state
def registration_with_the_standard_library(patch):
    cls = type("Plain", (), {})
    read = lambda: 1 + issubclass(cls, collections.abc.Collection)  # noqa: E731
    return read, partial(collections.abc.Sequence.register, cls)


@state
def registration_with_a_protocol(patch):
    @typing.runtime_checkable
    class HasGain(typing.Protocol):
        gain: int

    value = type("Plain", (), {})()
    return lambda: 1 + isinstance(value, HasGain), partial(HasGain.register, type(value))


@state
def setting_of_the_interpreter(patch):
    return lambda: sys.getrecursionlimit(), lambda: sys.setrecursionlimit(sys.getrecursionlimit() + 1)


@state
def list_of_a_standard_module(patch):
    patch.setattr(sys, "path", list(sys.path))
    system = sys
    return lambda: len(system.path), partial(sys.path.append, "nowhere")


@state
def global_of_a_standard_module(patch):
    patch.setattr(tempfile, "tempdir", "a")
    return lambda: len(tempfile.gettempdir()), partial(setattr, tempfile, "tempdir", "abc")


@state
def object_behind_a_standard_function(patch):
    patch.setattr(calendar.c, "firstweekday", 1)
    return lambda: calendar.firstweekday(), partial(calendar.setfirstweekday, 5)


@state
def logger_that_is_looked_up(patch):
    patch.setattr(logging.getLogger("a_plugin"), "level", logging.INFO)
    read = lambda: logging.getLogger("a_plugin").getEffectiveLevel()  # noqa: E731
    return read, partial(logging.getLogger("a_plugin").setLevel, logging.ERROR)


@state
def handlers_of_a_logger(patch):
    patch.setattr(logger := logging.getLogger("a_plugin"), "handlers", [])
    return lambda: 1 + len(logger.handlers), partial(logger.addHandler, logging.NullHandler())


@state
def time_zone(patch):
    def move_to(zone):
        patch.setenv("TZ", zone)
        time.tzset()

    move_to("UTC")
    return lambda: 1 + datetime.datetime.fromtimestamp(0).hour, partial(move_to, "EST5")


@state
def error_mode_of_numpy(patch):
    def read():
        try:
            return 1 + (np.float64(1) / 0 < 0)
        except FloatingPointError:
            return 5

    return read, partial(np.seterr, divide="raise")


@state
def name_of_the_thread(patch):
    patch.setattr(threading.current_thread(), "name", "a")
    return lambda: len(threading.current_thread().name), partial(
        setattr, threading.current_thread(), "name", "abc"
    )


@state
def setting_of_numpy(patch):
    return lambda: np.get_printoptions()["precision"], partial(np.set_printoptions, precision=3)


@state
def filter_that_turns_a_warning_into_an_error(patch):
    warnings.simplefilter("ignore", BytesWarning)

    def read():
        try:
            warnings.warn("old", BytesWarning, stacklevel=1)
        except BytesWarning:
            return 5
        return 1

    return read, partial(warnings.simplefilter, "error", BytesWarning)


def trying_for(lock, *args, **kwargs):
    def read():
        if not lock.acquire(*args, **kwargs):
            return 5
        lock.release()
        return 1

    def take_elsewhere():
        (thread := threading.Thread(target=lock.acquire)).start()
        thread.join()

    return read, take_elsewhere


@unseen
def lock_that_is_tried(patch):
    return trying_for(threading.Lock(), blocking=False)


@unseen
def reentrant_lock_with_a_timeout(patch):
    return trying_for(threading.RLock(), timeout=0.001)


@unseen
def semaphore_among_processes(patch):
    semaphore = multiprocessing.Semaphore(2)
    return lambda: semaphore.get_value(), semaphore.acquire


@unseen
def handler_of_a_signal(patch):
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    return lambda: 1 + signal.getsignal(signal.SIGUSR1), partial(
        signal.signal, signal.SIGUSR1, signal.SIG_IGN
    )


@unseen
def hits_of_a_memo(patch):
    (memo := functools.cache(abs))(1)
    return lambda: 1 + memo.cache_info().hits, partial(memo, 1)


@unseen
def count_of_references(patch):
    value, holders = object(), []
    return lambda: int(sys.getrefcount(value) > 1000), lambda: holders.extend([value] * 1000)


@pytest.mark.parametrize("name", state)
def test_a_change_is_noticed_and_the_call_replays_on_both_sides(stream, name):
    assert_replays_on_both_sides(state[name], stream)


@pytest.mark.parametrize("name", unseen)
def test_what_no_guard_can_read_runs_eagerly_and_says_so(stream, name):
    assert_runs_eagerly_and_says_so(unseen[name], stream)


def test_a_variable_of_the_caller(stream):
    def program(wrap):
        x = Vector([0])
        step = wrap(lambda: add(x, next(filter(None, map(amount_in, stack(sys._getframe())))), stream))
        for _amount in (1, 1, 1, 1, 5):
            step()
        return x.read()

    def stack(frame):
        return [frame, *stack(frame.f_back)] if frame else []

    def amount_in(frame):
        return frame.f_locals.get("_amount")

    assert "Pass them as arguments" in against_eager(program, stream=stream)[1][0]


def test_a_lock_that_the_call_keeps(stream):
    def program(wrap):
        x, lock = Vector([0]), threading.Lock()
        step = wrap(lambda: (lock.acquire(), add(x, 1, stream)))
        return [(step(), lock.locked(), lock.release(), x.read()) for _ in range(6)]

    assert "keeping a lock" in against_eager(program, stream=stream)[1][0]


def test_a_call_that_changes_the_decimal_context(stream):
    def program(wrap):
        def step():
            decimal.getcontext().prec += 1
            add(x, 1, stream)

        x, step = Vector([0]), wrap(step)
        with decimal.localcontext() as context:
            return [(step(), context.prec, x.read()) for _ in range(6)]

    assert "it changes `decimal.getcontext()`" in against_eager(program, stream=stream)[1][0]


def test_other_imports_and_registrations_cause_no_capture(stream, monkeypatch):
    def step():
        is_there = "a_plugin" in sys.modules or sys.modules[__name__] is sys.modules.get("a", None)
        add(x, 1 + is_there + isinstance(x, collections.abc.Sequence), stream)

    x, cached = Vector([0]), gk.graphed(step, stream=stream)
    until_replayed(cached, cached)
    monkeypatch.setitem(sys.modules, "another_plugin", module_with(1))
    collections.abc.Sequence.register(type("Other", (), {}))
    cached()
    assert (x.read(), replays(cached)) == ([4], 2)
