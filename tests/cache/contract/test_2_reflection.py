"""Attributes that no code names, and that are read or changed by reflection.

Line 2 of the contract: Before a replay we check the arguments, and all that the code which ran can reach
from them, its closures and its globals. An object that is reflected on or given to an extension counts in
all its attributes.
"""

import argparse
import contextvars
import copy
import functools
import inspect
import io
import itertools
import json
import math
import operator
import pickle
import threading
import types
from functools import partial

import pytest
from building import load_extension
from changes import Cases, Plain, assert_replays_on_both_sides
from kernels import Vector, add
from support import (
    against_eager,
    replays,
    until_replayed,
)

import cuda_graphkit as gk

NAME = "".join(["un", "named"])  # so that no code object has it
state = Cases()
ROUTES = ["a function", "a property", "an operator", "a dict", "a context variable", "a memo", "nested lists"]


class Holder:
    def __init__(self, value):
        self._value = value

    @property
    def value(self):
        return self._value

    def __neg__(self):
        return self._value


class Options(types.SimpleNamespace):
    def __repr__(self):
        return super().__repr__()


def with_attribute(holder):
    setattr(holder, NAME, 1)
    return holder


def numbers_in(table):
    return sum(each for each in table.values() if type(each) is int)


def by_a_pickler(value):
    pickle.Pickler(file := io.BytesIO()).dump(value)
    return sum(file.getvalue())


def route_through(kind, value):
    """A function that returns `value`. The compiled ones run no Python code."""
    holder, variable, nested = Holder(value), contextvars.ContextVar("variable"), [[[[[value]]]]]
    variable.set(value)
    return {
        "a function": lambda: value,
        "a property": lambda: holder.value,
        "an operator": partial(operator.neg, holder),
        "a dict": partial({1: value}.get, 1),
        "a context variable": variable.get,
        "a memo": functools.lru_cache(lambda: value),
        "nested lists": lambda: nested[0][0][0][0][0],
    }[kind]


TEMPLATE, FETCH, LIST_ALL = f"{{0.{NAME}}}", operator.attrgetter(NAME), partial(vars)


READERS = {
    "vars": lambda get: numbers_in(vars(get())),
    "vars in a partial": lambda get: numbers_in(LIST_ALL(get())),
    "__dict__": lambda get: numbers_in(get().__dict__),
    "getattr": lambda get: getattr(get(), NAME.lower()),
    "getattr under map": lambda get: sum(map(getattr, [get()], [NAME])),
    "object.__getattribute__": lambda get: object.__getattribute__(get(), NAME),
    "attrgetter": lambda get: FETCH(get()),
    "format": lambda get: len(TEMPLATE.format(get())),
    "json": lambda get: len(json.dumps(get(), default=vars)),
    "pickle": lambda get: by_a_pickler(get()),
    "copy": lambda get: numbers_in(vars(copy.copy(get()))),
    "getmembers": lambda get: numbers_in(dict(inspect.getmembers(get()))),
}


USUAL = with_attribute(types.SimpleNamespace())


SHOWERS = {
    "an f-string": lambda get: len(f"{get()!s:>3}"),
    "a container's text": lambda get: len(str({"all": [[[[[get()]]]]]})),
    "an old format": lambda get: len("%s" % get()),  # noqa: UP031
    "equality": lambda get: 1 + (get() == USUAL),
    "a search": lambda get: 1 + [USUAL].count(get()),
}


def case(cls, route, read, patch):
    get = route_through(route, value := with_attribute(cls()))
    return lambda: read(get), partial(setattr, value, NAME, 100)


@pytest.mark.parametrize(
    ("reader", "route"),
    [(each, "a function") for each in READERS] + [("getattr under map", each) for each in ROUTES[1:]],
)
def test_a_change_is_noticed_wherever_the_object_comes_from(stream, reader, route):
    assert_replays_on_both_sides(partial(case, Plain, route, READERS[reader]), stream)


@pytest.mark.parametrize("cls", [types.SimpleNamespace, Options])
@pytest.mark.parametrize("shower", SHOWERS)
def test_a_namespace_that_is_compared_or_printed(stream, shower, cls):
    assert_replays_on_both_sides(partial(case, cls, "a property", SHOWERS[shower]), stream)


HOLDERS = {
    "an object": Plain,
    "a namespace": types.SimpleNamespace,
    "a class": lambda: type("Settings", (), {}),
    "a module": partial(types.ModuleType, "settings"),
    "a function": lambda: lambda: None,
    "a thread-local": threading.local,
}


@pytest.mark.parametrize("reader", ["__dict__", "getattr"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_every_kind_of_holder_in_code_that_python_has_specialised(stream, holder, reader):
    def make(patch):
        read, change = case(HOLDERS[holder], "a function", READERS[reader], patch)
        for _ in range(200):
            read()
        return read, change

    assert_replays_on_both_sides(make, stream)


@state
def attribute_that_dir_would_list(patch):
    get = route_through("a function", value := Plain())
    return lambda: len(dir(get())), partial(with_attribute, value)


@state
def attribute_of_a_class_pattern(patch):
    def read():
        match get():
            case cls(found):
                return found

    cls = type("Matched", (), {"__match_args__": (NAME,)})
    get = route_through("a function", value := with_attribute(cls()))
    return read, partial(setattr, value, NAME, 100)


@state
def attribute_that_is_fetched_from_a_library(patch):
    patch.setattr(math, NAME, 1, raising=False)
    return lambda: FETCH(math), partial(setattr, math, NAME, 100)


@state
def attribute_that_a_new_class_inherits(patch):
    base = with_attribute(type("Base", (), {}))
    return lambda: FETCH(type("Derived", (base,), {})()), partial(setattr, base, NAME, 100)


@state
def object_that_an_endless_iterator_repeats(patch):
    values = itertools.repeat(value := with_attribute(Plain()))
    return lambda: FETCH(next(values)), partial(setattr, value, NAME, 100)


@state
def order_of_attributes(patch):
    def change():
        del options.first
        options.first = 1

    options = types.SimpleNamespace(first=1, second=5)
    return lambda: next(iter(vars(options).values())), change


@pytest.mark.parametrize("name", state)
def test_a_change_is_noticed_and_the_call_replays_on_both_sides(stream, name):
    assert_replays_on_both_sides(state[name], stream)


def test_reading_some_attributes_leaves_the_others_out(stream):
    def program(wrap):
        def step():
            text = "{.mode} {}".format(options, getattr(options, name))  # noqa: UP032
            add(x, len(text) + (options.mode == usual.mode), stream)

        x, usual, name = Vector([0]), types.SimpleNamespace(mode="a"), "".join(["ga", "in"])
        options, step = argparse.Namespace(mode="a", gain=1), wrap(step)
        return [(setattr(options, "epoch", epoch), step(), x.read()) for epoch in range(6)]

    assert replays(against_eager(program, stream=stream)[0]) == 4


WRITERS = {
    "setattr": lambda get: setattr(get(), NAME, 5),
    "setattr under map": lambda get: [*map(setattr, [get()], [NAME], [5])],
    "object.__setattr__": lambda get: object.__setattr__(get(), NAME, 5),
    "delattr": lambda get: delattr(get(), NAME),
    "update": lambda get: vars(get()).update({NAME: 5}),
}


@pytest.mark.parametrize("cls", [Plain, types.SimpleNamespace])
@pytest.mark.parametrize("writer", WRITERS)
def test_stores_are_replayed(stream, writer, cls):
    def program(wrap):
        get, x, seen = route_through("a function", value := cls()), Vector([0]), []
        step = wrap(lambda: (WRITERS[writer](get), add(x, 1, stream))[1])
        # The first calls leave no trace of a store, since they find things as they would put them.
        for before in [
            {"last": 2, "first": 1, NAME: 5},
            {"last": 2, NAME: 1, "first": 1},
            {"first": 1, NAME: 1, "last": 2},
        ]:
            for _ in range(5):
                vars(value).clear()
                vars(value).update(before)
                step()
                seen.append([*vars(value).items()])
        return seen

    assert replays(against_eager(program, stream=stream)[0]) >= 9


def test_a_capture_that_is_undone_restores_the_order(stream):
    def program(wrap):
        def step():
            add(x, next(iter(vars(options).values())), stream)
            del options.first
            options.first = 1

        x, options, step, seen = Vector([0]), types.SimpleNamespace(), wrap(step, check="graph"), []
        for _ in range(4):
            vars(options).clear()
            vars(options).update(first=1, second=5)
            seen.append((step(), x.read(), [*vars(options)]))
        return seen

    against_eager(program, stream=stream)


def test_what_a_reflected_object_holds_counts_only_in_the_attributes_that_are_named(stream):
    model, x = with_attribute(Plain()), Vector([0])
    model.trainer = Holder(None)
    cached = gk.graphed(lambda: add(x, getattr(model, NAME.lower()), stream), stream=stream)
    for model.trainer.steps in range(6):
        cached()
    assert (x.read(), replays(cached)) == ([6], 4)


@pytest.mark.parametrize(("make", "key"), [(Plain, id), (list, id), (Plain, hash)])
def test_objects_that_are_alike_differ_to_a_call_that_takes_their_identities(stream, make, key):
    def case(patch):
        first, second = make(), make()
        current, gains = [first], {key(first): 1, key(second): 5}
        return lambda: gains[key(current[0])], lambda: (current.__setitem__(0, second), first)

    assert_replays_on_both_sides(case, stream)


@pytest.mark.parametrize("route", ["a variable", "a function", "a dict", "a memo"])
def test_all_attributes_count_of_what_an_extension_is_given(stream, route):
    fill, x, options = load_extension().fill_with_total, Vector([0]), Plain()
    if route == "a variable":
        cached = gk.graphed(lambda: fill(x.address, options, int(stream.handle)), stream=stream)
    else:
        get = route_through(route, options)
        cached = gk.graphed(lambda: fill(x.address, get(), int(stream.handle)), stream=stream)
    for value in (1, 5):
        vars(options)[NAME] = value
        assert set(until_replayed(cached, lambda: (cached(), x.read()[0])[1])) == {value}
