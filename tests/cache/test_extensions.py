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

dict_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


@pytest.fixture(scope="module")
def summing(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("extension"), Path(__file__).with_name("summing.c")
    options = ["-shared", "-fPIC", "-I", sysconfig.get_path("include")]
    subprocess.run(["cc", *options, "-o", folder / "summing.so", source], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return importlib.import_module("summing")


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
    "ctypes": lambda ext, get: lambda: sum(dict_of(get(), None).values()),
}


@pytest.mark.parametrize("way", READERS)
def test_all_attributes_count_of_what_it_is_given(stream, summing, way):
    def make(patch):
        options = types.SimpleNamespace(unnamed=1)
        return READERS[way](summing, lambda: options), partial(setattr, options, "unnamed", 2)

    assert_replays_on_both_sides(make, stream)


def test_an_object_that_it_is_not_given_can_still_count_steps(stream, summing):
    def program(wrap):
        x, options, given = Vector([0]), types.SimpleNamespace(gain=2), types.SimpleNamespace(unnamed=1)

        def get():
            return options

        step = wrap(lambda: add(x, get().gain * summing.total(given), stream))
        for options.steps in range(6):
            step()
        return x.read()

    cached, texts = against_eager(program, stream=stream)
    assert texts == [] and replays(cached) == 4
