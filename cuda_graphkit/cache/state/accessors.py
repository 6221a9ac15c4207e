"""Accessors read and restore the values that an object holds: attributes, entries, items or bytes."""

from __future__ import annotations

import ctypes
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.cache.state._layouts import has_own_dict, own_dict
from cuda_graphkit.interop.base import HOST, ArrayInfo

MOST_HOST_BYTES = 65536
LONGEST_KEY = 40


class Absent:
    """The type of ABSENT, which stands for an attribute, a key or a variable that is not there."""

    def __repr__(self) -> str:
        return "nothing"


ABSENT: Any = Absent()

Contents = tuple[Sequence[Any], Sequence[Any]]  # keys, and the values under them


def member_label(path: str, name: object) -> str:
    text = str(name)
    return f"{path}[{text}]" if text.isdigit() else f"{path}.{text}" if path else text


def entry_label(path: str, key: object) -> str:
    is_plain = type(key) in (str, int, float, bool) and len(text := repr(key)) <= LONGEST_KEY
    return f"{path}[{text if is_plain else '...'}]"


def out_of_order(keys: Iterable[Any], before: Iterable[Any]) -> list[Any]:
    """Return the keys to move to the end, in turn, to change the order `before` into that of `keys`."""
    remaining = iter(before)
    return list(itertools.dropwhile(lambda key: any(each is key for each in remaining), keys))


class Accessor:
    """One way to hold values. An object can have several: a subclass of dict has entries and attributes."""

    can_put = can_refill = False
    runs_python = False

    def read(self, holder: Any, keys: Sequence[Any]) -> Contents:
        """Return the present keys and values. An accessor that reads by name reads only `keys`."""
        raise NotImplementedError

    def put(self, holder: Any, key: Any, value: Any) -> None:
        raise NotImplementedError

    def refill(self, holder: Any, keys: Sequence[Any], values: Sequence[Any]) -> None:
        raise NotImplementedError

    def label(self, path: str, key: Any) -> str:
        return member_label(path, key)


class Namespace(Accessor):
    """A dict of names. Only the names that traced code mentions are read."""

    can_put = True

    def table(self, holder: Any) -> dict[str, Any]:
        table: dict[str, Any] = holder
        return table

    def read(self, holder: Any, keys: Sequence[Any]) -> Contents:
        table = self.table(holder)
        return keys, [dict.get(table, key, ABSENT) for key in keys]

    def put(self, holder: Any, key: Any, value: Any) -> None:
        if value is ABSENT:
            dict.pop(self.table(holder), key, None)
        else:
            dict.__setitem__(self.table(holder), key, value)

    def reorder(self, holder: Any, order: Sequence[Any]) -> None:
        table = self.table(holder)
        for key in out_of_order([key for key in order if key in table], table):
            dict.__setitem__(table, key, dict.pop(table, key))


class Attributes(Namespace):
    """An instance's or a module's ``__dict__``, reached without running any of its code."""

    def table(self, holder: Any) -> dict[str, Any]:
        # Asking for a missing dict would create it, and every check would then have to read it.
        return own_dict(holder) if has_own_dict(holder) else {}

    def put(self, holder: Any, key: Any, value: Any) -> None:
        NAMESPACE.put(own_dict(holder), key, value)


class ClassAttributes(Attributes):
    """A class's own dict. Writes go through the class, to invalidate Python's attribute caches."""

    def put(self, holder: Any, key: Any, value: Any) -> None:
        if value is ABSENT:
            type.__delattr__(holder, key)
        else:
            type.__setattr__(holder, key, value)


class ThreadAttributes(Namespace):
    """The calling thread's share of a ``threading.local``."""

    runs_python = True  # The first access from a thread runs `__init__`.

    def table(self, holder: Any) -> dict[str, Any]:
        table: dict[str, Any] = holder.__dict__
        return table


class Entries(Accessor):
    """All the keys and values of a dict, in order."""

    can_put = can_refill = True

    def __init__(self, base: Any = dict) -> None:
        self.base = base

    def read(self, holder: Any, keys: Sequence[Any]) -> Contents:
        return list(self.base.keys(holder)), list(self.base.values(holder))

    def put(self, holder: Any, key: Any, value: Any) -> None:
        if value is not ABSENT:
            self.base.__setitem__(holder, key, value)
        elif self.base.__contains__(holder, key):
            self.base.__delitem__(holder, key)

    def reorder(self, holder: Any, order: Sequence[Any]) -> None:
        present = dict(zip(*self.read(holder, ()), strict=True))
        for key in out_of_order([key for key in order if key in present], present):
            self.put(holder, key, ABSENT)
            self.put(holder, key, present[key])

    def refill(self, holder: Any, keys: Sequence[Any], values: Sequence[Any]) -> None:
        self.base.clear(holder)
        for key, value in zip(keys, values, strict=True):
            self.base.__setitem__(holder, key, value)

    def label(self, path: str, key: Any) -> str:
        return entry_label(path, key)


class SomeEntries(Namespace):
    """A dict of which only some keys are read."""

    def label(self, path: str, key: Any) -> str:
        return entry_label(path, key)


class Items(Accessor):
    """The items of a list or a tuple."""

    def __init__(self, base: Any) -> None:
        self.base, self.can_put, self.can_refill = base, base is list, base is list

    def read(self, holder: Any, keys: Sequence[Any]) -> Contents:
        values = list(self.base.__iter__(holder))
        return range(len(values)), values

    def put(self, holder: Any, key: Any, value: Any) -> None:
        list.__setitem__(holder, key, value)

    def refill(self, holder: Any, keys: Sequence[Any], values: Sequence[Any]) -> None:
        list.__setitem__(holder, slice(None), values)

    def label(self, path: str, key: Any) -> str:
        return f"{path}[{key}]"


class Fields(Accessor):
    """Slots, and other properties that compiled code reads. The keys are Field records."""

    can_put = True

    def __init__(self, runs_python: bool) -> None:
        self.runs_python = runs_python

    def read(self, holder: Any, keys: Sequence[Any]) -> Contents:
        return keys, [read_field(field.getter, holder) for field in keys]

    def put(self, holder: Any, key: Any, value: Any) -> None:
        if value is not ABSENT:
            key.getter.__set__(holder, value)
        elif read_field(key.getter, holder) is not ABSENT:
            key.getter.__delete__(holder)

    def label(self, path: str, key: Any) -> str:
        return member_label(path, key.name) if key.name else path


def read_field(getter: Any, holder: Any) -> Any:
    try:
        is_descriptor = type(getter) in (GetSetDescriptorType, MemberDescriptorType)
        return getter.__get__(holder) if is_descriptor else getter(holder)
    except (AttributeError, ValueError):  # an empty slot or cell
        return ABSENT


class Listed(Accessor):
    """The values that `getter` lists. `names` gives a suffix for each one's path, in place of an index."""

    runs_python = True

    def __init__(
        self,
        getter: Callable[[Any], Iterable[Any]],
        writer: Callable[[Any, Sequence[Any]], object] | None = None,
        names: Sequence[str] = (),
    ) -> None:
        self.getter, self.writer, self.names, self.can_refill = getter, writer, names, writer is not None

    def read(self, holder: Any, keys: Sequence[Any]) -> Contents:
        values = list(self.getter(holder))
        return range(len(values)), values

    def refill(self, holder: Any, keys: Sequence[Any], values: Sequence[Any]) -> None:
        assert self.writer is not None
        self.writer(holder, values)

    def label(self, path: str, key: Any) -> str:
        return path + self.names[key] if self.names else f"{path}[{key}]"


class Members(Listed):
    """The members of a set."""

    runs_python = False


class DequeItems(Listed):
    """The items of a deque."""

    can_put = True

    def put(self, holder: Any, key: Any, value: Any) -> None:
        deque.__setitem__(holder, key, value)


class HostContents(Listed):
    """The layout and the bytes of a host array. A large array's bytes are not read, nor guarded."""

    def __init__(self, describe: Callable[[Any], ArrayInfo]) -> None:
        super().__init__(
            self._list, self._restore, (".device", ".dtype", ".shape", ".strides", "'s contents")
        )
        self.describe = describe

    def _list(self, array: Any) -> tuple[Any, ...]:
        info = self.describe(array)
        first, end = info.span()
        # A guard may find a device array where this one was, as after `module.cuda()`.
        is_read = info.device == HOST and end - first <= MOST_HOST_BYTES
        return *self.layout(array), ctypes.string_at(first, end - first) if is_read else b""

    def layout(self, array: Any) -> tuple[Any, ...]:
        info = self.describe(array)
        return "host" if info.device == HOST else info.device, info.dtype, info.shape, info.strides

    def _restore(self, array: Any, values: Sequence[Any]) -> None:
        first, end = self.describe(array).span()
        if self.layout(array) == tuple(values[:-1]) and end - first == len(values[-1]):
            ctypes.memmove(first, values[-1], end - first)


def refusal_for_size(path: str, size: int) -> Refusal:
    return Refusal(
        Kind.INPUT,
        f"`{path}` is a host array of {size} bytes, and at most {MOST_HOST_BYTES} are compared",
        remedy="Only copy it to the device, or name it in `ignore=` if it has no bearing on the work",
    )


NAMESPACE, ATTRIBUTES, CLASS_ATTRIBUTES = Namespace(), Attributes(), ClassAttributes()
DICT_ENTRIES, ORDERED_ENTRIES = Entries(), Entries(OrderedDict)
FIELDS, PROPERTIES = Fields(runs_python=False), Fields(runs_python=True)
LIST_ITEMS, TUPLE_ITEMS = Items(list), Items(tuple)
