"""Compares two results up to rounding, which differs because other shapes and types run other kernels."""

from __future__ import annotations

import cmath
from collections.abc import Iterable, Mapping
from numbers import Integral, Number
from typing import Any, NamedTuple

from cuda_graphkit.cache.features.trees import is_transparent, padding_of
from cuda_graphkit.cache.state.constants import are_equal, is_constant
from cuda_graphkit.cache.state.rules import rule_of
from cuda_graphkit.cache.trace.tracer import Tracer
from cuda_graphkit.interop.padding import Padding

# Tolerances, as shares of a result's largest value. SINGLE allows for TF32.
DOUBLE, SINGLE, HALF, COARSER = 1e-8, 2e-3, 1.5e-2, 5e-2


class Tolerance(NamedTuple):
    """How far two results may differ, as a share of the largest value."""

    working: float  # from `working_tolerance`
    chosen: float | None  # if given, it replaces the default
    factor: float  # scales the default

    def for_type(self, epsilon: float) -> float:
        """Return the tolerance for values of a type with this epsilon."""
        own = DOUBLE if epsilon < 1e-10 else SINGLE if epsilon < 1e-5 else HALF if epsilon < 2e-3 else COARSER
        return self.factor * max(self.working, own) if self.chosen is None else self.chosen


def working_tolerance(tracer: Tracer) -> float:
    """Return the tolerance of the coarsest type that a call used, since no result is more exact."""
    types = {str(record.array.dtype) for record in tracer.snapshot.arrays if record.array}
    names = tracer.trace.users_names
    is_autocast = any(library.lowers_precision(names) for library in tracer.libraries)
    if is_autocast or any(each.startswith(("bfloat", "float8")) for each in types):
        return COARSER
    if "float16" in types:
        return HALF
    return DOUBLE if types.isdisjoint(("float32", "complex64")) else SINGLE


def largest(arrays: Iterable[Any]) -> float:
    """Return the largest finite magnitude in any of the arrays."""
    return max((padding.largest(each) for each in arrays if (padding := padding_of(each))), default=0.0)


def first_difference(
    wanted: Mapping[str, Any], found: Mapping[str, Any], tolerance: Tolerance, scale: float = 0.0
) -> str | None:
    """Describe the first value, by its path, that differs by more than the tolerance.

    A nonzero `scale` takes the place of each array's own largest value.
    """
    for path in (*wanted, *found):
        if path not in found or path not in wanted:
            return f"`{path}` is there in only one of them"
    for path, value in wanted.items():
        padding = padding_of(value)
        if padding is not None and type(padding_of(found[path])) is type(padding):
            text = _array_difference(padding, value, found[path], tolerance, scale)
        else:
            text = _value_difference(value, found[path], tolerance.for_type(0))
        if text:
            return f"`{path.removesuffix('[...]')}` {text}"
    return None


def _array_difference(
    padding: Padding, wanted: Any, found: Any, tolerance: Tolerance, scale: float
) -> str | None:
    if (layout := padding.layout(wanted)) != (other := padding.layout(found)):
        return f"has the shape {other[0]} of {other[1]} instead of {layout[0]} of {layout[1]}"
    gap, epsilon = (0.0, 0.0) if 0 in layout[0] else padding.deviation(wanted, found)
    if not (gap and epsilon):
        return "has other values" if gap else None
    share = gap / (scale or padding.largest(wanted) or 1.0)
    return None if share <= tolerance.for_type(epsilon) else f"differs by {share:.2g} of the largest value"


def _value_difference(wanted: Any, found: Any, tolerance: float) -> str | None:
    if isinstance(wanted, Number) and (padding := padding_of(found)) and not padding.layout(found)[0]:
        found = type(wanted)(found.item())  # type: ignore[call-arg]  # it was computed from a number's array
    if type(wanted) is not type(found):
        return f"is a {type(found).__name__} instead of a {type(wanted).__name__}"
    if type(wanted) is bytearray:
        return None if wanted == found else "has other bytes"
    if not is_constant(wanted):
        is_known = wanted is found or is_transparent(rule_of(wanted))
        return None if is_known else f"is a {type(wanted).__name__}, which can be neither cut nor compared"
    is_inexact = isinstance(wanted, Number) and not isinstance(wanted, Integral)
    is_near = is_inexact and cmath.isclose(wanted, found, rel_tol=tolerance)
    return None if is_near or are_equal(wanted, found) else f"is {found!r} instead of {wanted!r}"
