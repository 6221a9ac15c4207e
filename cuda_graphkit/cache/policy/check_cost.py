"""Keeps a call eager if checking its state would take longer than running it."""

from __future__ import annotations

import math
from time import perf_counter

from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.checks._guards import Guards
from cuda_graphkit.cache.reasons import Kind, Refusal

NEGLIGIBLE_SECONDS = 100e-6
# A traced call runs at most this much slower than an eager one, so only close cases need a timed eager call.
TRACING_SLOWDOWN = 20


class CheckCost:
    """The time of one candidate's check, and a bound on that of its function."""

    def __init__(self) -> None:
        self.check_seconds = self.traced_seconds = math.inf

    def measure(self, guards: Guards, call: Call) -> None:
        """The first checks are slow, since they fill the guards' shortcuts and the processor's caches."""
        if math.isinf(self.check_seconds):
            for _ in range(3):
                started = perf_counter()
                guards.hold_for(call)
                self.check_seconds = min(self.check_seconds, perf_counter() - started)

    def is_in_doubt(self) -> bool:
        return math.inf > self.check_seconds > max(NEGLIGIBLE_SECONDS, self.traced_seconds / TRACING_SLOWDOWN)

    def refusal(self, eager_seconds: float) -> Refusal | None:
        if self.check_seconds < eager_seconds:
            return None
        times = f"{self.check_seconds * 1e6:.0f} us against {eager_seconds * 1e6:.0f}"
        remedy = "Pass the items that it needs as arguments, or name large containers in `ignore=`"
        return Refusal(
            Kind.TOO_LARGE, f"checking its state takes longer than running it ({times})", remedy=remedy
        )
