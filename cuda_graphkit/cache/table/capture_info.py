"""What a variant remembers of its capture."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from cuda_graphkit.cache.trace.trace import Trace

_serials = itertools.count()


@dataclass(frozen=True)
class CaptureInfo:
    """Enough to capture the call again. Its first `moving` operands are the arrays that may move."""

    trace: Trace
    moving: int
    replaced: tuple[int, ...]  # the positions of those that the call drops from its state
    serial: int = field(default_factory=_serials.__next__)
