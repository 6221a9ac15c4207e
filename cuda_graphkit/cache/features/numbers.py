"""Turns the Python numbers that ``copy_inputs`` names into 0-d device arrays."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from numbers import Complex, Integral, Real
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.checks.ignoring import Ignored
from cuda_graphkit.cache.checks.reach import Walk, argument_names
from cuda_graphkit.cache.checks.rules import rule_of
from cuda_graphkit.cache.checks.snapshot import Snapshot
from cuda_graphkit.cache.reasons import Refused
from cuda_graphkit.graph._stream import stream_handle
from cuda_graphkit.interop.duties import Library

MOST_ITEMS = 100_000
MOST_REMEMBERED = 1024
DOUBLES = ("float64", "complex128", "<f8", "<c16")


def _has_doubles(arrays: Sequence[Any]) -> bool:
    readers = ((rule_of(each).reader, each) for each in arrays)
    return any(str(reader.describe(each).dtype) in DOUBLES for reader, each in readers if reader)


def _plain(number: Any) -> complex:
    if isinstance(number, Integral):
        return number if isinstance(number, int) else int(number)
    return float(number) if isinstance(number, Real) else complex(number)


def _dtype_of(number: complex, has_doubles: bool) -> str:
    """Single precision unless the call has double, or the number would widen the arrays that it meets."""
    if isinstance(number, int):
        return "bool" if isinstance(number, bool) else "int64"
    single, double = ("float32", "float64") if isinstance(number, float) else ("complex64", "complex128")
    return double if has_doubles else single


def _survey(call: Call) -> tuple[Library, bool]:
    """The library that the function uses, and whether it reaches arrays of double precision."""
    snapshot = Snapshot(Ignored(), is_lenient=True, most_items=MOST_ITEMS)
    walk = Walk(snapshot)
    with suppress(Refused):
        walk.start(call, None)
        walk.assume_all_code_ran()
    arrays = [each for each in snapshot.arrays if each.words]
    makers = [each for each in interop.libraries() if each.makes_scalars]
    used = [each.rule.library for each in arrays if each.rule.library in makers]
    named = [each for each in makers if not snapshot.packages.isdisjoint(each.packages)]
    library = next(filter(None, (*used, *named, *makers)), None)
    if library is None:
        raise TypeError(
            "copy_inputs names a number, but no library that could hold it on the device is imported."
        )
    return library, _has_doubles([each.value for each in arrays])


class Numbers:
    """Remembers for each key what its function's own state says about the arrays to make."""

    def __init__(self, names: Collection[str]) -> None:
        self.names = names
        self._surveys: dict[object, tuple[Library, bool]] = {}

    def on_device(self, call: Call) -> Call:
        values = [*call.values()]
        named = (at for at, name in enumerate(argument_names(call)) if name in self.names)
        positions = [at for at in named if isinstance(values[at], Complex)]
        if not positions:
            return call
        if (survey := self._surveys.get(call.key)) is None:
            if len(self._surveys) >= MOST_REMEMBERED:
                self._surveys.clear()
            survey = self._surveys[call.key] = _survey(call)
        arrays = [each for each in values if rule_of(each).library is not None]
        library = (rule_of(arrays[0]).library if arrays else None) or survey[0]
        has_doubles = _has_doubles(arrays) if arrays else survey[1]
        stream = 0 if call.stream is None else stream_handle(call.stream)
        for at in positions:
            number = _plain(values[at])
            values[at] = library.scalar(number, _dtype_of(number, has_doubles), stream)
        return call.with_values(values, call.generation)
