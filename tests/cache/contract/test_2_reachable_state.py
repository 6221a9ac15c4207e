"""Changes to every kind of place that a call can read a value from.

Line 2 of the contract: Before a replay we check the arguments, and all that the code which ran can reach
from them, its closures and its globals.
"""

import abc
import argparse
import collections
import contextvars
import ctypes
import dataclasses
import enum
import functools
import importlib
import logging
import os
import sys
import threading
import types
import weakref
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest
from changes import Cases
from kernels import Vector, add, scale
from support import (
    against_eager,
    replays,
    until_replayed,
)

import cuda_graphkit as gk

places = Cases()  # each returns a function that reads the value 2, and one that sets it
GAIN = 2


def attribute_of(holder, read=None):
    holder.gain = 2
    return partial(read or (lambda each: each.gain), holder), partial(setattr, holder, "gain")


def subclass(*bases, **members):
    return type("Holder", bases, members)


HOLDERS = {
    "object": lambda: subclass()(),
    "slots": lambda: subclass(__slots__=("gain",))(),
    "inherited_slots": lambda: subclass(subclass(__slots__=("gain",)), __slots__=("other",))(),
    "class": subclass,
    "module": lambda: types.ModuleType("settings"),
    "function": lambda: lambda: None,
    "namespace": argparse.Namespace,
    "thread_local": threading.local,
    "ordered_dict": collections.OrderedDict,
    "user_dict": collections.UserDict,
    "dataclass_without_that_field": lambda: dataclasses.make_dataclass("Data", ["size"])(1),
    "enum_member": lambda: enum.Enum("Mode", "ON").ON,
    "exception": ValueError,
    "array": lambda: Vector([0]),
    "numpy_subclass": lambda: np.zeros(1).view(subclass(np.ndarray)),
    **{f"{base.__name__}_subclass": subclass(base) for base in (dict, list, tuple, set, int, str, float)},
}


places |= {name: lambda make=make: attribute_of(make()) for name, make in HOLDERS.items()}


@places
def base_class():
    base = subclass(gain=2)
    instance = subclass(base)()
    return lambda: instance.gain, partial(setattr, base, "gain")


@places
def metaclass():
    meta = subclass(abc.ABCMeta, gain=2)
    cls = meta("Holder", (), {})
    return lambda: cls.gain, partial(setattr, meta, "gain")


@places
def instance_that_comes_to_hide_its_class():
    instance = subclass(gain=2)()
    return lambda: instance.gain, partial(setattr, instance, "gain")


@places
def attribute_that_appears():
    instance = subclass()()
    return lambda: getattr(instance, "gain", 2), partial(setattr, instance, "gain")


@places
def another_class():
    instance = subclass(gain=2)()
    return lambda: instance.gain, lambda value: setattr(instance, "__class__", subclass(gain=value))


@places
def another_dict():
    instance = subclass()()
    instance.gain = 2
    return lambda: instance.gain, lambda value: setattr(instance, "__dict__", {"gain": value})


@places
def property_and_super():
    class Base:
        def read(this):
            return this._hidden

    class Derived(Base):
        _hidden = 2

        @property
        def gain(me):
            return super().read()

    instance = Derived()
    return lambda: instance.gain, partial(setattr, instance, "_hidden")


@places
def table_behind_getattr():
    table = {"gain": 2}
    instance = subclass(__getattr__=lambda self, name: table[name])()
    return lambda: instance.gain, partial(table.__setitem__, "gain")


@places
def replaced_method():
    instance = subclass(read=lambda self: 2)()
    return lambda: instance.read(), lambda value: setattr(type(instance), "read", lambda self: value)


@places
def replaced_code():
    def read():
        return 2

    return read, lambda value: setattr(read, "__code__", eval(f"lambda: {value}").__code__)


@places
def keyword_default():
    def read(*, gain=2):
        return gain

    return read, partial(read.__kwdefaults__.__setitem__, "gain")


@places
def global_in_a_helper():
    globals()["GAIN"] = 2
    return subclass(__call__=lambda self: GAIN)(), partial(globals().__setitem__, "GAIN")


@places
def context_variable():
    variable = contextvars.ContextVar("gain", default=2)
    return lambda: variable.get(), variable.set


@places
def environment():
    os.environ["TEST_GAIN"] = "2"
    return lambda: int(os.getenv("TEST_GAIN")), lambda value: os.environ.update(TEST_GAIN=str(value))


@places
def weak_reference():
    instance = subclass()()
    instance.gain = 2
    reference = weakref.ref(instance)
    return lambda: reference().gain, partial(setattr, instance, "gain")


@places
def object_from_a_memo():
    shared = functools.lru_cache(maxsize=2)(lambda: types.SimpleNamespace(gain=2))
    return lambda: shared().gain, partial(setattr, shared(), "gain")


@places
def read_only_view():
    table = {"gain": 2}
    view = types.MappingProxyType(table)
    return lambda: view["gain"], partial(table.__setitem__, "gain")


@places
def order_of_a_dict():
    table = collections.OrderedDict.fromkeys([2, 5, 7])
    return lambda: next(iter(table)), lambda value: table.move_to_end(value, last=False)


@places
def member_of_a_set():
    members = {2}
    return lambda: max(members), lambda value: (members.clear(), members.add(value))


@places
def end_of_a_deque():
    recent = collections.deque([2], maxlen=1)
    return lambda: recent[-1], recent.append


@places
def float_in_a_list_whose_address_comes_back():
    items = [float("2")]

    def write(value):
        items[0] = None
        items[0] = float(str(value))

    return lambda: items[0], write


@places
def object_in_a_list_whose_address_comes_back():
    cls, items = subclass(__slots__=("gain",)), [None]

    def write(value):
        items[0] = None
        items[0] = cls()
        items[0].gain = value

    write(2)
    return lambda: items[0].gain, write


@places
def method_under_a_computed_name():
    instance, event = subclass(on_step=lambda _: 2)(), "step"
    return lambda: getattr(instance, f"on_{event}")(), lambda value: setattr(
        type(instance), "on_step", lambda _: value
    )


@places
def global_under_a_computed_name():
    namespace = {"__name__": "settings", "number": 0}
    return eval("lambda: globals().get(f'gain{number}', 2)", namespace), partial(
        namespace.__setitem__, "gain0"
    )


@places
def array_behind_a_view():
    view = (array := np.full(4, 2.0))[:1]
    return lambda: float(view.base[3]), partial(array.__setitem__, 3)


@places
def array_behind_its_flat_iterator():
    flat = (array := np.full(2, 2.0)).flat
    return lambda: float(flat[0]), array.fill


def special_method(name, use, make):
    def entering(value):
        with value as entered:
            return entered

    instance = subclass(**{"__exit__": lambda *_: None, name: lambda *_, **__: make(2)})()
    read = partial(use or entering, instance)
    return read, lambda value: setattr(type(instance), name, lambda *_, **__: make(value))


SPECIAL_METHODS = {
    "__enter__": (None, int),
    "__next__": (lambda value: next(value), int),
    "__array__": (lambda value: len(np.asarray(value)), np.ones),
}


places |= {name: partial(special_method, name, *case) for name, case in SPECIAL_METHODS.items()}


def scaled_by(read, stream):
    out, one = Vector([0]), Vector([1])
    return out, gk.graphed(lambda: scale(out, one, read(), stream), stream=stream)


@pytest.mark.parametrize("name", places)
def test_a_change_is_noticed(stream, name):
    read, write = places[name]()
    out, cached = scaled_by(read, stream)
    for value in (2, 5, 7, 2):
        if replays(cached):
            write(value)
        for _ in range(2):  # the second replay takes the guards' shortcuts
            assert set(until_replayed(cached, lambda: cached() or out.read()[0])) == {value}


@pytest.mark.parametrize("name", HOLDERS)
def test_two_objects_with_different_state_never_share_a_graph(stream, name):
    out, one, holders = Vector([0]), Vector([1]), [HOLDERS[name]() for _ in range(2)]
    holders[0].gain, holders[1].gain = 2, 5
    cached = gk.graphed(lambda holder: scale(out, one, holder.gain, stream), stream=stream)
    assert [cached(holder) or out.read()[0] for holder in holders * 5] == [2, 5] * 5
    assert replays(cached) >= 4


def test_an_installed_package(stream, tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "installed_gains.py").write_text("GAIN = 2\ndef read():\n    return GAIN\n")
    monkeypatch.syspath_prepend(folder)

    def read():
        import installed_gains

        return installed_gains.read()

    out, cached = scaled_by(read, stream)
    until_replayed(cached, cached)
    importlib.import_module("installed_gains").GAIN = 5
    assert set(until_replayed(cached, lambda: cached() or out.read()[0])) == {5}
    del sys.modules["installed_gains"]


def test_state_that_no_code_names_may_change(stream):
    trainer, x = types.SimpleNamespace(amount=1, epoch=0), Vector([0])
    cached = gk.graphed(lambda: add(x, trainer.amount, stream), stream=stream)
    for trainer.epoch in range(6):
        cached()
    assert (x.read(), replays(cached)) == ([6], 4)


def test_an_operator_that_a_class_gains(stream):
    def program(wrap):
        class Amounts(list):
            pass

        x, amounts = Vector([0]), Amounts([1])
        step = wrap(lambda: add(x, amounts[0], stream))
        for _ in range(2):
            for _ in range(4):
                step()
            Amounts.__getitem__ = lambda self, index: 100
        return x.read()

    cached, _ = against_eager(program, stream=stream)
    assert replays(cached) == 4


def a_pointer():
    pointer = ctypes.pointer(value := ctypes.c_float(1))
    return lambda: pointer[0], partial(setattr, value, "value", 5)


def an_element():
    element = ElementTree.fromstring("<amount>1</amount>")
    return lambda: int(element.text), partial(setattr, element, "text", "5")


def a_loggers_level():
    (parent := logging.getLogger("levels")).setLevel(logging.DEBUG)
    return parent.getChild("child").getEffectiveLevel, partial(parent.setLevel, logging.ERROR)


@pytest.mark.parametrize("state", [a_pointer, an_element, a_loggers_level])
def test_state_behind_the_standard_librarys_objects(stream, state):
    def program(wrap):
        x, (read, change) = Vector([0]), state()
        step = wrap(lambda: add(x, read(), stream))
        return [((change if call == 4 else step)(), x.read()) for call in range(9)]

    cached, _ = against_eager(program, stream=stream)
    assert replays(cached) == 4


def test_state_that_is_kept_by_thread(device, stream):
    x, amounts = Vector([0]), {threading.get_ident(): 1}
    step = gk.graphed(lambda: add(x, amounts.get(threading.get_ident(), 100), stream), stream=stream)

    def work():
        device.set_current()
        for _ in range(4):
            step()

    work()
    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert (x.read(), replays(step)) == ([404], 4)
    assert step.explain() == "another thread made the call"
