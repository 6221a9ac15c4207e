"""Pads one call's arguments to a bucket, and cuts its result back."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from cuda_graphkit.cache.bucket_spec import FIXED, Axes, BucketSpec
from cuda_graphkit.cache.capture.input_analysis import overlapping
from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.checks.reach import argument_names
from cuda_graphkit.cache.checks.rules import rule_of
from cuda_graphkit.cache.features.buckets.trees import Path, mapped, padding_of, span_of, text_of
from cuda_graphkit.interop.base import Region
from cuda_graphkit.interop.padding import Padding

Change = Callable[[str, Axes, Path, Any], Any]


def with_arguments(call: Call, spec: BucketSpec, change: Change) -> Call:
    """The call with `change` applied to each leaf of the arguments that have axes. It has no generation."""
    values = []
    for name, value in zip(argument_names(call), call.values(), strict=True):
        axes = spec.arguments.get(name, spec.arguments.get(None))
        # An object that is passed, such as `self`, has state of its own, which a copy would not be.
        is_open = name in spec.arguments or isinstance(value, tuple | list | dict)
        opaque = () if is_open else (id(value),)
        values.append(mapped(value, partial(change, name, axes), opaque) if axes else value)
    return call.with_values(values, generation=0)


def resized(shape: tuple[int, ...], axes: Axes, sizes: dict[str, int]) -> tuple[int, ...]:
    return (*(sizes.get(axis, size) for axis, size in zip(axes, shape, strict=False)), *shape[len(axes) :])


class PaddedCall:
    """One call's sizes, and its bucket. `pad` makes new arrays each time, so no padding is ever stale."""

    def __init__(self, call: Call, spec: BucketSpec) -> None:
        self.call, self.spec = call, spec
        self.sizes: dict[str, int] = {}
        self._kind: list[Hashable] = []
        # Each array, and how it would be padded. For one that stays as it is, that is None.
        self._treatments: dict[tuple[int, Hashable], Any] = {}
        self._sized_by: dict[str, str] = {}
        self._padded: dict[int, tuple[Padding, Any, Any]] = {}  # by the original's identity
        with_arguments(call, spec, self._measure)
        self.bucket = {axis: spec.padded_size(axis, size) for axis, size in self.sizes.items()}
        self.padded_axes = frozenset(axis for axis, size in self.sizes.items() if size != self.bucket[axis])

    def kind(self) -> Hashable:
        """Equal for calls that one comparison with eager can speak for."""
        switches = [each for each in self.call.values() if each is None or type(each) in (bool, str)]
        return self.call.key, tuple(self.call.kwargs), *self._kind, *switches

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
        self._kind.append((name, larger, dtype))
        self._treatments[id(leaf), None if larger == shape else (larger, self._pad_value(name))] = leaf
        return leaf

    def _pad_value(self, name: str) -> Any:
        return self.spec.pads.get(name, self.spec.pads[None])

    def would_part_aliases(self) -> bool:
        """Whether an array that gets a padded copy shares memory with another argument's."""
        arrays = dict(self._treatments)
        for name, value in zip(argument_names(self.call), self.call.values(), strict=True):
            if not self.spec.arguments.get(name, self.spec.arguments.get(None)):
                arrays[id(value), None] = value
        spans = ((span_of(each), treatment) for (_, treatment), each in arrays.items())
        filled = [(span, treatment) for span, treatment in spans if span and span[0] < span[1]]
        shared = (group for group in overlapping([span for span, _ in filled]) if len(group) > 1)
        return any(filled[index][1] is not None for group in shared for index in group)

    def pad(self) -> Call:
        return with_arguments(self.call, self.spec, self._pad)

    def _pad(self, name: str, axes: Axes, path: Path, leaf: Any) -> Any:
        if (padding := padding_of(leaf)) is None:
            return leaf
        shape = padding.layout(leaf)[0]
        if (larger := resized(shape, axes, self.bucket)) == shape:
            return leaf
        if id(leaf) not in self._padded:
            self._padded[id(leaf)] = padding, leaf, padding.padded(leaf, larger, self._pad_value(name))
        return self._padded[id(leaf)][2]

    def padded_spans(self) -> list[Region]:
        """After `pad`: the memory of the arrays that have been copied."""
        spans = (span_of(original) for _, original, _ in self._padded.values())
        return [span for span in spans if span and span[0] < span[1]]

    def copy_back(self) -> None:
        """The function may have written to its arguments."""
        for padding, original, padded in self._padded.values():
            padding.copy_back(original, padded)

    def cut(self, padded_call: Call, result: Any) -> Any:
        """An argument comes back as itself. An axis is cut only if it has its bucket's size."""
        given, passed = self.call.values(), padded_call.values()
        originals = {id(padded): original for _, original, padded in self._padded.values()}
        originals |= {id(new): old for new, old in zip(passed, given, strict=True)}

        def cut_leaf(path: Path, leaf: Any) -> Any:
            if id(leaf) in originals or (padding := padding_of(leaf)) is None:
                return originals.get(id(leaf), leaf)
            named = (self.spec.results.get(step.name()) for step in reversed(path))
            axes = next((each for each in named if each is not None), self.spec.results.get(None, ()))
            shape = padding.layout(leaf)[0]
            axes = tuple(
                axis if self.bucket.get(axis) == size else FIXED
                for axis, size in zip(axes, shape, strict=False)
            )
            smaller = resized(shape, axes, self.sizes)
            return leaf if smaller == shape else padding.cut(leaf, smaller)

        return mapped(result, cut_leaf, originals)
