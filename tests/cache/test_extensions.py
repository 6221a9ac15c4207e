"""Compiled code that takes an object's dict through the C API, which uses no slot of that object's."""

import ctypes
import importlib
import subprocess
import sysconfig
import types
from functools import partial
from pathlib import Path

import pytest
from changes import assert_replays_on_both_sides
from kernels import Vector, add
from support import against_eager, replays

import cuda_graphkit as gk

dict_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def build(name, folder):
    source = Path(__file__).with_name(f"{name}.c")
    options = ["-shared", "-fPIC", "-I", sysconfig.get_path("include")]
    subprocess.run(["cc", *options, "-o", folder / f"{name}.so", source], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return importlib.import_module(name)


@pytest.fixture(scope="module")
def summing(tmp_path_factory):
    return build("summing", tmp_path_factory.mktemp("extension"))


@pytest.fixture(scope="module")
def operating(tmp_path_factory):
    return build("operating", tmp_path_factory.mktemp("extension"))


def apply(functions, get):
    return functions[0](get())


# No code names the object's attribute.
READERS = {
    "a function": lambda ext, get: lambda: ext.total(get()),
    "a tuple of arguments": lambda ext, get: lambda: ext.of_arguments(get()),
    "a dict of keywords": lambda ext, get: lambda: ext.of_arguments(of=get()),
    "a keyword in a vector": lambda ext, get: lambda: ext.of_vector(of=get()),
    "a function in a list": lambda ext, get: partial(apply, [ext.total], get),
    "under map": lambda ext, get: lambda: next(map(ext.total, [get()])),
    "from a table": lambda ext, get: partial(lambda table: ext.total(table.get(0)), {0: get()}),
    "a callback": lambda ext, get: lambda: ext.of_result(get),
    "a callback that has run before": lambda ext, get: lambda: get() and ext.of_result(get),
    "a constructor": lambda ext, get: lambda: ext.Adder(get()),
    "an instance": lambda ext, get: partial(apply, [ext.Adder()], get),
    "a subclass's instance": lambda ext, get: partial(apply, [type("Mine", (ext.Adder,), {})()], get),
    "a method": lambda ext, get: partial(lambda adder: adder.total(get()), ext.Adder()),
    "a bound method": lambda ext, get: partial(apply, [ext.Adder().total], get),
    "a new instance's method": lambda ext, get: lambda: ext.Adder().total(get()),
    "a variable as a subscript": lambda ext, get: partial(
        lambda adder, held: adder[held], ext.Adder(), get()
    ),
    "a result as a subscript": lambda ext, get: partial(lambda adder: adder[get()], ext.Adder()),
    "ctypes": lambda ext, get: lambda: sum(dict_of(get(), None).values()),
}


def assert_all_attributes_count(reader_for, stream):
    """`reader_for(get)` returns a function that gives the result of `get()` to an extension."""

    def make(patch):
        options = types.SimpleNamespace(unnamed=1)
        return reader_for(lambda: options), partial(setattr, options, "unnamed", 2)

    assert_replays_on_both_sides(make, stream)


def assert_another_object_can_count_steps(read, stream):
    def program(wrap):
        x, options, given = Vector([0]), types.SimpleNamespace(gain=2), types.SimpleNamespace(unnamed=1)

        def get():
            return options

        step = wrap(lambda: add(x, read(get, given), stream))
        for options.steps in range(6):
            step()
        return x.read()

    cached, texts = against_eager(program, stream=stream)
    assert texts == [] and replays(cached) == 4


@pytest.mark.parametrize("way", READERS)
def test_all_attributes_count_of_what_it_is_given(stream, summing, way):
    assert_all_attributes_count(partial(READERS[way], summing), stream)


def test_an_object_that_it_is_not_given_can_still_count_steps(stream, summing):
    assert_another_object_can_count_steps(lambda get, given: get().gain * summing.total(given), stream)


def multiply_in_place(ext, get):
    product = ext.Number()
    product *= get()
    return product


def store_item(ext, get):
    ext.Number()[0] = get()
    return ext.last()


def store_indexed(ext, get):
    ext.Sequence()[0] = get()
    return ext.last()


def delete_item(ext, get):
    del ext.Number()[get()]
    return ext.last()


def store_property(ext, get):
    ext.Number().total = get()
    return ext.last()


def store_attribute(ext, get):
    ext.Proxy().anything = get()
    return ext.last()


def store_through_the_wrapper(ext, get):
    ext.Proxy.__setattr__(ext.Proxy(), "anything", get())
    return ext.last()


# Neither operand is in a variable.
OPERATORS = {
    "on the right": lambda ext, get: ext.Number() + get(),
    "on the left": lambda ext, get: get() + ext.Number(),
    "left of one that compares its slot": lambda ext, get: get() - ext.Number(),
    "right of one that compares its slot": lambda ext, get: ext.Number() - get(),
    "in its own callback": lambda ext, get: ext.Number() - (lambda: ext.Number() - get()),
    "a modulus": lambda ext, get: pow(ext.Number(), 1, get()),
    "a comparison": lambda ext, get: ext.Number() < get(),
    "a reflected comparison": lambda ext, get: get() < ext.Number(),
    "a subscript": lambda ext, get: ext.Number()[get()],
    "a concatenation": lambda ext, get: ext.Sequence() + get(),
    "membership": lambda ext, get: 1 + (get() in ext.Sequence()),
    "under sum": lambda ext, get: sum([get()], ext.Number()),
    "a class that is not exported": lambda ext, get: ext.hidden()[get()],
    "a class from a spec": lambda ext, get: ext.Stateless()[get()],
    "a method of a class from a spec": lambda ext, get: ext.Stateless().total(get()),
    "a mixin from a spec": lambda ext, get: type("Mine", (ext.Stateless, dict), {})().total(get()),
    "in place": multiply_in_place,
    "a stored item": store_item,
    "an item stored by index": store_indexed,
    "a deleted item": delete_item,
    "a stored property": store_property,
    "a stored attribute": store_attribute,
    "an attribute stored through the wrapper": store_through_the_wrapper,
}


@pytest.mark.parametrize("way", OPERATORS)
def test_all_attributes_count_of_an_operand(stream, operating, way):
    assert_all_attributes_count(lambda get: partial(OPERATORS[way], operating, get), stream)


OWN_USES = {
    "negation": ("Number", lambda get: -get()),
    "int": ("Number", lambda get: int(get())),
    "truth": ("Number", lambda get: 2 if get() else 1),
    "len": ("Number", lambda get: len(get())),
    "hash": ("Number", lambda get: hash(get())),
    "repr": ("Number", lambda get: int(f"{get()!r}")),
    "next": ("Number", lambda get: next(get())),
    "a property": ("Number", lambda get: get().total),
    "an index": ("Sequence", lambda get: get()[0]),
    "a buffer": ("Sequence", lambda get: len(bytes(get()))),
    "a look-up": ("Proxy", lambda get: get().total),
}


@pytest.mark.parametrize("way", OWN_USES)
def test_all_attributes_count_of_a_subclass_that_the_extension_works_on(stream, operating, way):
    def make(patch):
        base, use = OWN_USES[way]
        held = [type("Mine", (getattr(operating, base),), {})()]
        (table := vars(held[0]))["unnamed"] = 1
        return partial(use, lambda: held[0]), partial(table.update, unnamed=2)

    assert_replays_on_both_sides(make, stream)


def test_all_attributes_count_of_an_object_with_a_compiled_descriptor(stream, operating):
    def make(patch):
        held = [type("Mine", (), {"total": operating.Descriptor()})()]
        held[0].unnamed = 1
        return lambda: held[0].total, partial(setattr, held[0], "unnamed", 2)

    assert_replays_on_both_sides(make, stream)


def test_an_object_that_is_no_operand_can_still_count_steps(stream, operating):
    assert_another_object_can_count_steps(
        lambda get, given: get().gain * (given - operating.Number()), stream
    )


def test_a_watch_leaves_the_slots_as_they_were(stream, operating):
    subtract, subscript, setattro = 36, 5, 69  # from typeslots.h
    slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
        ("PyType_GetSlot", ctypes.pythonapi)
    )
    places = [(operating.Number, subtract), (operating.Number, subscript), (operating.Proxy, setattro)]
    before, made = [slot(*each) for each in places], []

    def subclass():
        made[:] = [(type("Mine", (cls,), {}), which) for cls, which in places]
        return made[0][0]() - types.SimpleNamespace(unnamed=3)

    assert gk.graphed(subclass, stream=stream)() == 3
    assert [slot(*each) for each in places] == before == [slot(*each) for each in made]
