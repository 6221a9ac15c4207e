"""Passes the Python numbers that ``copy_inputs`` names as 0-d device arrays, so that they can change freely.

An array is not always as good as the number. Single precision rounds a Unix time to two minutes, a wide type
can widen the results, and a raw kernel that takes the number by value gets an address. So the first call of
each kind is compared with the call on plain numbers, and a type is chosen that gives the same results.
"""

from __future__ import annotations

import ctypes
import math
import re
from collections.abc import Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from numbers import Complex, Integral, Real
from typing import Any, NamedTuple

from cuda_graphkit import interop
from cuda_graphkit._driver import calls
from cuda_graphkit._driver.api import copy_on_stream
from cuda_graphkit._interrupts import without_collector
from cuda_graphkit.cache.features.rehearsal import MOST_OBSTACLES, Rehearsal, Run, can_rehearse
from cuda_graphkit.cache.miss import MissHandler
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay.arrays import describe
from cuda_graphkit.cache.state._ambient import where
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.state.ignoring import Ignored
from cuda_graphkit.cache.state.rules import rule_of
from cuda_graphkit.cache.state.snapshot import Snapshot
from cuda_graphkit.cache.trace.trace import TraceBuilder, argument_names
from cuda_graphkit.errors import AuditError
from cuda_graphkit.graph._stream import stream_handle
from cuda_graphkit.interop.library import Library

MOST_ITEMS = 100_000
MOST_REMEMBERED = 1024
MOST_BACKED_UP_BYTES = 1 << 30  # a comparison copies all of a call's arrays to the host several times
DOUBLES = ("float64", "complex128", "<f8", "<c16")
# In this range single precision is normal, and holds a number to within `NEGLIGIBLE`.
SMALLEST_SINGLE, LARGEST_SINGLE, NEGLIGIBLE = 1e-37, 2048, 1e-4
NEARLY_EXACT = 1e-5  # a type that gets this close to the plain call is preferred to one within the tolerance
PARAMETERS = re.compile(r"__global__(?:[^(]*__launch_bounds__\s*\([^)]*\))?[^(]*\(([^)]*)\)")
INTEGER_TYPE = re.compile(r"\b(bool|char|short|int|long|unsigned|size_t|ptrdiff_t|u?int\d+_t)\b")
REMEDY = "Remove it from copy_inputs, or pass a 0-d array to a kernel that takes a pointer"

Types = tuple[str, ...]  # a dtype for each named number


class Survey(NamedTuple):
    """The facts about a function that decide its numbers' arrays, found without running it."""

    library: Library
    has_doubles: bool
    raw_kernels: dict[Library, list[str]]  # as `Library.raw_kernel_sources` gives them


def _dtypes_of(arrays: Iterable[Any]) -> tuple[str, ...]:
    return tuple(str(reader.describe(each).dtype) for each in arrays if (reader := rule_of(each).reader))


def _raw_kernels(library: Library, snapshot: Snapshot) -> list[str]:
    return library.raw_kernel_sources([each.value for each in snapshot.records.values()], snapshot.names)


def _survey(call: Call) -> Survey:
    snapshot = Snapshot(Ignored(), is_lenient=True, most_items=MOST_ITEMS)
    builder = TraceBuilder(snapshot)
    with suppress(Refused):
        builder.start(call, None)
        builder.assume_all_code_ran()
    arrays = [each for each in snapshot.arrays if each.words]
    makers = [each for each in interop.libraries() if each.makes_scalars]
    used = [each.rule.library for each in arrays if each.rule.library in makers]
    named = [each for each in makers if not snapshot.packages.isdisjoint(each.packages)]
    library = next(filter(None, (*used, *named, *makers)), None)
    if library is None:
        raise TypeError(
            "copy_inputs names a number, but no library that could hold it on the device is imported."
        )
    has_doubles = any(each in DOUBLES for each in _dtypes_of(each.value for each in arrays))
    return Survey(library, has_doubles, {each: _raw_kernels(each, snapshot) for each in makers})


def _plain(number: Any) -> complex:
    if isinstance(number, Integral):
        return number if isinstance(number, int) else int(number)
    return float(number) if isinstance(number, Real) else complex(number)


def _types_for(number: complex, has_doubles: bool, is_raw: bool) -> Types:
    """Return the types to try, the likeliest first. A raw kernel's must not depend on the value."""
    if isinstance(number, int):
        return ("bool",) if isinstance(number, bool) else ("int64", "int32", "float32")
    single, double = ("float32", "float64") if isinstance(number, float) else ("complex64", "complex128")
    needs_double = 0 < abs(number) < SMALLEST_SINGLE or LARGEST_SINGLE < abs(number) < math.inf
    return (double, single) if has_doubles or (needs_double and not is_raw) else (single, double)


def _precision_class(number: complex) -> Hashable:
    """Return a key that is equal for numbers that lose about as much in single precision.

    Zero and the numbers that lose nothing have their own keys, since they prove nothing about the others.
    """
    exponent, harmless = math.frexp(abs(number))[1], 16 if isinstance(number, int) else 4
    is_harmless = exponent <= harmless and abs(number) >= SMALLEST_SINGLE
    return not number, _in_single_precision(number) == number, 0 if is_harmless else exponent


def _in_single_precision(number: complex) -> float:
    return ctypes.c_float(number.real).value


def by_value_parameter(source: str, number: Any) -> str | None:
    """Return a parameter of a kernel in `source` that could take the plain `number`."""
    other_float = r"\bdouble\b" if getattr(number, "itemsize", 8) == 4 else r"\bfloat\b"
    for parameter in ",".join(PARAMETERS.findall(source)).split(","):
        if len(parameter.split()) > 1 and not re.search(r"[*[]", parameter):
            if isinstance(number, Integral):
                is_ruled_out = re.search(r"\b(float|double)\b", parameter)
            else:
                is_ruled_out = INTEGER_TYPE.search(parameter) or re.search(other_float, parameter)
            if not is_ruled_out:
                return " ".join(parameter.split())
    return None


class NumberCall:
    """One call's named numbers, and the forms in which they could be passed."""

    def __init__(self, call: Call, positions: dict[int, str], survey: Survey) -> None:
        """`positions` has the name of each number among the call's values."""
        self.call, self.positions, values = call, positions, call.values()
        self.numbers = [_plain(values[at]) for at in positions]
        arrays = [each for each in values if rule_of(each).library is not None]
        self.library = (rule_of(arrays[0]).library if arrays else None) or survey.library
        self.raw_kernels = survey.raw_kernels.get(self.library, [])
        dtypes = _dtypes_of(arrays)
        self._has_doubles = any(each in DOUBLES for each in dtypes) if arrays else survey.has_doubles
        flags = [each for each in values if each is None or type(each) in (bool, str)]
        classes = [
            (type(values[at]), _precision_class(each))
            for at, each in zip(positions, self.numbers, strict=True)
        ]
        # One comparison covers all calls of the same kind.
        self.kind: tuple[object, ...] = call.key, *positions.values(), *dtypes, *flags, *classes

    def candidates(self) -> list[Types]:
        """Return the types to try for all the numbers together, the likeliest first."""
        per_number = [_types_for(each, self._has_doubles, bool(self.raw_kernels)) for each in self.numbers]
        ranks = range(max(map(len, per_number)))
        return [tuple(types[min(rank, len(types) - 1)] for types in per_number) for rank in ranks]

    def with_arrays(self, types: Types) -> Call:
        """Return the call with 0-d arrays of these `types` in place of its numbers."""
        call, values = self.call, [*self.call.values()]
        stream = 0 if call.stream is None else stream_handle(call.stream)
        for at, number, dtype in zip(self.positions, self.numbers, types, strict=True):
            values[at] = self.library.scalar(number, dtype, stream)
        return call.with_values(values, call.generation)

    def refill(self, with_arrays: Call, numbers: Sequence[complex]) -> None:
        """Overwrite the arrays of `with_arrays`, which have the likeliest types, with other `numbers`."""
        stream = where(self.call.stream)[1]
        for at, number, dtype in zip(self.positions, numbers, self.candidates()[0], strict=True):
            source = self.library.scalar(number, dtype, stream)
            first, end = describe(source).span()
            copy_on_stream(describe(with_arrays.values()[at]).address, first, end - first, stream)
            calls.call("cuStreamSynchronize", stream)

    def refuse_by_value_parameters(self) -> None:
        """Raise AuditError if a raw kernel is declared in a way that could take a number by value."""
        for at, name in self.positions.items():
            for source in self.raw_kernels:
                if parameter := by_value_parameter(source, self.call.values()[at]):
                    cause = f"a raw kernel's parameter `{parameter}` could take it by value"
                    raise self.error(name, f"{cause}, and get an address")

    def refuse_rounding(self) -> None:
        """Raise AuditError if single precision would lose much of a number."""
        names = self.positions.values()
        for name, number, dtype in zip(names, self.numbers, self.candidates()[0], strict=True):
            if dtype == "float32" and abs((rounded := _in_single_precision(number)) - number) > NEGLIGIBLE:
                raise self.error(name, f"its kernels would get {number} as the float32 {rounded}")

    def error(self, name: str, cause: str) -> AuditError:
        return AuditError(
            f"{self.call.key!r} cannot have the number `{name}` in copy_inputs: {cause}. {REMEDY}."
        )


class Numbers:
    """Replaces the named numbers in one cache's calls, and remembers the types chosen for them."""

    def __init__(self, names: Collection[str], misses: MissHandler) -> None:
        self.names, self.misses = names, misses
        self._surveys: dict[Hashable, Survey] = {}  # by key
        self._obstacles: dict[Hashable, int] = {}  # by key: the calls that could not be compared
        self._types: dict[object, Types | None] = {}  # by kind. None means that the numbers stay plain

    def run(self, call: Call, run: Run) -> Any:
        """Make the call through `run`, with arrays for its named numbers if those give the same result."""
        values = call.values()
        named = ((at, name) for at, name in enumerate(argument_names(call)) if name in self.names)
        if not (positions := {at: name for at, name in named if isinstance(values[at], Complex)}):
            return run(call)
        if max(len(self._surveys), len(self._types)) >= MOST_REMEMBERED:
            self._surveys, self._obstacles, self._types = {}, {}, {}
        if (survey := self._surveys.get(call.key)) is None:
            survey = self._surveys[call.key] = _survey(call)
        numbers = NumberCall(call, positions, survey)
        if numbers.raw_kernels:
            numbers.refuse_rounding()
        if numbers.kind not in self._types:
            numbers.refuse_by_value_parameters()
            if self._obstacles.get(call.key, 0) >= MOST_OBSTACLES or not can_rehearse(call):
                return run(numbers.with_arrays(numbers.candidates()[0]))
            if (first := without_collector(self._choose_types, numbers)) is not None:
                self.misses.table.eager += 1
                return first.outcome()
        types = self._types[numbers.kind]
        return run(call if types is None else numbers.with_arrays(types))

    def _rehearse(self, numbers: NumberCall, with_arrays: Call) -> Rehearsal:
        most_bytes = math.inf if numbers.raw_kernels else MOST_BACKED_UP_BYTES
        return Rehearsal(numbers.call, self.misses, lambda run: run(with_arrays), most_bytes)

    def _choose_types(self, numbers: NumberCall) -> Rehearsal | None:
        """Choose the types for this kind of call. Return the first run if it must not be repeated."""
        key, with_arrays = numbers.call.key, numbers.with_arrays(numbers.candidates()[0])
        first = self._rehearse(numbers, with_arrays)
        if sources := _raw_kernels(numbers.library, first.tracer.snapshot):  # the survey may have missed some
            numbers.raw_kernels = self._surveys[key].raw_kernels[numbers.library] = sources
        # A run that has failed or may be wrong is undone even if that repeats an effect, such as a print.
        if obstacle := first.hard_obstacle if first.error or numbers.raw_kernels else first.obstacle:
            numbers.refuse_by_value_parameters()
            self._obstacles[key] = self._obstacles.get(key, 0) + 1
            if numbers.raw_kernels:
                self._warn(numbers, f"and it is unknown whether a kernel takes that by value: {obstacle}")
            return first
        first.undo(restores_contested=True)
        if not numbers.raw_kernels:
            self._compare_with_plain_call(numbers, first)
            return None
        numbers.refuse_by_value_parameters()
        numbers.refuse_rounding()
        if first.error is None and not all(numbers.raw_kernels):  # some kernel's source is unknown
            self._refuse_unread_arrays(numbers, with_arrays, first)
        self._types[numbers.kind] = numbers.candidates()[0]
        return None

    def _refuse_unread_arrays(self, numbers: NumberCall, with_arrays: Call, first: Rehearsal) -> None:
        """Raise AuditError for an array that is handed to a kernel, and whose value has no effect.

        The plain call cannot be tried, since a kernel that takes a pointer would dereference the number.
        """
        for index, (position, name) in enumerate(numbers.positions.items()):
            values = [*numbers.numbers]
            # NaN shows even beside zeros, and the next lower integer is the least likely to be out of bounds.
            is_integer = isinstance(values[index], int)
            values[index] = abs(values[index] - 1) if is_integer else math.nan
            numbers.refill(with_arrays, values)
            changed = self._rehearse(numbers, with_arrays)
            changed.undo(bool(first.contested))
            is_unread = first.difference(changed, 0 if is_integer else None) is None
            if is_unread and self._is_handed_on(numbers, with_arrays, position, first):
                cause = "another value in its array changes nothing, so a kernel seems to take it by value"
                raise numbers.error(name, cause)

    def _is_handed_on(self, numbers: NumberCall, with_arrays: Call, position: int, first: Rehearsal) -> bool:
        """Return whether the array reaches a launch, which raises TypeError for an object in its place."""
        values = [object() if at == position else each for at, each in enumerate(with_arrays.values())]
        trial = self._rehearse(numbers, with_arrays.with_values(values, 0))
        trial.undo(bool(first.contested))
        return isinstance(trial.error, TypeError)

    def _compare_with_plain_call(self, numbers: NumberCall, first: Rehearsal) -> None:
        plain = Rehearsal(numbers.call, self.misses)
        plain.undo(bool(first.contested))
        candidates = numbers.candidates()
        runs = {candidates[0]: first}
        for tolerance in (NEARLY_EXACT, None):
            for types in candidates:
                if types not in runs:
                    runs[types] = self._rehearse(numbers, numbers.with_arrays(types))
                    runs[types].undo(bool(first.contested))
                # A function that fails on plain numbers was written for the arrays.
                if not (runs[types].error if plain.error else plain.difference(runs[types], tolerance)):
                    self._types[numbers.kind] = types
                    return
        if plain.error is not None:
            self._types[numbers.kind] = candidates[0]  # the real call will then raise its own error
            return
        self._types[numbers.kind] = None
        self._warn(numbers, f"which is passed as it is, since with an array {plain.difference(first)}")

    def _warn(self, numbers: NumberCall, text: str) -> None:
        names = ", ".join(f"`{name}`" for name in numbers.positions.values())
        refusal = Refusal(Kind.UNCOPYABLE, f"copy_inputs names the number {names}, {text}")
        self.misses.decider.state_of(numbers.call).history.warn_once(numbers.call, refusal)
