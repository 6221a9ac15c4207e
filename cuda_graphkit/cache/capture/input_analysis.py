"""Decides which of a call's arrays can safely be replaced by static inputs, and what a copy would cost."""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from numbers import Number
from typing import NamedTuple

from cuda_graphkit.cache.capture.tracked_memory import is_tracking_available
from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.cache.reasons import Refusal
from cuda_graphkit.cache.replay.steps import Extent
from cuda_graphkit.cache.state.accessors import MOST_HOST_BYTES, refusal_for_size
from cuda_graphkit.cache.state.constants import are_scalars
from cuda_graphkit.cache.state.integers import held_integers
from cuda_graphkit.cache.state.records import FieldValues, Record
from cuda_graphkit.cache.trace.trace import argument_names
from cuda_graphkit.cache.trace.tracer import Tracer
from cuda_graphkit.interop.base import ArrayInfo, Field, Region
from cuda_graphkit.interop.library import Library

LARGEST_SPAN_OF_ROWS = 256 << 20
# A capture duplicates the host arrays that get static inputs, and one of them may be a whole dataset.
MOST_DUPLICATED_BYTES = 256 << 20
WIDEST_UNIT = 16
POSSIBLE_ADDRESSES = range(1 << 22, 1 << 57)  # the heap of some builds of Python starts that low

# An object that holds an array, the fields that the array is among, and its index in them.
Holding = tuple[Record, FieldValues, int]


class InputInfo(NamedTuple):
    """The policy's description of one device array. It is true of any call with the same guards."""

    path: str
    offset: int  # from the start of its span to its address, which negative strides make nonzero
    span: int
    cost: int  # the bytes that a copy moves
    obstacle: str | None  # why it cannot have a static input
    is_named: bool  # in copy_inputs
    is_argument: bool
    is_replaced: bool  # the call drops the array from its state
    is_weight: bool = False  # it needs gradients, and is no argument
    # For an array among the arguments, this tells whether the one that the warm-up was given has been freed.
    is_freed: Callable[[], bool] | None = None


def extent_of(arrays: Sequence[ArrayInfo]) -> Extent:
    """Return the bytes to copy for arrays that overlap. A lone array with wide gaps is copied by rows."""
    spans = [each.span() for each in arrays]
    size = max(end for _, end in spans) - min(first for first, _ in spans)
    unit = WIDEST_UNIT if all(each.is_dense() for each in arrays) else min(each.itemsize for each in arrays)
    if len(arrays) == 1 and size <= LARGEST_SPAN_OF_ROWS:
        axes = zip(arrays[0].byte_strides(), arrays[0].shape, strict=True)
        pitch, rows = max(((abs(stride), length) for stride, length in axes if length > 1), default=(0, 1))
        if (width := size - (rows - 1) * pitch) < pitch:
            return Extent(rows, width, pitch, unit)
    return Extent(1, size, 0, unit)


def overlapping(spans: Sequence[Region]) -> list[list[int]]:
    """Group the indices of nonempty spans by the memory that they share."""
    merged, groups = Regions(spans), defaultdict(list)
    for index, (first, _) in enumerate(spans):
        groups[merged.around(first)].append(index)
    return list(groups.values())


def uncopyable(path: str, obstacle: str | None) -> str:
    """Return the part of a warning that names an array in ``copy_inputs`` which is used in place."""
    return f"`{path}`, which cannot be copied: {obstacle or 'it overlaps an array that stays in place'}"


def must_be_rebuilt(holder: Record) -> bool:
    """Return whether `holder` is a tuple or a weak reference, in which no item can be replaced."""
    is_plain_tuple = holder.rule.base is tuple and not any(part.keys for part in holder.parts[1:])
    return not holder.is_root and (is_plain_tuple or holder.rule.cls is weakref.ref)


def _can_put(holder: Record, part: FieldValues, index: int) -> bool:
    if index >= len(part.values) or not part.accessor.can_put or holder.is_memo:
        return False
    key = part.keys[index]
    return key.is_writable if isinstance(key, Field) else True


class InputAnalysis:
    """Analyses the arrays in one call's snapshot."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.snapshot = tracer, tracer.snapshot

    @functools.cached_property
    def holdings(self) -> dict[int, list[Holding]]:
        """All the places that hold each object, by the object's identity."""
        found: defaultdict[int, list[Holding]] = defaultdict(list)
        for holder in self.snapshot.all_records():
            for part in holder.parts:
                for index, value in enumerate(() if are_scalars(part.values) else part.held()):
                    if id(value) in self.snapshot.records:
                        found[id(value)].append((holder, part, index))
        return found

    @functools.cached_property
    def held_addresses(self) -> Regions:
        """The call's integers that could be addresses. A table keyed by them would lack a static input."""
        integers = held_integers(self.tracer.call, self.snapshot)
        return Regions((each, each + 1) for each in integers if each in POSSIBLE_ADDRESSES)

    def _arguments(self, names: Collection[str] | None = None) -> dict[str, object]:
        call = self.tracer.call
        values = zip(argument_names(call), call.values(), strict=True)
        return {name: value for name, value in values if names is None or name in names}

    def arrays_in(self, values: Iterable[object]) -> list[Record]:
        """Return the device and host arrays that can be reached from `values`."""
        pending, found = list(values), dict[Record, None]()
        while pending:
            record = self.snapshot.record_of(pending.pop())
            if record is not None and record not in found and not record.is_root:
                found[record] = None
                if record.array is None:
                    pending += [value for part in record.parts for value in part.values]
        return [record for record in found if record.array is not None]

    def device_arrays(self) -> list[Record]:
        return [each for each in self.snapshot.arrays if each.words and not each.is_empty()]

    def named_arrays(self, names: Collection[str]) -> list[Record]:
        """Return the device arrays in the arguments with these names."""
        return [
            each for each in self.arrays_in(self._arguments(names).values() if names else ()) if each.words
        ]

    def obstacle(self, record: Record, is_named: bool = False) -> str | None:
        """Return why this device array cannot have a static input, or None if it can.

        Naming an array in ``copy_inputs`` promises that only its contents matter.
        """
        library = record.rule.library
        if library is None:
            return f"we cannot make a {record.rule.cls.__name__}"
        if not (self._has_proxy(record) or library.is_copyable(record.value)):
            return "a copy would lack its class or its gradient"
        if not is_named and self._inspects_storage(library):
            return "the code looks at the storage or the identity of arrays"
        if self._is_known_by_address(record):
            return "the call also holds its address as a number"
        return None if self.can_be_replaced(record) else "it is held where it cannot be replaced"

    def _has_proxy(self, record: Record) -> bool:
        """Return whether the array needs gradients, and so is replaced by a new leaf under capture."""
        taped = self.tracer.trace.taped
        return taped is not None and record.rule.library is taped and taped.can_copy_with_proxy(record.value)

    def copyable(self, wanted: Iterable[Record], named: Collection[Record]) -> list[Record]:
        """Return the `wanted` arrays that have no obstacle, and overlap no array that stays in place."""
        chosen = dict.fromkeys(
            each for each in wanted if not each.is_empty() and not self.obstacle(each, each in named)
        )
        arrays = self.device_arrays() if chosen else []
        for group in overlapping([each.span() for each in arrays]):
            if not all(arrays[index] in chosen for index in group):
                for index in group:
                    chosen.pop(arrays[index], None)
        return list(chosen)

    def host_arrays(self, excepted: Collection[str]) -> dict[Record, Library]:
        """Return the host arrays that can have static inputs, but for the `excepted` paths."""
        found = {
            record: library
            for record in self.snapshot.arrays
            if not record.words and not record.is_empty() and record.path not in excepted
            if not self._is_known_by_address(record)
            for library in self.tracer.libraries
            if library.is_copyable_on_host(record.value)
            if not self._inspects_storage(library) and self.can_be_replaced(record)
        }
        if not found or not is_tracking_available():
            return {}
        sizes = {record: record.span()[1] - record.span()[0] for record in found}
        is_affordable = sum(sizes.values()) <= MOST_DUPLICATED_BYTES
        return {each: found[each] for each in found if is_affordable or sizes[each] <= MOST_HOST_BYTES}

    def host_arrays_known_by_address(self) -> list[Record]:
        return [each for each in self.snapshot.arrays if not each.words and self._is_known_by_address(each)]

    def refusal_for_large_host_arrays(self, copied: Collection[Record]) -> Refusal | None:
        """Refuse a host array that is too large for a guard to compare, unless it is `copied`."""
        for record in self.snapshot.arrays:
            first, end = record.span()
            if not record.words and end - first > MOST_HOST_BYTES and record not in copied:
                return refusal_for_size(record.path, end - first)
        return None

    def describe(
        self, arrays: Iterable[Record], names: Collection[str], replaced: Collection[Record]
    ) -> list[InputInfo]:
        """Describe `arrays`, given the `names` in ``copy_inputs`` and the arrays that the call replaces."""
        named, arguments = set(self.named_arrays(names)), set(map(id, self._arguments().values()))
        passed, found = set(self.arrays_in(self._arguments().values())) - named, []
        for record in arrays:
            assert record.array is not None and record.rule.library is not None
            (first, end), extent = record.span(), extent_of([record.array])
            found.append(
                InputInfo(
                    record.path,
                    record.array.address - first,
                    end - first,
                    extent.size(),
                    self.obstacle(record, record in named),
                    record in named,
                    id(record.value) in arguments,
                    record in replaced,
                    id(record.value) not in arguments and self._has_proxy(record),
                    record.rule.library.watch_memory(record.value) if record in passed else None,
                )
            )
        return found

    def problem_with(self, names: Collection[str]) -> str | None:
        """Describe the first thing that ``copy_inputs`` names and that cannot be copied."""
        named = self.named_arrays(names)
        copyable = self.copyable(named, named)
        for name, value in self._arguments(names).items():
            arrays = self.arrays_in([value])
            if not (arrays or value is None or isinstance(value, Number)):
                return f"`{name}`, which holds no array and is no number"
            for record in arrays:
                if record.words and not record.is_empty() and record not in copyable:
                    return uncopyable(record.path, self.obstacle(record, is_named=True))
        return None

    def _is_known_by_address(self, record: Record) -> bool:
        return self.held_addresses.overlaps(*record.span())

    def _inspects_storage(self, library: Library) -> bool:
        trace = self.tracer.trace
        return trace.takes_identities or not trace.users_names.isdisjoint(library.storage_names)

    def can_be_replaced(self, record: Record) -> bool:
        """Return whether a substitute can be stored in every place that holds this object."""
        return not record.is_root and all(
            self.can_be_replaced(holder) if must_be_rebuilt(holder) else _can_put(holder, part, index)
            for holder, part, index in self.holdings.get(id(record.value), ())
        )
