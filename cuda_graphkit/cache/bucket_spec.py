"""Parses and validates the ``buckets=`` option."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Mapping
from typing import Any

FIXED = "_"
KEYWORDS = ("axes", "pad", "results", "tolerance")
EXAMPLE = '{"axes": "batch length", "batch": [1, 8], "length": [32, 128]}'

Axes = tuple[str, ...]  # the names of an array's leading axes


def _sizes(name: str, given: Any) -> tuple[int, ...]:
    sizes = list(given) if isinstance(given, Iterable) else []
    if not sizes or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"buckets[{name!r}] must list the positive sizes to pad to, not {given!r}.")
    return tuple(sorted(set(sizes)))


class BucketSpec:
    """The axes that vary, and their sizes. In the dicts by parameter name, the key None has the default."""

    def __init__(self, given: Any) -> None:
        if not isinstance(given, Mapping) or "axes" not in given:
            raise TypeError(f"buckets takes a dict such as {EXAMPLE}.")
        self.sizes = {name: _sizes(name, sizes) for name, sizes in given.items() if name not in KEYWORDS}
        self.arguments = self._axes_by_name("axes", given["axes"])
        used = {name for axes in self.arguments.values() for name in axes} - {FIXED}
        if unused := self.sizes.keys() - used or (not used and {"axes"}):
            raise ValueError(
                f"buckets has {sorted(unused)}, which no argument's axes name. Write it as {EXAMPLE}."
            )
        alike = set(self.arguments.values())
        if "results" not in given and len(alike) > 1:
            raise ValueError(
                'The arguments have different axes, so buckets needs "results" to name those of the results.'
            )
        self.results = self._axes_by_name("results", given.get("results", {}))
        if len(alike) == 1:
            self.results.setdefault(None, *alike)
        self.tolerance: float | None = given.get("tolerance")
        if self.tolerance is not None and not (
            isinstance(self.tolerance, int | float) and self.tolerance >= 0
        ):
            raise ValueError(f'buckets["tolerance"] is a share of the largest value, not {self.tolerance!r}.')
        pad = given.get("pad", 0)
        self.pads: dict[str | None, Any] = {None: 0, **pad} if isinstance(pad, Mapping) else {None: pad}
        for value in self.pads.values():
            if not isinstance(value, int | float | complex) or value != value:
                raise ValueError(f'buckets["pad"] takes numbers other than NaN, not {value!r}.')

    def _axes_by_name(self, keyword: str, given: Any) -> dict[str | None, Axes]:
        texts = dict(given) if isinstance(given, Mapping) else {None: given}
        if not all(isinstance(text, str) for text in texts.values()):
            raise TypeError(
                f'buckets[{keyword!r}] takes a text such as "batch length", or a dict of them by name.'
            )
        table = {name: tuple(text.replace(",", " ").split()) for name, text in texts.items()}
        if unknown := {name for axes in table.values() for name in axes} - {FIXED, *self.sizes}:
            raise ValueError(
                f"buckets gives no sizes for {sorted(unknown)}. Write {FIXED} for an axis that is fixed."
            )
        return table

    def parameter_names(self) -> set[str]:
        """Return the function's parameters that the option mentions."""
        return {name for name in (*self.arguments, *self.pads) if name is not None}

    def axes_of(self, parameter: str) -> Axes:
        """Return the leading axes of the arrays in this parameter, or none if it is not padded."""
        return self.arguments.get(parameter, self.arguments.get(None, ()))

    def pad_of(self, parameter: str) -> Any:
        """Return the value that this parameter is padded with."""
        return self.pads.get(parameter, self.pads[None])

    def sizes_in(self, axis: str, bucket: int) -> range:
        """Return the sizes that are padded to `bucket`.

        The smallest bucket's range starts at half its size, since a function may not accept a size of 1.
        """
        least = max((size + 1 for size in self.sizes[axis] if size < bucket), default=max(bucket // 2, 1))
        return range(least, max(bucket, least + 1))

    def padded_size(self, axis: str, size: int) -> int:
        """Return the bucket for `size`. An axis that is empty, or longer than all buckets, is not padded."""
        sizes = self.sizes[axis]
        index = bisect.bisect_left(sizes, size)
        return sizes[index] if size and index < len(sizes) else size
