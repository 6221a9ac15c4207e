"""How a library describes its element-wise operators, for ``fuse=True``."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from cuda_graphkit.interop.base import Region

ITEM_SIZES = {"bool": 1, "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "int32": 4, "int64": 8}


class View(NamedTuple):
    """An array on the device. Its strides count elements, and `storage` identifies its block of memory."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    storage: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def span(self) -> Region:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.address, self.address + (last + 1) * ITEM_SIZES[self.dtype]

    def is_dense(self) -> bool:
        """Return whether its elements fill its span, in some order of the axes."""
        expected = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride != expected:
                return False
            expected *= size
        return True


class Formula(NamedTuple):
    """One element of an operator's result, as C++ expressions of which at least one should have eager's bits.

    In an expression, `{0}` is the first operand and `{index}` the position on the last axis. The operands are
    first converted to the dtype `common`. `T` is the type in which that is computed, which for 16 bits is
    `float`, and `R(x)` rounds to `common` and back. The result is rounded to the output's dtype.
    """

    expressions: tuple[str, ...]
    common: str
    # Equal for all calls that one comparison with eager covers. None if there is nothing to compare.
    check: object = None


COPY = "{0}"


@dataclass(eq=False)
class Step:
    """One call of an element-wise operator. Its operands broadcast to its output.

    With an `axis`, it instead joins its operands along that axis. No code can read the output's storage
    after the node with the number `last_use` has run.
    """

    name: str
    formula: Formula
    operands: tuple[View, ...]
    output: View
    axis: int | None = None
    last_use: float = math.inf
