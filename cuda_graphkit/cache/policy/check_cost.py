"""Keeps a call eager if checking its state would take longer than running it."""

from __future__ import annotations

import math
from time import perf_counter

from cuda_graphkit.cache.guards._guards import Guards
from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.cache.state._call import Call

NEGLIGIBLE_SECONDS = 100e-6
# A traced call runs at most this much slower than an eager one, so only close cases need timed eager calls.
TRACING_SLOWDOWN = 20
# A busy machine makes any one timing too long, so the shortest of several is used.
SAMPLES = 3


class CheckCost:
    """The time of one candidate's check, and that of its function."""

    def __init__(self) -> None:
        self.check_seconds = self.traced_seconds = math.inf
        self.eager_samples: list[float] = []

    def measure(self, guards: Guards, call: Call) -> None:
        """Time the check, unless it is already known to be cheap enough."""
        if math.isinf(self.check_seconds) or self.is_in_doubt():
            for _ in range(SAMPLES):
                started = perf_counter()
                guards.hold_for(call)
                self.check_seconds = min(self.check_seconds, perf_counter() - started)

    def is_in_doubt(self) -> bool:
        return math.inf > self.check_seconds > max(NEGLIGIBLE_SECONDS, self.traced_seconds / TRACING_SLOWDOWN)

    def needs_eager_sample(self) -> bool:
        return len(self.eager_samples) < SAMPLES

    def refusal(self) -> Refusal | None:
        eager_seconds = min(self.eager_samples)
        if self.check_seconds < eager_seconds:
            return None
        times = f"{self.check_seconds * 1e6:.0f} us against {eager_seconds * 1e6:.0f}"
        remedy = "Pass the items that it needs as arguments, or name large containers in `ignore=`"
        return Refusal(
            Kind.TOO_LARGE, f"checking its state takes longer than running it ({times})", remedy=remedy
        )
