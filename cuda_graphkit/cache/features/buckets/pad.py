"""Pads one call's arguments to a bucket, and cuts its results back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from functools import cached_property, partial
from typing import Any, NamedTuple

from cuda_graphkit.cache.bucket_spec import FIXED, Axes, BucketSpec
from cuda_graphkit.cache.capture.input_analysis import overlapping
from cuda_graphkit.cache.features.trees import Path, mapped, padding_of, span_of, text_of
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.state.rules import rule_of
from cuda_graphkit.cache.trace.trace import argument_names
from cuda_graphkit.interop.base import Region
from cuda_graphkit.interop.padding import Padding

Shape = tuple[int, ...]
# Each result array's shape and the axes along which it is cut, by its path.
ResultShapes = dict[str, tuple[Shape, Axes]]


def with_arguments(call: Call, spec: BucketSpec, change: Callable[[str, Axes, Path, Any], Any]) -> Call:
    """Return the call, without its generation, with `change` applied to the arguments that have axes."""
    values = []
    for name, value in zip(argument_names(call), call.values(), strict=True):
        axes = spec.axes_of(name)
        # An object that is passed, such as `self`, has state of its own, so it must not be copied.
        is_container = name in spec.arguments or isinstance(value, tuple | list | dict)
        opaque = () if is_container else (id(value),)
        values.append(mapped(value, partial(change, name, axes), opaque) if axes else value)
    return call.with_values(values, generation=0)


def resized(shape: Shape, axes: Axes, sizes: dict[str, int]) -> Shape:
    """Return `shape`, whose leading axes are named by `axes`, with the new `sizes` of those axes."""
    return (*(sizes.get(axis, size) for axis, size in zip(axes, shape, strict=False)), *shape[len(axes) :])


class PaddedArray(NamedTuple):
    """One of a call's arrays, and its padded copy."""

    path: str
    original: Any
    copy: Any
    padding: Padding
    pad_value: Any


class PaddedCall:
    """One call, with the sizes of its axes and their bucket. Each call gets newly padded copies."""

    def __init__(self, call: Call, spec: BucketSpec) -> None:
        self.call, self.spec = call, spec
        self.sizes: dict[str, int] = {}
        self._layouts: list[Hashable] = []
        # The arrays, by their identity and by how they are padded, which is None for one that stays as it is.
        self._arrays: dict[tuple[int, Hashable], Any] = {}
        self._sized_by: dict[str, str] = {}  # the first argument that has each axis
        self._padded: dict[int, PaddedArray] = {}  # by the original's identity
        with_arguments(call, spec, self._measure)
        self.bucket = {axis: spec.padded_size(axis, size) for axis, size in self.sizes.items()}
        self.padded_axes = frozenset(axis for axis, size in self.sizes.items() if size != self.bucket[axis])

    def kind(self) -> Hashable:
        """Return a key that is equal for calls with the same bucket, types and flags."""
        flags = [each for each in self.call.values() if each is None or type(each) in (bool, str)]
        return self.call.key, tuple(self.call.kwargs), *self._layouts, *flags

    def padding_share(self) -> float:
        """Return the padding of the least padded axis, as a share of the most that its bucket adds."""
        amounts = (
            (self.bucket[axis] - self.sizes[axis]) / len(self.spec.sizes_in(axis, self.bucket[axis]))
            for axis in self.padded_axes
        )
        return min(1.0, *amounts)

    def _measure(self, name: str, axes: Axes, path: Path, leaf: Any) -> Any:
        if (padding := padding_of(leaf)) is None:
            if rule_of(leaf).reader is not None:
                raise TypeError(
                    f"buckets cannot pad `{text_of(name, path)}`, a {type(leaf).__name__}. "
                    'Pass a plain array, or name only the other arguments in "axes".'
                )
            return leaf
        shape, dtype = padding.layout(leaf)
        for axis, size in zip(axes, shape, strict=False):
            if axis != FIXED and self.sizes.setdefault(axis, size) != size:
                raise ValueError(
                    f"The axis {axis!r} is {self.sizes[axis]} in `{self._sized_by[axis]}` and {size} in "
                    f'`{text_of(name, path)}`. Give "axes" as a dict, with the axes of each argument.'
                )
            self._sized_by.setdefault(axis, name)
        bucket = {axis: self.spec.padded_size(axis, size) for axis, size in self.sizes.items()}
        larger = resized(shape, axes, bucket)
        self._layouts.append((name, larger, dtype))
        self._arrays[id(leaf), None if larger == shape else (larger, self.spec.pad_of(name))] = leaf
        return leaf

    def has_aliased_arguments(self) -> bool:
        """Return whether an array that would get a padded copy shares memory with another argument."""
        arrays = dict(self._arrays)
        for name, value in zip(argument_names(self.call), self.call.values(), strict=True):
            if not self.spec.axes_of(name):
                arrays[id(value), None] = value
        spans = ((span_of(each), how is not None) for (_, how), each in arrays.items())
        filled = [(span, is_padded) for span, is_padded in spans if span and span[0] < span[1]]
        shared = (group for group in overlapping([span for span, _ in filled]) if len(group) > 1)
        return any(filled[index][1] for group in shared for index in group)

    @cached_property
    def padded_call(self) -> Call:
        """The call with padded copies of its arrays. The methods below need it to have been read."""
        return with_arguments(self.call, self.spec, self._pad)

    def _pad(self, name: str, axes: Axes, path: Path, leaf: Any) -> Any:
        if (padding := padding_of(leaf)) is None:
            return leaf
        shape = padding.layout(leaf)[0]
        if (larger := resized(shape, axes, self.bucket)) == shape:
            return leaf
        if id(leaf) not in self._padded:
            value = self.spec.pad_of(name)
            copy = padding.padded(leaf, larger, value)
            self._padded[id(leaf)] = PaddedArray(text_of(name, path), leaf, copy, padding, value)
        return self._padded[id(leaf)].copy

    def original_spans(self) -> list[Region]:
        """Return the memory of the arrays that have padded copies."""
        spans = (span_of(each.original) for each in self._padded.values())
        return [span for span in spans if span and span[0] < span[1]]

    def trivial_arguments(self, among: Collection[str] | None = None) -> frozenset[str]:
        """Return the paths of the padded arrays with only zeros or only padding. Waits for the device."""
        return frozenset(
            each.path
            for each in self._padded.values()
            if among is None or each.path in among
            if not each.original.any() or (each.pad_value and (each.original == each.pad_value).all())
        )

    def run(
        self, run: Callable[[Call], Any], note_shapes: Callable[[ResultShapes], None] | None = None
    ) -> Any:
        """Make the padded call, copy back what it wrote to its arguments, and return its results cut."""
        try:
            result = run(self.padded_call)
        finally:
            for each in self._padded.values():
                each.padding.copy_back(each.original, each.copy)
        if note_shapes is not None:
            note_shapes(self.result_shapes(result))
        originals = self._originals()

        def cut(path: Path, leaf: Any) -> Any:
            if id(leaf) in originals or (padding := padding_of(leaf)) is None:
                return originals.get(id(leaf), leaf)
            shape = padding.layout(leaf)[0]
            smaller = resized(shape, self._axes_to_cut(path, shape), self.sizes)
            return leaf if smaller == shape else padding.cut(leaf, smaller)

        return mapped(result, cut, originals)

    def _originals(self) -> dict[int, Any]:
        """Map the id of each padded argument, which the function could return, to the caller's object."""
        passed = zip(self.padded_call.values(), self.call.values(), strict=True)
        return {id(each.copy): each.original for each in self._padded.values()} | {
            id(new): old for new, old in passed
        }

    def _axes_to_cut(self, path: Path, shape: Shape) -> Axes:
        """Return the axes that "results" names for this result, if they have their bucket's size."""
        named = (self.spec.results.get(step.name()) for step in reversed(path))
        axes = next((each for each in named if each is not None), self.spec.results.get(None, ()))
        pairs = zip(axes, shape, strict=False)
        return tuple(axis if self.bucket.get(axis) == size else FIXED for axis, size in pairs)

    def result_shapes(self, result: Any) -> ResultShapes:
        """Describe the arrays in the result of the padded or the unpadded call, other than arguments."""
        originals, shapes = self._originals(), {}
        arguments = {*originals, *map(id, originals.values())}

        def note(path: Path, leaf: Any) -> Any:
            if id(leaf) not in arguments and (padding := padding_of(leaf)) is not None:
                shape = padding.layout(leaf)[0]
                shapes[text_of("result", path)] = shape, self._axes_to_cut(path, shape)
            return leaf

        mapped(result, note, arguments)
        return shapes
