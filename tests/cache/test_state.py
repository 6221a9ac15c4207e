"""Wherever a call reads a value from, a change to it is noticed, and the call replays before and after."""

import abc
import argparse
import collections
import contextvars
import dataclasses
import enum
import functools
import importlib
import os
import sys
import threading
import tracemalloc
import types
import weakref
from functools import partial

import numpy as np
import pytest
from kernels import Vector, add, scale
from support import replays, until_replayed

import cuda_graphkit as gk

PLACES = {}
GAIN = 2


def place(make):
    """`make()` returns a function that reads the value 2, and one that sets it."""
    PLACES[make.__name__] = make
    return make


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
PLACES |= {name: lambda make=make: attribute_of(make()) for name, make in HOLDERS.items()}


@place
def base_class():
    base = subclass(gain=2)
    instance = subclass(base)()
    return lambda: instance.gain, partial(setattr, base, "gain")


@place
def metaclass():
    meta = subclass(abc.ABCMeta, gain=2)
    cls = meta("Holder", (), {})
    return lambda: cls.gain, partial(setattr, meta, "gain")


@place
def instance_that_comes_to_hide_its_class():
    instance = subclass(gain=2)()
    return lambda: instance.gain, partial(setattr, instance, "gain")


@place
def attribute_that_appears():
    instance = subclass()()
    return lambda: getattr(instance, "gain", 2), partial(setattr, instance, "gain")


@place
def another_class():
    instance = subclass(gain=2)()
    return lambda: instance.gain, lambda value: setattr(instance, "__class__", subclass(gain=value))


@place
def another_dict():
    instance = subclass()()
    instance.gain = 2
    return lambda: instance.gain, lambda value: setattr(instance, "__dict__", {"gain": value})


@place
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


@place
def table_behind_getattr():
    table = {"gain": 2}
    instance = subclass(__getattr__=lambda self, name: table[name])()
    return lambda: instance.gain, partial(table.__setitem__, "gain")


@place
def replaced_method():
    instance = subclass(read=lambda self: 2)()
    return lambda: instance.read(), lambda value: setattr(type(instance), "read", lambda self: value)


@place
def replaced_code():
    def read():
        return 2

    return read, lambda value: setattr(read, "__code__", eval(f"lambda: {value}").__code__)


@place
def keyword_default():
    def read(*, gain=2):
        return gain

    return read, partial(read.__kwdefaults__.__setitem__, "gain")


@place
def global_in_a_helper():
    globals()["GAIN"] = 2
    return subclass(__call__=lambda self: GAIN)(), partial(globals().__setitem__, "GAIN")


@place
def context_variable():
    variable = contextvars.ContextVar("gain", default=2)
    return lambda: variable.get(), variable.set


@place
def environment():
    os.environ["TEST_GAIN"] = "2"
    return lambda: int(os.getenv("TEST_GAIN")), lambda value: os.environ.update(TEST_GAIN=str(value))


@place
def weak_reference():
    instance = subclass()()
    instance.gain = 2
    reference = weakref.ref(instance)
    return lambda: reference().gain, partial(setattr, instance, "gain")


@place
def object_from_a_memo():
    shared = functools.lru_cache(maxsize=2)(lambda: types.SimpleNamespace(gain=2))
    return lambda: shared().gain, partial(setattr, shared(), "gain")


@place
def read_only_view():
    table = {"gain": 2}
    view = types.MappingProxyType(table)
    return lambda: view["gain"], partial(table.__setitem__, "gain")


@place
def order_of_a_dict():
    table = collections.OrderedDict.fromkeys([2, 5, 7])
    return lambda: next(iter(table)), lambda value: table.move_to_end(value, last=False)


@place
def member_of_a_set():
    members = {2}
    return lambda: max(members), lambda value: (members.clear(), members.add(value))


@place
def end_of_a_deque():
    recent = collections.deque([2], maxlen=1)
    return lambda: recent[-1], recent.append


@place
def float_in_a_list_whose_address_comes_back():
    items = [float("2")]

    def write(value):
        items[0] = None
        items[0] = float(str(value))

    return lambda: items[0], write


@place
def object_in_a_list_whose_address_comes_back():
    cls, items = subclass(__slots__=("gain",)), [None]

    def write(value):
        items[0] = None
        items[0] = cls()
        items[0].gain = value

    write(2)
    return lambda: items[0].gain, write


@place
def method_under_a_computed_name():
    instance, event = subclass(on_step=lambda _: 2)(), "step"
    return lambda: getattr(instance, f"on_{event}")(), lambda value: setattr(
        type(instance), "on_step", lambda _: value
    )


@place
def global_under_a_computed_name():
    namespace = {"__name__": "settings", "number": 0}
    return eval("lambda: globals().get(f'gain{number}', 2)", namespace), partial(
        namespace.__setitem__, "gain0"
    )


@place
def array_behind_a_view():
    view = (array := np.full(4, 2.0))[:1]
    return lambda: float(view.base[3]), partial(array.__setitem__, 3)


@place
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
PLACES |= {name: partial(special_method, name, *case) for name, case in SPECIAL_METHODS.items()}


def scaled_by(read, stream):
    out, one = Vector([0]), Vector([1])
    return out, gk.graphed(lambda: scale(out, one, read(), stream), stream=stream)


@pytest.mark.parametrize("name", PLACES)
def test_a_change_is_noticed(stream, name):
    read, write = PLACES[name]()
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


def test_one_object_in_two_places_is_not_two_equal_objects(stream):
    x, a, b = Vector([0]), types.SimpleNamespace(), types.SimpleNamespace()
    cached = gk.graphed(lambda first, second: add(x, 1 if first is second else 100, stream), stream=stream)
    for pair in [(a, b)] * 4 + [(a, a)] * 4 + [(a, b), (b, b)]:
        cached(*pair)
    assert x.read() == [505] and replays(cached) >= 5


@pytest.mark.parametrize(
    "make",
    [
        dict.fromkeys,
        list,
        set,
        lambda keys: [{0: 1} for _ in keys[:10_000]],
        lambda keys: [[*keys[:999]] for _ in keys[:999]],
    ],
    ids=["dict", "list", "set", "objects", "nested"],
)
def test_a_large_container_is_refused_without_being_read(stream, make):
    x, rows = Vector([0]), make(range(1_000_000))
    cached = gk.graphed(lambda: add(x, len(rows) > 0, stream), stream=stream)
    tracemalloc.start()
    with pytest.warns(gk.EagerFallbackWarning, match="more data than is worth comparing .* `rows"):
        for _ in range(4):
            cached()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (x.read(), replays(cached)) == ([4], 0) and peak < 4 << 20


def test_no_entry_stays_whose_check_takes_longer_than_the_call(stream):
    x, rows = Vector([0]), [np.zeros(1) for _ in range(1000)]
    cached = gk.graphed(lambda: add(x, len(rows) > 0, stream), stream=stream)
    with pytest.warns(gk.EagerFallbackWarning, match="checking its state takes longer"):
        for _ in range(20):
            cached()
    assert (x.read(), cached.stats.entries) == ([20], 0)
    bypassing = gk.graphed(lambda: add(x, len(rows) > 0, stream), stream=stream)
    assert len(until_replayed(bypassing, lambda: bypassing(generation=1))) == 3


def test_the_guards_can_be_listed_with_their_sources(stream):
    class Model:
        def __init__(self):
            self.x, self.options, self.unused = Vector([0]), {"gains": [2.5]}, 1

        def step(self, times):
            add(self.x, self.options["gains"][0] * times, stream)

    cached = gk.graphed(Model().step, stream=stream)
    until_replayed(cached, lambda: cached(3))
    (guards,) = cached.guards()
    lines = [str(each) for each in guards]
    assert {"ARGUMENTS times: 3", "SEQUENCE_ITEMS self.options['gains'][0]: 2.5"} <= set(lines)
    assert ("ARRAY_MATCH", "self.x") in [each[:2] for each in guards]
    assert not any("unused" in each for each in lines)
