"""Explains in the user's terms why guards do not hold."""

from __future__ import annotations

from typing import Any

from cuda_graphkit.cache.guards._guards import Fault, Guards
from cuda_graphkit.cache.guards.listing import Guard, Listing, text_of
from cuda_graphkit.cache.reasons import first_line
from cuda_graphkit.cache.state._arrays import info_of
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.state.accessors import ABSENT
from cuda_graphkit.interop.base import HOST, ArrayInfo

LONGEST_VALUE = 80


def difference(guards: Guards, call: Call) -> str | None:
    """Describe the first check that fails, or return None if the guards hold."""
    diagnosis = guards.diagnose(call)
    if diagnosis is None:
        return None
    fault, guard, edge, found = diagnosis
    listing: Listing = guards.listing
    if fault == Fault.VALUE:
        return _changed(listing.source_of(edge), listing.edges[edge].constant, found)
    if fault == Fault.STREAM and found == guards.stream:
        return "another thread made the call"
    if fault == Fault.STREAM:
        return f"the stream changed from {guards.stream:#x} to {found:#x}"
    if fault == Fault.UNREADABLE:
        return f"{listing.guards[guard].source or 'an input'} could not be read ({first_line(found)})"
    if guard >= 0 and fault != Fault.BUSY:
        return _object_difference(fault, listing.guards[guard], found)
    return {
        Fault.CONTEXT: "the CUDA context changed",
        Fault.SIGNATURE: "the number of arguments or their keywords changed",
        Fault.ALIAS: "two objects that were different ones are now the same",
    }.get(fault, "another thread was checking the same graph")


def remedy_for_change(change: str, is_argument: bool) -> str:
    """Return what to do about a `change` that comes with every call."""
    if not change or ".shape changed" in change or ".strides changed" in change:
        return "Pad the arrays to a few shapes, as `buckets=` does"
    if ".address changed" in change or "are aligned" in change:
        return "Reuse that array, or name it in `copy_inputs=` if it is an argument"
    if " is no longer " in change or " is another " in change:
        return "Reuse that object, or pass only the arrays that the function needs from it"
    if is_argument:
        return "Name changing numbers in `copy_inputs=`"
    return "Keep changing numbers in device arrays"


def _object_difference(fault: Fault, guard: Guard, found: Any) -> str:
    path = guard.source
    if fault == Fault.CLASS:
        was = f" from a {guard.cls.__name__}" if guard.cls else ""
        return f"{path} changed{was} to {text_of(found)}"
    if fault == Fault.SIZE:
        return f"the number of items in {path} changed"
    if fault == Fault.ORDER:
        return f"the attributes of {path} are others, or in another order"
    if fault == Fault.NEW_NAME:
        assert guard.label is not None
        return _changed(guard.label(path, found[0]), ABSENT, found[1])
    if fault == Fault.ALIAS:
        return f"{path} is no longer {guard.other_source}"
    if guard.reader is not None and guard.words is not None:
        return _array_difference(path, info_of(guard.words), info_of(guard.reader.words(found)[0]))
    return f"{path} is another object"


def _array_difference(path: str, old: ArrayInfo, new: ArrayInfo) -> str:
    for name in ("device", "shape", "dtype", "strides"):
        was, now = (
            "host" if name == "device" and each.device == HOST else getattr(each, name) for each in (old, new)
        )
        if was != now and (name != "dtype" or new.device != HOST):
            return f"{path}.{name} changed from {was} to {now}"
    return f"{path}.address changed from {old.address:#x} to {new.address:#x}"


def _changed(path: str, old: Any, new: Any) -> str:
    if any(type(each) is int and each.bit_length() > 4 * LONGEST_VALUE for each in (old, new)):
        return f"{path} changed"
    was, now = text_of(old), text_of(new)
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
