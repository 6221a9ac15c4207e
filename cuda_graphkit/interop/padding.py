"""What buckets do to arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def corner(shape: Sequence[int]) -> tuple[Any, ...]:
    return (*map(slice, shape), ...)


class Padding:
    """An adapter's answers for its own arrays."""

    def layout(self, array: Any) -> tuple[tuple[int, ...], object]:
        return tuple(array.shape), array.dtype

    def padded(self, array: Any, shape: tuple[int, ...], value: Any) -> Any:
        """A new array of `value`, with `array` in its first corner."""
        raise NotImplementedError

    def copy_back(self, array: Any, padded: Any) -> None:
        raise NotImplementedError

    def cut(self, array: Any, shape: tuple[int, ...]) -> Any:
        """Its first corner, which is row-major if `array` is."""
        raise NotImplementedError

    def repeated(self, array: Any, shape: tuple[int, ...]) -> Any:
        """A new array, filled by cutting or repeating `array` along each axis."""
        raise NotImplementedError

    def deviation(self, wanted: Any, found: Any) -> tuple[float, float]:
        """The largest difference over the largest value, and the type's epsilon: 0 for an exact one."""
        raise NotImplementedError


class NdarrayPadding(Padding):
    """For the arrays of a `module` that has NumPy's interface."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def padded(self, array: Any, shape: tuple[int, ...], value: Any) -> Any:
        result = self.module.full(shape, value, array.dtype)
        result[corner(array.shape)] = array
        return result

    def copy_back(self, array: Any, padded: Any) -> None:
        if 0 not in array.strides and getattr(array.flags, "writeable", True):
            array[...] = padded[corner(array.shape)]

    def cut(self, array: Any, shape: tuple[int, ...]) -> Any:
        return array[corner(shape)].copy() if array.flags.c_contiguous else array[corner(shape)]

    def repeated(self, array: Any, shape: tuple[int, ...]) -> Any:
        for axis, size in enumerate(shape):
            array = array.take(self.module.arange(size) % array.shape[axis], axis)
        return array

    def deviation(self, wanted: Any, found: Any) -> tuple[float, float]:
        module = self.module
        if wanted.dtype.kind not in "fc":
            return float((wanted != found).any()), 0.0
        are_alike = (wanted == found) | (module.isnan(wanted) & module.isnan(found))
        gaps = abs(module.where(are_alike, 0, wanted) - module.where(are_alike, 0, found))
        scale = abs(module.where(module.isfinite(wanted), wanted, 0)).max()
        return float(gaps.max()) / (float(scale) or 1.0), float(module.finfo(wanted.dtype).eps)
