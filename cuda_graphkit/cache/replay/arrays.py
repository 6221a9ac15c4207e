"""Finds where the arrays that a call returns or stores lie, and plans how a replay makes them again."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.cache.replay.steps import OutputStep
from cuda_graphkit.cache.state.constants import CONTAINERS
from cuda_graphkit.cache.state.records import Record
from cuda_graphkit.cache.state.rules import rule_of
from cuda_graphkit.cache.state.snapshot import Snapshot
from cuda_graphkit.interop.base import HOST, ArrayInfo, Region, Uncacheable
from cuda_graphkit.interop.library import Library


def describe(array: Any) -> ArrayInfo:
    reader = rule_of(array).reader
    assert reader is not None
    info: ArrayInfo = reader.describe(array)
    return info


def storage_of(array: Any) -> Region:
    library = rule_of(array).library
    return describe(array).span() if library is None else library.storage_of(array)


def _library_of(array: Any) -> Library:
    library = rule_of(array).library
    assert library is not None
    return library


class Piece(NamedTuple):
    """An array in an output, and its slot in the ResultPlan. Without a `view` it is the output itself."""

    slot: int
    view: Callable[[Any], Any] | None


class NewArrays:
    """Plans the new arrays of one call. A view of an input is rebuilt on the replay's own input.

    Any other array is copied out with its storage. Arrays that share a storage share its copy, so strides and
    aliasing are the eager ones.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        stream: int = 0,
        temporaries: Regions | None = None,
        static_arrays: Mapping[Record, Any] | None = None,
        segment_values: Sequence[Record] = (),
    ) -> None:
        self.snapshot, self.stream, self.segment_values = snapshot, stream, segment_values
        self.temporaries, self.static_arrays = temporaries or Regions(), static_arrays or {}
        self.borrows = self.allows_history = False
        self.described: list[ArrayInfo] = []
        self.stored = 0  # how many of `described` the call stores. It returns the rest
        self.copied: list[tuple[Any, int]] = []
        self.outputs: list[OutputStep] = []
        self.samples: list[tuple[Any, bool]] = []  # an array in each output, and whether it is the whole
        self.libraries: set[Library] = set()

    @functools.cached_property
    def _inputs(self) -> list[tuple[Region, Region, Record]]:
        arrays = (
            (self.static_arrays.get(each, each.value), each) for each in self.snapshot.arrays if each.words
        )
        own = [(describe(array).span(), storage_of(array), record) for array, record in arrays]
        return own + [(each.span(), each.span(), each) for each in self.segment_values]

    def input_under(self, array: Any) -> Record | None:
        """Return the input that `array` is a view of, if any. Raises Uncacheable for an unusable array."""
        info, library = describe(array), rule_of(array).library
        if info.device == HOST:
            raise Uncacheable("a host array, which a replay would not compute", "Keep it on the device")
        if library and not self.has_history(array) and (reason := library.refusal_for_result(array)):
            raise Uncacheable(f"an array that {reason.detail}", reason.remedy)
        self.described.append(info)
        first, end = info.span()
        around = [each for each in self._inputs if each[1][0] <= first < each[1][1] and end <= each[1][1]]
        alike = [each for each in around if library in (None, each[2].rule.library)]
        if around and not alike:
            raise Uncacheable("a view of another library's array", "Convert it outside the function")
        return max(alike, key=lambda each: each[0][0] <= first and end <= each[0][1])[2] if alike else None

    def has_history(self, array: Any) -> bool:
        library = rule_of(array).library
        return self.allows_history and library is not None and library.has_history(array)

    def viewer(self, array: Any, source: Record) -> Callable[[Any], Any]:
        base = describe(self.static_arrays[source]) if source in self.static_arrays else source.array
        assert base is not None
        return _library_of(array).viewer(array, describe(array).address - base.address)

    def is_graphs_address(self, constant: Any) -> bool:
        if type(constant) in CONTAINERS:
            return any(map(self.is_graphs_address, constant))
        if type(constant) is not int:
            return False
        static_arrays = (span for span, _, record in self._inputs if record in self.static_arrays)
        return constant in self.temporaries or any(first <= constant < end for first, end in static_arrays)

    def is_borrowed(self, array: Any) -> bool:
        return self.borrows and not self.has_history(array) and describe(array).address in self.temporaries

    def add_output(self, array: Any, slot: int) -> None:
        self.copied.append((array, slot))

    def plan_outputs(self) -> list[list[Piece]]:
        """Fill `outputs`, and return the arrays in each."""
        # An empty view's storage may be an input's, which could be freed before a replay.
        storages = [(0, 0) if 0 in describe(array).shape else storage_of(array) for array, _ in self.copied]
        merged = Regions(storages)
        groups: defaultdict[tuple[int, ...], list[tuple[Any, int]]] = defaultdict(list)
        for (array, slot), (first, end) in zip(self.copied, storages, strict=True):
            groups[(first < end and merged.around(first)) or (first, end, slot)].append((array, slot))
        return [self._plan_output(region[0], region[1], members) for region, members in groups.items()]

    def _plan_output(self, first: int, end: int, members: list[tuple[Any, int]]) -> list[Piece]:
        library = _library_of(members[0][0])
        if any(_library_of(array) is not library for array, _ in members):
            raise Uncacheable("arrays of two libraries that share memory", "Convert one outside the function")
        members.sort(key=lambda each: (describe(each[0]).span() != (first, end), library.is_view(each[0])))
        blank = library.blank(members[0][0], end - first, self.stream)
        self.libraries.add(library)
        self.outputs.append(OutputStep(blank.allocate, first, end - first))
        self.samples.append((members[0][0], blank.is_final))
        pieces = [
            Piece(slot, library.viewer(array, describe(array).address - first if first else 0))
            for array, slot in members
        ]
        return [Piece(pieces[0].slot, None), *pieces[1:]] if blank.is_final else pieces
