"""Whether two values are the same but for rounding. Another shape means other kernels."""

from __future__ import annotations

import math
from typing import Any

from cuda_graphkit.cache.checks.constants import are_equal, is_constant
from cuda_graphkit.cache.checks.rules import rule_of
from cuda_graphkit.cache.checks.watch import Watch
from cuda_graphkit.cache.features.buckets.trees import is_transparent, padding_of

# As shares of a result's largest value. Single precision's allows for TF32.
DOUBLE, SINGLE, HALF, COARSER = 1e-8, 2e-3, 1.5e-2, 5e-2


def _tolerance_for(epsilon: float) -> float:
    return DOUBLE if epsilon < 1e-10 else SINGLE if epsilon < 1e-5 else HALF if epsilon < 2e-3 else COARSER


def working_tolerance(watch: Watch) -> float:
    """A result is no more exact than the coarsest numbers that went into it."""
    types = {str(record.array.dtype) for record in watch.snapshot.arrays if record.array}
    names = watch.walk.reach.users_names
    if any(each.startswith(("bfloat", "float8")) for each in types) or any(
        library.lowers_precision(names) for library in watch.libraries
    ):
        return COARSER
    return (
        HALF if "float16" in types else SINGLE if not types.isdisjoint(("float32", "complex64")) else DOUBLE
    )


def difference(wanted: Any, found: Any, working: float, chosen: float | None) -> str | None:
    """A `chosen` tolerance takes the place of the `working` one and of the type's own."""
    if (padding := padding_of(wanted)) is None or type(padding_of(found)) is not type(padding):
        if type(wanted) is not type(found):
            return f"is a {type(found).__name__} instead of a {type(wanted).__name__}"
        if not (wanted is found or is_constant(wanted) or is_transparent(rule_of(wanted))):
            return f"is a {type(wanted).__name__}, which can be neither cut nor compared"
        is_near = isinstance(wanted, float) and math.isclose(
            wanted, found, rel_tol=working if chosen is None else chosen
        )
        is_same = is_near or not is_constant(wanted) or are_equal(wanted, found)
        return None if is_same else f"is {found!r} instead of {wanted!r}"
    if (layout := padding.layout(wanted)) != (other := padding.layout(found)):
        return f"has the shape {other[0]} of {other[1]} instead of {layout[0]} of {layout[1]}"
    deviation, epsilon = (0.0, 0.0) if 0 in layout[0] else padding.deviation(wanted, found)
    if not epsilon:
        return "has other values" if deviation else None
    is_near = deviation <= (max(working, _tolerance_for(epsilon)) if chosen is None else chosen)
    return None if is_near else f"differs by {deviation:.2g} of its largest value"
