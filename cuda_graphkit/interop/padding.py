"""The operations on arrays that buckets need: to pad them, to cut them, and to compare results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any


def corner(shape: Sequence[int]) -> tuple[Any, ...]:
    """Return the index of an array's *corner*: the part with this shape that starts at its origin."""
    return (*map(slice, shape), ...)


class Padding:
    """Pads, cuts and compares one library's arrays."""

    def layout(self, array: Any) -> tuple[tuple[int, ...], object]:
        """Return the shape and the dtype."""
        return tuple(array.shape), array.dtype

    def padded(self, array: Any, shape: tuple[int, ...], value: Any) -> Any:
        """Return a new array full of `value`, with `array` in its corner."""
        raise NotImplementedError

    def copy_back(self, array: Any, padded: Any) -> None:
        """Copy the corner of `padded`, which the function may have changed, to `array`."""
        raise NotImplementedError

    def cut(self, array: Any, shape: tuple[int, ...]) -> Any:
        """Return the corner of `array`, row-major if `array` is."""
        raise NotImplementedError

    def repeated(self, array: Any, shape: tuple[int, ...]) -> Any:
        """Return a new array, filled by cutting or repeating `array` along each axis."""
        raise NotImplementedError

    def copy(self, array: Any) -> Any:
        """Return a copy of the values, without any autograd history."""
        return array.copy()

    def deviation(self, wanted: Any, found: Any) -> tuple[float, float]:
        """Return the largest difference, and the epsilon of the type, which is 0 for an exact one."""
        raise NotImplementedError

    def largest(self, array: Any) -> float:
        """Return the largest finite magnitude in an array of an inexact type."""
        raise NotImplementedError

    def needs_backward(self, array: Any) -> bool:
        """Return whether a backward pass can start from this result."""
        return False

    def gradients(self, results: Sequence[Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the gradient of a fixed weighted sum of `results` for each of the `inputs` that has one.

        It accumulates nothing, and leaves the results fit for another backward pass.
        """
        raise NotImplementedError


class NdarrayPadding(Padding):
    """Pads, cuts and compares the arrays of a `module` that has NumPy's interface."""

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
        return float(gaps.max()), float(module.finfo(wanted.dtype).eps)

    def largest(self, array: Any) -> float:
        return float(abs(self.module.where(self.module.isfinite(array), array, 0)).max())
