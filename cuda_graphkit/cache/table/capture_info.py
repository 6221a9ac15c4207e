"""The facts that an entry keeps about its capture."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from cuda_graphkit.cache.trace.trace import Trace

_serials = itertools.count()


@dataclass(frozen=True)
class CaptureInfo:
    """The data needed to capture a call again. Its first `moving` operands are the arrays that may move."""

    trace: Trace
    moving: int
    replaced: tuple[int, ...]  # the positions of the moving arrays that the call drops from its state
    serial: int = field(default_factory=_serials.__next__)
