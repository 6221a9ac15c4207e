"""Ways in which code under torch.compile reads state. Each gives what reads a number, and what changes it."""

import dataclasses
import operator
import os
import types

SCALE = 1.0
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def setter(holder, name):
    return lambda value: setattr(holder, name, value)


@case
def a_global():
    return lambda: SCALE, lambda value: globals().update(SCALE=value)


@case
def a_helpers_closure():
    scale = 1.0

    def helper():
        return scale

    def change(value):
        nonlocal scale
        scale = value

    return lambda: helper(), change


@case
def a_property_of_a_base_class():
    class Base:
        hidden = 1.0

        @property
        def scale(self):
            return self.hidden

    class Derived(Base):
        pass

    config = Derived()
    return lambda: config.scale, setter(Base, "hidden")


@case
def an_operator_method():
    class Table:
        def __getitem__(self, key):
            return self.hidden

    table = Table()
    return lambda: table[0], setter(table, "hidden")


@case
def a_computed_name():
    config, parts = types.SimpleNamespace(), ["sca", "led"]
    return lambda: getattr(config, "".join(parts)), setter(config, "scaled")


@case
def a_computed_name_of_a_class():
    config, parts = type("Config", (), {"scaled": 1.0}), ["sca", "led"]
    return lambda: getattr(config, "".join(parts)), setter(config, "scaled")


@case
def an_attribute_getter():
    config, get = types.SimpleNamespace(), operator.attrgetter("scaled")
    return lambda: get(config), setter(config, "scaled")


@case
def all_attributes():
    config = dataclasses.make_dataclass("Config", ["scaled"])(1.0)
    return lambda: sum(config.__dict__.values()), setter(config, "scaled")


@case
def all_variables():
    config = dataclasses.make_dataclass("Config", ["scaled"])(1.0)
    return lambda: sum(vars(config).values()), setter(config, "scaled")


@case
def a_default_argument():
    def helper(scale=1.0):
        return scale

    return lambda: helper(), lambda value: setattr(helper, "__defaults__", (value,))


@case
def a_replaced_method():
    holder = type("Holder", (), {})()
    return lambda: holder.get(), lambda value: setattr(type(holder), "get", lambda self: value)


@case
def the_environment():
    return lambda: float(os.environ["SCALE"]), lambda value: os.environ.update(SCALE=str(value))
