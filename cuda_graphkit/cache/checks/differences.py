"""Says in the user's terms why guards do not hold."""

from __future__ import annotations

import bisect
from typing import Any

from cuda_graphkit.cache.checks._arrays import info_of
from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.checks._guards import Fault, Guards
from cuda_graphkit.cache.checks.constants import is_constant
from cuda_graphkit.cache.checks.facets import ABSENT
from cuda_graphkit.cache.checks.guards import Note, Notes
from cuda_graphkit.cache.reasons import first_line
from cuda_graphkit.interop.base import HOST, ArrayInfo

LONGEST_VALUE = 80


def difference(guards: Guards, call: Call) -> str | None:
    """The first thing that is not as the guards expect, or None if they hold."""
    diagnosis = guards.diagnose(call)
    if diagnosis is None:
        return None
    fault, guard, edge, found = diagnosis
    notes: Notes = guards.notes
    if fault == Fault.VALUE:
        return _changed(_edge_path(notes, edge), notes.constants[edge], found)
    if fault == Fault.STREAM and found == guards.stream:
        return "another thread made the call"
    if fault == Fault.STREAM:
        return f"the stream changed from {guards.stream:#x} to {found:#x}"
    if fault == Fault.UNREADABLE:
        return f"{notes.guards[guard].path or 'an input'} could not be read ({first_line(found)})"
    if guard >= 0 and fault != Fault.BUSY:
        return _object_difference(fault, notes.guards[guard], found)
    return {
        Fault.CONTEXT: "the CUDA context changed",
        Fault.SIGNATURE: "the number of arguments or their keywords changed",
        Fault.ALIAS: "two objects that were different ones are now the same",
    }.get(fault, "another thread was checking the same graph")


def _edge_path(notes: Notes, edge: int) -> str:
    if edge < len(notes.arguments):
        return notes.arguments[edge]
    note = notes.guards[bisect.bisect_right(notes.guards, edge, key=lambda each: each.first_edge) - 1]
    assert note.label is not None  # it has edges
    return note.label(note.path, note.keys[edge - note.first_edge])


def _object_difference(fault: Fault, note: Note, found: Any) -> str:
    path = note.path
    if fault == Fault.CLASS:
        was = "" if not isinstance(note.expected, type) else f" from a {note.expected.__name__}"
        return f"{path} changed{was} to {_text(found)}"
    if fault == Fault.SIZE:
        return f"the number of items in {path} changed"
    if fault == Fault.ORDER:
        return f"the attributes of {path} are others, or in another order"
    if fault == Fault.NEW_NAME:
        assert note.label is not None
        return _changed(note.label(path, found[0]), ABSENT, found[1])
    if fault == Fault.ALIAS:
        return f"{path} is no longer {note.expected}"
    if isinstance(note.expected, tuple):
        reader, words = note.expected
        return _array_difference(path, info_of(words), info_of(reader.words(found)[0]))
    return f"{path} is another object"


def _array_difference(path: str, old: ArrayInfo, new: ArrayInfo) -> str:
    for name in ("device", "shape", "dtype", "strides"):
        was, now = (
            "host" if name == "device" and each.device == HOST else getattr(each, name) for each in (old, new)
        )
        if was != now and (name != "dtype" or new.device != HOST):
            return f"{path}.{name} changed from {was} to {now}"
    return f"{path}.address changed from {old.address:#x} to {new.address:#x}"


def _text(value: Any) -> str:
    if value is ABSENT or is_constant(value):
        return repr(value)
    return value.__name__ if issubclass(type(value), type) else f"a {type(value).__name__}"


def _changed(path: str, old: Any, new: Any) -> str:
    if any(type(each) is int and each.bit_length() > 4 * LONGEST_VALUE for each in (old, new)):
        return f"{path} changed"
    was, now = _text(old), _text(new)
    if path.endswith(".__code__"):
        return f"{path.removesuffix('.__code__')} is another function"
    if (
        was == now
        or max(len(was), len(now)) > LONGEST_VALUE
        or type(new) is bytes
        or (old is None and new is ABSENT)
    ):
        return f"{path} changed"
    return f"{path} changed from {was} to {now}"
