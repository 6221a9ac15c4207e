"""Records the comparisons of padded with unpadded calls, so that similar calls need none.

A comparison covers later calls in the same state that are padded no more than it was. But if an argument held
only zeros or padding, a leak would not have shown. It then covers only calls with such an argument too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from cuda_graphkit.cache.features.buckets.pad import PaddedCall, ResultShapes, resized
from cuda_graphkit.cache.guards.compiler import Compiler, place_of
from cuda_graphkit.cache.reasons import Refused
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.state.ignoring import Ignored
from cuda_graphkit.cache.table._keys import addresses_of
from cuda_graphkit.cache.trace.trace import Trace
from cuda_graphkit.cache.trace.tracer import Tracer

MOST_STATES = 8
# An axis of a million elements has a new size at every call, and would never be padded without this bound.
MOST_CHECKED_SIZES = 64


def _is_padded_no_more(padded: PaddedCall, sizes: dict[str, int]) -> bool:
    return all(size <= padded.sizes[axis] for axis, size in sizes.items())


class Verification:
    """The comparisons of one kind of padded call in one state, such as a model in training mode.

    Its guards recognise that state, and find the state's arrays wherever they lie. It holds none of them.
    """

    def __init__(self, padded_call: Call, ignored: Ignored, trace: Trace) -> None:
        tracer = Tracer(padded_call, ignored, True, trace)
        tracer.record_settings()
        if not tracer.is_complete:
            raise Refused(tracer.refusals[-1])
        filled = [each for each in tracer.snapshot.arrays if each.array and not each.is_empty()]
        on_device = [each for each in filled if each.words]
        on_host = [each for each in filled if not each.words]
        self._describers = [each.host_contents().describe for each in on_host]
        self._offsets = [
            (each.span()[0] - each.array.address, each.span()[1] - each.array.address)
            for each in (*on_device, *on_host)
            if each.array
        ]
        compiler = Compiler(tracer, filled, [*on_device, *on_host])
        self._guards = tracer.without_modes(compiler.whole_call, place_of(tracer), None)
        # The sizes of each comparison that succeeded, and its `trivial_arguments`.
        self._comparisons: list[tuple[dict[str, int], frozenset[str]]] = []
        self._inconclusive: list[dict[str, int]] = []  # the sizes of each inconclusive comparison
        self._padded_shapes: ResultShapes = {}
        self._checked_sizes: defaultdict[str, set[int]] = defaultdict(set)
        self._misshapen: set[tuple[int, ...]] = set()  # the sizes for which cutting gives other shapes

    def is_aliased(self, padded: PaddedCall) -> bool | None:
        """Return whether a padded argument shares memory with this state, or None in another state."""
        arrays = self._guards.operands_for(padded.padded_call)
        if arrays is None:
            return None
        count = len(arrays) - len(self._describers)
        addresses = addresses_of(arrays[:count])
        addresses += [read(each).address for read, each in zip(self._describers, arrays[count:], strict=True)]
        return any(
            address + below < end and first < address + above
            for first, end in padded.original_spans()
            for address, (below, above) in zip(addresses, self._offsets, strict=True)
        )

    def add(self, padded: PaddedCall, trivial_arguments: frozenset[str]) -> None:
        """Record that this call gave the unpadded call's results."""
        self._comparisons.append((padded.sizes, trivial_arguments))
        self._note_sizes(padded)

    def add_inconclusive(self, padded: PaddedCall) -> None:
        """Record that this call is padded too little to tell its difference from rounding."""
        self._inconclusive.append(padded.sizes)
        self._note_sizes(padded)

    def would_be_inconclusive(self, padded: PaddedCall) -> bool:
        """Return whether the call is padded no more than one whose comparison was inconclusive."""
        return any(_is_padded_no_more(padded, sizes) for sizes in self._inconclusive)

    def revoke(self) -> None:
        """Forget all comparisons, since one has shown that padding matters."""
        self._comparisons.clear()

    def covers(self, padded: PaddedCall, can_read: Callable[[], bool]) -> bool:
        """Return whether a comparison covers this call. Arguments are read only if `can_read()`."""
        trivial_sets = [paths for sizes, paths in self._comparisons if _is_padded_no_more(padded, sizes)]
        if not trivial_sets or not all(trivial_sets):
            return bool(trivial_sets)
        return can_read() and any(padded.trivial_arguments(among=each) == each for each in trivial_sets)

    def note_shapes(self, shapes: ResultShapes) -> None:
        """Record the shapes of the padded call's results, before they are cut."""
        self._padded_shapes = shapes

    def has_checked_shapes(self, padded: PaddedCall) -> bool:
        """Return whether cutting is known to give the right shapes for this call's sizes."""
        # Once one size has been wrong, every new size is checked.
        enough = MOST_CHECKED_SIZES if not self._misshapen else float("inf")
        return tuple(padded.sizes.values()) not in self._misshapen and all(
            padded.sizes[axis] in self._checked_sizes[axis] or len(self._checked_sizes[axis]) >= enough
            for axis in padded.padded_axes
        )

    def check_shapes(self, padded: PaddedCall, unpadded_result: object) -> str | None:
        """Describe how the shapes of the cut results would differ from those of `unpadded_result`, if so."""
        wanted = {path: shape for path, (shape, _) in padded.result_shapes(unpadded_result).items()}
        cut = {path: resized(*each, padded.sizes) for path, each in self._padded_shapes.items()}
        for path in (*wanted, *cut):
            if wanted.get(path) != cut.get(path):
                self._misshapen.add(tuple(padded.sizes.values()))
                return f"`{path}` would have the shape {cut.get(path)} instead of {wanted.get(path)}"
        self._note_sizes(padded)
        return None

    def _note_sizes(self, padded: PaddedCall) -> None:
        for axis, size in padded.sizes.items():
            self._checked_sizes[axis].add(size)


class KnownStates:
    """The latest states in which one kind of padded call was compared."""

    def __init__(self) -> None:
        self._verifications: list[Verification] = []
        self._new_in_a_row = 0

    def add(self, verification: Verification) -> None:
        self._verifications = [verification, *self._verifications][:MOST_STATES]

    def find(self, padded: PaddedCall) -> tuple[Verification | None, bool]:
        """Return the verification for the call's state, and the answer of its `is_aliased`."""
        for verification in self._verifications:
            if (is_aliased := verification.is_aliased(padded)) is not None:
                self._new_in_a_row = 0
                return verification, is_aliased
        self._new_in_a_row += 1
        return None, False

    def is_worth_a_comparison(self) -> bool:
        """Return True less and less often while every call is in a new state, as with a counter."""
        return self._new_in_a_row <= MOST_STATES or self._new_in_a_row.bit_count() == 1
