"""State that lies behind the compiled objects of Python and NumPy, or in a library's namespace."""

import contextvars
import copy
import dataclasses
import datetime
import functools
import inspect
import itertools
import math
import operator
import os
import re
import struct
import threading
import types
import typing
from functools import partial
from xml.etree import ElementTree

import cuda.core
import numpy as np
import pytest
from changes import Cases, assert_replays_on_both_sides, assert_runs_eagerly_and_says_so
from kernels import Vector, add
from support import against_eager, replays

state, unseen = Cases(), Cases()  # no guard can read the second kind
GAIN = 1


def raising_gain(holder):
    return partial(setattr, holder, "gain", 5)


def new_class():
    return type("Plain", (), {"gain": 1})


@state
def zone_of_a_time(patch):
    class Zone(datetime.tzinfo):
        gain = 1

        def utcoffset(self, _):
            return datetime.timedelta(seconds=self.gain)

    times = (datetime.datetime(2020, 1, 1, tzinfo=(zone := Zone())),)
    return lambda: times[0].utcoffset().seconds, raising_gain(zone)


@state
def class_in_an_alias(patch):
    alias = list[cls := new_class()]
    return lambda: alias.__args__[0].gain, raising_gain(cls)


@state
def class_in_a_union(patch):
    union = (cls := new_class()) | None
    return lambda: typing.get_args(union)[0].gain, raising_gain(cls)


@state
def class_behind_super(patch):
    child = type("Child", (base := new_class(),), {})
    parent = super(child, child())
    return lambda: parent.gain, raising_gain(base)


@state
def module_of_a_class(patch):
    cls = new_class()
    return lambda: len(repr(cls)), partial(setattr, cls, "__module__", "a")


@state
def object_whose_class_names_no_module(patch):
    value = type("Plain", (), {"gain": 1, "__module__": None})()  # older Cython's function type is like it
    return lambda: value.gain, raising_gain(value)


@state
def hints_of_a_function(patch):
    def other(first: int):
        pass

    return lambda: len(typing.get_type_hints(other)), partial(other.__annotations__.update, second=int)


@state
def default_of_a_field(patch):
    cls = dataclasses.make_dataclass("Config", [("gain", int, 1)])
    return lambda: dataclasses.fields(cls)[0].default, partial(
        setattr, dataclasses.fields(cls)[0], "default", 5
    )


@state
def default_in_the_table_of_fields(patch):
    cls = dataclasses.make_dataclass("Config", [("gain", int, 1)])
    read = lambda: cls.__dataclass_fields__["gain"].default  # noqa: E731
    return read, partial(setattr, dataclasses.fields(cls)[0], "default", 5)


@state
def object_in_a_sort_key(patch):
    key = functools.cmp_to_key(min)(value := new_class()())
    return lambda: key.obj.gain, raising_gain(value)


@state
def object_in_a_token(patch):
    (variable := contextvars.ContextVar("variable")).set(value := new_class()())
    token = variable.set(None)
    return lambda: token.old_value.gain, raising_gain(value)


@state
def variable_of_another_context(patch):
    variable, context = contextvars.ContextVar("variable"), contextvars.Context()
    context.run(variable.set, 1)
    return lambda: context[variable], partial(context.run, variable.set, 5)


@state
def variable_in_a_copy_of_the_context(patch):
    def read():
        return next(value for each, value in contextvars.copy_context().items() if id(each) == wanted)

    (variable := contextvars.ContextVar("variable")).set(1)
    wanted = id(variable)
    return read, partial(variable.set, 5)


@state
def variable_in_a_copy_that_is_also_run(patch):
    def read():
        (context := contextvars.copy_context()).run(int)
        return next(value for each, value in context.items() if id(each) == wanted)

    (variable := contextvars.ContextVar("variable")).set(1)
    wanted = id(variable)
    return read, partial(variable.set, 5)


@state
def format_of_a_struct(patch):
    layout = struct.Struct("i")
    return lambda: layout.size, partial(layout.__init__, "q")


@state
def children_of_an_element(patch):
    element = ElementTree.Element("a")
    return lambda: 1 + len(element), partial(element.append, ElementTree.Element("b"))


@state
def text_of_a_match(patch):
    found = re.match(b".", text := bytearray(b"1"))
    return lambda: int(found[0]), partial(operator.setitem, text, 0, ord("5"))


@state
def what_an_iterator_has_left(patch):
    items = iter([1, 2, 3])
    return lambda: operator.length_hint(items), partial(next, items)


@state
def copy_of_an_iterator(patch):
    items = iter([1, 2, 3])
    return lambda: next(copy.copy(items)), partial(next, items)


@state
def text_of_a_counter(patch):
    counter = itertools.count(9)
    return lambda: len(repr(counter)), partial(next, counter)


@state
def names_in_a_dtype(patch):
    dtype = np.dtype([("a", "i4")])
    return lambda: len(dtype.names[0]), partial(setattr, dtype, "names", ("abc",))


@state
def whether_an_array_can_be_written(patch):
    array = np.zeros(1)
    return lambda: 1 + array.flags.writeable, partial(array.setflags, write=False)


@state
def array_behind_a_view(patch):
    view = (array := np.ones(4))[:1]
    return lambda: float(view.base[3]), partial(operator.setitem, array, 3, 5)


@state
def array_behind_its_flat_iterator(patch):
    flat = (array := np.ones(2)).flat
    return lambda: float(flat[0]), partial(array.fill, 5)


@state
def setting_that_numpys_own_code_reads(patch):
    return lambda: len(str(np.array([1 / 3]))), partial(np.set_printoptions, precision=3)


@state
def entry_among_a_standard_modules_variables(patch):
    return lambda: int(vars(math)["PI".lower()]), partial(patch.setattr, math, "pi", 9)


@state
def new_entry_in_a_librarys_dict(patch):
    return lambda: np.__dict__.get("gain".upper(), 1), partial(patch.setattr, np, "GAIN", 5, raising=False)


@state
def table_that_was_put_into_numpy(patch):
    patch.setattr(np, "gains", {"a": 1}, raising=False)
    return lambda: np.gains["a"], partial(np.gains.update, a=5)


@state
def object_that_was_put_into_an_array_library(patch):
    patch.setattr(cuda.core, "options", types.SimpleNamespace(gain=1), raising=False)
    return lambda: cuda.core.options.gain, raising_gain(cuda.core.options)


@state
def argument_of_a_methodcaller(patch):
    call = operator.methodcaller("gain_of", value := new_class()())
    reader = types.SimpleNamespace(gain_of=lambda each: each.gain)
    return lambda: call(reader), raising_gain(value)


@state
def bound_of_a_type_variable(patch):
    variable = typing.TypeVar("variable", bound=(cls := new_class()))
    return lambda: variable.__bound__.gain, raising_gain(cls)


@state
def class_of_a_bound_builtin(patch):
    make = (cls := type("Table", (dict,), {"gain": 1})).fromkeys
    return lambda: make([]).gain, raising_gain(cls)


@state
def class_of_a_slot(patch):
    slot = (cls := type("Slotted", (), {"gain": 1, "__slots__": ("only",)})).only
    return lambda: slot.__objclass__.gain, raising_gain(cls)


@state
def class_of_a_number_without_attributes(patch):
    number = type("Phase", (complex,), {"gain": 1, "__slots__": ()})(1)
    return lambda: number.gain, raising_gain(type(number))


@state
def buffer_behind_a_memoryview(patch):
    view = memoryview(data := bytearray([1, 1]))[:1]
    return lambda: view.obj[1], partial(operator.setitem, data, 1, 5)


@state
def metadata_of_a_dtype(patch):
    dtype = np.dtype("f4", metadata={"owner": (value := new_class()())})
    return lambda: dtype.metadata["owner"].gain, raising_gain(value)


@state
def children_of_a_seed(patch):
    seed = np.random.SeedSequence(1)
    return lambda: 1 + seed.n_children_spawned, partial(seed.spawn, 1)


@state
def traceback_of_an_exception(patch):
    def change():
        with pytest.raises(ValueError):
            raise error

    error = ValueError()
    return lambda: 1 + (error.__traceback__ is None), change


def entering(value):
    with value as entered:
        return entered


SPECIAL_METHODS = {
    "__enter__": (entering, int),
    "__next__": (next, int),
    "__divmod__": (lambda value: divmod(value, 1), int),
    "__reversed__": (reversed, int),
    "__new__": (lambda value: type(value)(), int),
    "__fspath__": (lambda value: len(os.fspath(value)), lambda count: "a" * count),
    "__array__": (lambda value: len(np.asarray(value)), np.ones),
    "keys": (lambda value: len({**value}), range),
}


def replacing_a_special_method(name, patch):
    use, make = SPECIAL_METHODS[name]
    others = {"__exit__": lambda *_: None, "__getitem__": lambda *_: 0}
    value = object.__new__(type("Special", (), {**others, name: lambda *_, **__: make(1)}))
    return lambda: use(value), partial(setattr, type(value), name, lambda *_, **__: make(5))


state.update({name: partial(replacing_a_special_method, name) for name in SPECIAL_METHODS})


@unseen
def owner_of_a_lock(patch):
    lock = threading.RLock()
    return lambda: 1 + lock._is_owned(), lock.acquire


@unseen
def global_of_a_frame(patch):
    return lambda: inspect.currentframe().f_globals["GAIN"], partial(patch.setitem, globals(), "GAIN", 5)


@unseen
def variable_of_a_generator(patch):
    next(items := (each for each in (1, 5)))
    return lambda: inspect.getgeneratorlocals(items)["each"], partial(next, items)


@pytest.mark.parametrize("name", state)
def test_a_change_is_noticed_and_the_call_replays_on_both_sides(stream, name):
    assert_replays_on_both_sides(state[name], stream)


@pytest.mark.parametrize("name", unseen)
def test_what_no_guard_can_read_runs_eagerly_and_says_so(stream, name):
    assert_runs_eagerly_and_says_so(unseen[name], stream)


@pytest.mark.parametrize("make", [np.random.SeedSequence, np.random.default_rng])
def test_a_call_that_spawns_generators(stream, make):
    def program(wrap):
        x, parent = Vector([0]), make(0)
        step = wrap(lambda: add(x, int(np.random.default_rng(parent.spawn(1)[0]).integers(99)), stream))
        return [(step(), x.read()) for _ in range(6)]

    assert replays(against_eager(program, stream=stream)[0]) == 0


@pytest.mark.parametrize("change", ["the class of", "flags.writeable"])
def test_a_change_that_no_table_holds(stream, change):
    def program(wrap):
        def write():
            if change == "the class of":
                value.__class__ = other
            else:
                array.setflags(write=False)
            add(x, 1, stream)

        value, other, array, x, seen = (usual := new_class())(), new_class(), np.ones(1), Vector([0]), []
        step = wrap(write)
        for _ in range(6):
            seen.append((step(), type(value) is usual, array.flags.writeable))
            value.__class__, array.flags.writeable = usual, True
        return seen

    assert change in against_eager(program, stream=stream)[1][0]
