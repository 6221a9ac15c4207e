"""Decides, once per type, how its instances are compared."""

from __future__ import annotations

import _random
import collections
import contextvars
import functools
import gc
import inspect
import itertools
import logging
import operator
import pickle
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit.cache.state import accessors
from cuda_graphkit.cache.state._arrays import ArrayReader, describe_buffer
from cuda_graphkit.cache.state._layouts import (
    has_buffer,
    is_compiled_class,
    native_base,
    struct_bytes,
    viewed,
)
from cuda_graphkit.cache.state.accessors import ABSENT, Accessor, HostContents, Listed, Namespace
from cuda_graphkit.cache.state.origins import Origin, origin_of, package_of
from cuda_graphkit.graph._stream import stream_handle
from cuda_graphkit.interop.base import (
    AsArray,
    AsConstant,
    AsEvent,
    AsFields,
    AsGenerator,
    AsIdentity,
    AsMembers,
    Field,
)
from cuda_graphkit.interop.library import Library

MOST_REMEMBERED = 4096
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
C_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
CYTHON_FUNCTIONS = ("cython_function_or_method", "fused_cython_function")
# These fields can reach large arrays, and libraries mention them often. Only the user's mention counts.
FAR_REACHING = ("base", "obj")
MemoisedFunction = type(functools.cache(len))


@dataclass(frozen=True)
class Rule:
    """How the instances of one type are read and compared. With the defaults, only the type is compared."""

    canonical: Callable[[Any], object] | None = None  # for a constant, gives the value to compare
    by_identity: bool = False
    accessors: tuple[Accessor, ...] = ()  # whose values are all guarded
    namespace: Namespace | None = None  # whose values are guarded once some code names them
    fields: tuple[Field, ...] = ()
    properties: tuple[Field, ...] = ()  # like fields, but with getters that may run any code
    only_names: frozenset[str] | None = None  # if set, no other attribute is followed
    member_tables: tuple[str, ...] = ()  # for this field and the next, see AsMembers
    bare_tables: frozenset[str] = frozenset()
    reader: ArrayReader | None = None
    library: Library | None = None
    generator: AsGenerator | None = None
    read_event: Callable[[Any], int] | None = None
    is_stream: bool = False
    is_iterator: bool = False
    owns_kernels: bool = False
    hides_state: bool = False  # has compiled state that only its methods reach, like a running checksum
    # Filled in for every type.
    cls: type = object
    base: type = object
    package: str = ""


def _fields(cls: type, *names: str) -> tuple[Field, ...]:
    found = ((name, inspect.getattr_static(cls, name, None)) for name in names)
    return tuple(
        Field(name, getter if type(getter) in C_DESCRIPTORS else operator.attrgetter(name))
        for name, getter in found
    )


def _named_fields(cls: type, *names: str) -> tuple[Field, ...]:
    return tuple(field._replace(named_by=(field.name,)) for field in _fields(cls, *names))


def _users_marker(field: str) -> str:
    return f"the user's {field}"


def far_reaching_names(users_names: frozenset[str]) -> list[str]:
    """Return the markers that make a snapshot follow the FAR_REACHING fields that the user's code names."""
    return [_users_marker(name) for name in FAR_REACHING if name in users_names]


def _only_for_the_user(cls: type, *names: str) -> tuple[Field, ...]:
    return tuple(field._replace(named_by=(_users_marker(field.name),)) for field in _fields(cls, *names))


def _slots(cls: type, base: type) -> tuple[Field, ...]:
    return tuple(
        Field(name, member, is_writable=True, named_by=(name,))
        for each in cls.__mro__
        if not issubclass(base, each)
        for name, member in vars(each).items()
        if type(member) is types.MemberDescriptorType
    )


def _refill(
    clear: Callable[[Any], object], extend: Callable[[Any, Any], object]
) -> Callable[[Any, Any], object]:
    return lambda holder, values: (clear(holder), extend(holder, values))


def _set_variable(variable: contextvars.ContextVar[Any], values: Sequence[Any]) -> None:
    variable.set(values[0])


def _referents(value: Any) -> list[Any]:
    return [each for each in gc.get_referents(value) if each is not type(value)]


def _proxied(proxy: Any) -> list[Any]:
    try:
        return [proxy.__repr__.__self__]
    except ReferenceError:
        return [None]


def _single_value(getter: Callable[[Any], object]) -> Listed:
    return Listed(lambda value: [getter(value)], names=[""])


deque = collections.deque
_BOUND_BUILTIN = Rule(fields=_fields(types.BuiltinFunctionType, "__self__", "__name__"))
# Code can read these attributes of a function without calling it.
_FUNCTION_METADATA = _named_fields(
    types.FunctionType, "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__"
)
_IS_WRITEABLE = Field(
    "flags.writeable", operator.attrgetter("flags.writeable"), named_by=("writeable", "setflags")
)
# The rules for native base types. A Python subclass adds its own attributes and slots.
NATIVE_RULES: dict[type, Rule] = {
    object: Rule(),
    types.SimpleNamespace: Rule(),
    dict: Rule(accessors=(accessors.DICT_ENTRIES,)),
    collections.OrderedDict: Rule(accessors=(accessors.ORDERED_ENTRIES,)),
    collections.defaultdict: Rule(
        accessors=(accessors.DICT_ENTRIES,),
        fields=(
            Field("default_factory", vars(collections.defaultdict)["default_factory"], is_writable=True),
        ),
    ),
    list: Rule(accessors=(accessors.LIST_ITEMS,)),
    tuple: Rule(accessors=(accessors.TUPLE_ITEMS,)),
    set: Rule(accessors=(accessors.Members(set.__iter__, _refill(set.clear, set.update)),)),
    frozenset: Rule(accessors=(accessors.Members(frozenset.__iter__),)),
    deque: Rule(
        accessors=(accessors.DequeItems(deque.__iter__, _refill(deque.clear, deque.extend)),),
        fields=_fields(deque, "maxlen"),
    ),
    int: Rule(accessors=(_single_value(int.__int__),)),
    float: Rule(accessors=(_single_value(float.__float__),)),
    str: Rule(accessors=(_single_value(str.__str__),)),
    bytes: Rule(accessors=(_single_value(lambda value: bytes(memoryview(value))),)),
    slice: Rule(fields=_fields(slice, "start", "stop", "step")),
    types.FunctionType: Rule(fields=(*_fields(types.FunctionType, "__code__"), *_FUNCTION_METADATA)),
    types.CellType: Rule(fields=(Field("", vars(types.CellType)["cell_contents"], is_writable=True),)),
    types.MethodType: Rule(fields=_fields(types.MethodType, "__self__", "__func__")),
    types.BuiltinFunctionType: _BOUND_BUILTIN,
    types.MethodWrapperType: Rule(fields=_fields(types.MethodWrapperType, "__self__", "__name__")),
    functools.partial: Rule(fields=_fields(functools.partial, "func", "args", "keywords")),
    property: Rule(fields=_fields(property, "fget", "fset", "fdel")),
    staticmethod: Rule(fields=_fields(staticmethod, "__func__")),
    classmethod: Rule(fields=_fields(classmethod, "__func__")),
    weakref.ref: Rule(fields=(Field("", weakref.ref.__call__),)),
    weakref.ProxyType: Rule(accessors=(Listed(_proxied, names=[""]),)),
    weakref.CallableProxyType: Rule(accessors=(Listed(_proxied, names=[""]),)),
    contextvars.ContextVar: Rule(
        by_identity=True,
        accessors=(Listed(lambda variable: [variable.get(ABSENT)], _set_variable, [".get()"]),),
    ),
    threading.local: Rule(by_identity=True, namespace=accessors.ThreadAttributes()),
    _random.Random: Rule(
        by_identity=True, generator=AsGenerator(_random.Random.getstate, _random.Random.setstate)
    ),
    operator.attrgetter: Rule(by_identity=True),
    operator.methodcaller: Rule(by_identity=True, accessors=(Listed(_referents),)),
    itertools.repeat: Rule(by_identity=True, is_iterator=True, accessors=(Listed(_referents),)),
    **dict.fromkeys((operator.itemgetter, super), Rule(accessors=(Listed(_referents),))),
    **{
        type(view): Rule(fields=(Field("", viewed),))
        for table in (dict[Any, Any](), collections.OrderedDict[Any, Any]())
        for view in (table.keys(), table.values(), table.items(), types.MappingProxyType(table))
    },
    **dict.fromkeys((complex, range), Rule(canonical=repr)),
    **dict.fromkeys(
        (
            *SCALARS - {int, float, str, bytes},
            *C_DESCRIPTORS,
            types.CodeType,
            types.GenericAlias,
            types.UnionType,
            types.EllipsisType,
            types.NotImplementedType,
            types.MethodDescriptorType,
            types.WrapperDescriptorType,
            types.ClassMethodDescriptorType,
        ),
        Rule(canonical=id),
    ),
}
# The compiled types of these modules are constants. Names are used so that nothing has to be imported.
VALUE_MODULES = frozenset({"decimal", "datetime", "zoneinfo"})
# The compiled objects of these modules do not change, or are followed in another way.
STATELESS_MODULES = frozenset(
    {"builtins", "types", "typing", "functools", "re", "_struct", "_thread", "_multiprocessing"}
)
# The iterators of these modules keep their position outside Python, as in a file descriptor.
READING_MODULES = frozenset({"_io", "posix", "sqlite3"})
NUMPY_GENERATORS = {
    "BitGenerator": AsGenerator(
        lambda each: pickle.dumps(each.state), lambda each, state: setattr(each, "state", pickle.loads(state))
    ),
    "Generator": AsGenerator(
        lambda each: pickle.dumps(each.bit_generator.state),
        lambda each, state: setattr(each.bit_generator, "state", pickle.loads(state)),
    ),
    "RandomState": AsGenerator(
        lambda each: pickle.dumps(each.get_state(legacy=False)),
        lambda each, state: each.set_state(pickle.loads(state)),
    ),
}
# The cache's own wrapper classes, and the fields to compare. Higher layers register them here.
WRAPPERS: dict[type, tuple[str, ...]] = {}
# The cache's own classes whose instances the user's objects may hold. They are never read, rebuilt or undone.
OPAQUE_TYPES: set[type] = set()


def _seed_sequence(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator).seed_seq


# `spawn` changes a generator's seed sequence, and not its state.
_SEEDS = Field("seed_seq", _seed_sequence, named_by=("seed_seq", "spawn"))


def _numpy_rule(cls: type) -> Rule | None:
    names = {each.__name__ for each in cls.__mro__ if package_of(each.__module__) == "numpy"}
    if "generic" in names and "void" not in names:
        return Rule(canonical=lambda scalar: (scalar.dtype, scalar.tobytes()))
    if "dtype" in names:  # A structured dtype is no constant, because its fields can be renamed.
        return Rule(accessors=(_single_value(repr),)) if "VoidDType" in names else Rule(canonical=repr)
    if "flatiter" in names:
        return Rule(by_identity=True, is_iterator=True, fields=_fields(cls, "base"))
    generator = next((NUMPY_GENERATORS[name] for name in names if name in NUMPY_GENERATORS), None)
    return None if generator is None else Rule(by_identity=True, generator=generator, properties=(_SEEDS,))


def _properties(base: type) -> tuple[Field, ...]:
    readable = {
        name: getter
        for each in reversed(base.__mro__[:-1])
        for name, getter in vars(each).items()
        if type(getter) in (*C_DESCRIPTORS, property) and not name.startswith("__")
    }
    return tuple(Field(name, operator.attrgetter(name), named_by=(name,)) for name in readable)


def _foreign_rule(base: type) -> Rule:
    """Return the rule for an unknown extension type: compare its C struct and the properties in use."""
    return Rule(
        by_identity=True,
        accessors=(Listed(lambda value: [struct_bytes(value)], names=["'s compiled state"]),),
        properties=_properties(base),
    )


def _standard_rule(base: type) -> Rule:
    """Return the rule for another compiled standard type. A subscript reads its contents unreported."""
    package = package_of(base.__module__)
    if package == "numpy":
        is_function = "__call__" in vars(base)
        return Rule(by_identity=True) if is_function else _foreign_rule(base)
    return Rule(
        by_identity=True,
        accessors=(Listed(_referents),) if hasattr(base, "__getitem__") else (),
        properties=_properties(base),
        hides_state=package not in STATELESS_MODULES,
    )


def _is_compiled_by_a_library(cls: type) -> bool:
    """Return whether a library's class has Cython methods, whose attribute reads cannot be traced."""
    libraries_own = (each for each in cls.__mro__ if origin_of(each.__module__) is Origin.LIBRARY)
    return any(
        type(method).__name__ in CYTHON_FUNCTIONS for each in libraries_own for method in vars(each).values()
    )


def _native_rule(value: object, base: type) -> Rule:
    if base is object and _is_compiled_by_a_library(type(value)):
        return Rule(by_identity=True)
    if base in NATIVE_RULES:
        return NATIVE_RULES[base]
    if issubclass(base, tuple):  # struct sequences, such as what a tensor's max() returns
        return NATIVE_RULES[tuple]
    if issubclass(base, BaseException):
        return Rule(fields=_fields(BaseException, "args"), properties=_properties(base))
    if package_of(base.__module__) in VALUE_MODULES:
        is_context = base.__name__ == "Context"  # decimal.Context is mutable.
        return (
            Rule(by_identity=True, accessors=(_single_value(base.__repr__),))
            if is_context
            else Rule(canonical=repr)
        )
    if "__entries" in vars(base):  # a pybind11 enum, which makes a new member object at each use
        return Rule(canonical=operator.index)
    if hasattr(base, "__next__") and package_of(base.__module__) not in READING_MODULES:
        return Rule(by_identity=True, is_iterator=True)
    if base.__name__ in (*CYTHON_FUNCTIONS, "builtin_method"):
        return _BOUND_BUILTIN if base.__name__ == "builtin_method" else Rule(canonical=id)
    if has_buffer(value) and not callable(value):
        # A ctypes object keeps the targets of its pointers in `_objects`.
        fields = _fields(base, "_objects") if package_of(base.__module__) == "_ctypes" else ()
        if (base.__module__, base.__name__) == ("numpy", "ndarray"):
            fields = (_IS_WRITEABLE, *_only_for_the_user(base, "base"))
        elif base is memoryview:
            fields = _only_for_the_user(base, "obj")
        return Rule(accessors=(HostContents(describe_buffer),), fields=fields)
    if (origin := origin_of(base.__module__)) is Origin.USER:
        return _foreign_rule(base)
    return _standard_rule(base) if origin is Origin.STANDARD else Rule(by_identity=True)


def _adapters_rule(cls: type) -> Rule | None:
    declared, library = interop.rule_for(cls)
    if isinstance(declared, AsArray):
        return Rule(
            reader=ArrayReader(cls, declared),
            library=library,
            only_names=None if declared.has_attributes else frozenset(),
        )
    if isinstance(declared, AsConstant):
        return Rule(canonical=declared.canonical)
    if isinstance(declared, AsFields):
        return Rule(fields=_fields(cls, *declared.names), only_names=frozenset())
    if isinstance(declared, AsMembers):
        return Rule(member_tables=declared.tables, bare_tables=declared.bare_tables)
    if isinstance(declared, AsGenerator):
        return Rule(by_identity=True, generator=declared)
    if isinstance(declared, AsEvent):
        return Rule(by_identity=True, read_event=declared.read)
    if isinstance(declared, AsIdentity):
        contents = (Listed(declared.contents),) if declared.contents else ()
        return Rule(
            by_identity=True, accessors=contents, only_names=frozenset(), owns_kernels=declared.owns_kernels
        )
    if interop.stream_reader(cls):
        is_plain = origin_of(cls.__module__) is not Origin.USER
        return Rule(
            accessors=(_single_value(_handle_text),),
            is_stream=True,
            only_names=frozenset() if is_plain else None,
        )
    return None


def _handle_text(stream: object) -> str:
    try:
        return hex(stream_handle(stream))
    except (RuntimeError, ValueError):
        return "closed"


def _classify(value: object) -> Rule:
    cls = type(value)
    base = native_base(cls)
    if cls in SCALARS:
        rule = Rule(canonical=float.hex if cls is float else lambda each: each)
    elif issubclass(cls, type | types.ModuleType):
        rule = Rule(by_identity=True)
    elif cls in WRAPPERS:
        rule = Rule(fields=_fields(cls, *WRAPPERS[cls]), only_names=frozenset())
    elif issubclass(cls, logging.Logger):
        rule = Rule(by_identity=True)
    elif cls is logging.Manager:  # Its table leads to every logger in the process.
        rule = Rule(by_identity=True, only_names=frozenset({"disable", "_disable"}))
    elif cls in OPAQUE_TYPES or origin_of(base.__module__) is Origin.OURS:
        rule = Rule(by_identity=True, only_names=frozenset())
    else:
        rule = _adapters_rule(cls) or _numpy_rule(cls) or _native_rule(value, base)

    if (canonical := rule.canonical) is not None and cls is not base:
        rule = replace(rule, canonical=None, accessors=(_single_value(lambda each: repr(canonical(each))),))
    if rule.only_names != frozenset() and rule.canonical is None:
        if rule.namespace is None and cls.__dictoffset__:
            rule = replace(
                rule, namespace=accessors.CLASS_ATTRIBUTES if issubclass(cls, type) else accessors.ATTRIBUTES
            )
        rule = replace(rule, fields=rule.fields + _slots(cls, base))
    return replace(rule, cls=cls, base=base, package=package_of(cls.__module__))


_known: dict[int, Rule] = {}


def rule_of(value: object) -> Rule:
    rule = _known.get(id(type(value)))
    if rule is None:
        if len(_known) >= MOST_REMEMBERED:  # Some programs make classes without end.
            _known.clear()
        rule = _known[id(type(value))] = _classify(value)
    return rule


def is_foreign_class(cls: type) -> bool:
    """Return whether `cls` is, or derives from, an extension type that no adapter knows."""
    origins = (origin_of(each.__module__) for each in filter(is_compiled_class, cls.__mro__))
    return next((each for each in origins if each is not Origin.STANDARD), None) is Origin.USER
