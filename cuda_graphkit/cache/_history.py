"""What one key remembers about its misses, to explain them and to warn once."""

from __future__ import annotations

import itertools
import sys
import warnings

from cuda_graphkit.cache._convention import Convention
from cuda_graphkit.cache._explain import differences
from cuda_graphkit.errors import EagerFallbackWarning

MOST_WARNINGS = 32

_serials = itertools.count()


class History:
    convention = Convention()
    latest: bytes | None = None
    change: tuple[bytes, bytes] | None = None
    note: str | None = None
    warned: tuple[str, ...] = ()
    rebinding_fails = unguarded = False

    def __init__(self) -> None:
        self.serial = next(_serials)

    def explain(self) -> str:
        lines = differences(*self.change, self.convention.positional) if self.change else []
        if self.note:
            lines.append(self.note)
        lines = lines or ["nothing has changed since the first call, which was the warm-up"]
        if self.unguarded:
            lines.append(
                "it was captured beside other threads, so work sent to another stream would go unnoticed"
            )
        return "\n".join(lines)

    def warn_once(self, key: object, reason: str) -> None:
        # Sizes and addresses in a reason vary from call to call.
        kind = "".join(itertools.takewhile(lambda character: not character.isdigit(), reason))
        if kind in self.warned or len(self.warned) >= MOST_WARNINGS:
            return
        self.warned += (kind,)
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("cuda_graphkit."):
            frame, level = frame.f_back, level + 1
        warnings.warn(f"{key!r} runs eagerly: {reason}.", EagerFallbackWarning, stacklevel=level)
