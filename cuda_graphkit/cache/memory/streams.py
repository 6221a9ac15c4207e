"""The cache's own streams."""

from __future__ import annotations

import weakref
from collections import defaultdict
from typing import Any

from cuda_graphkit._driver import calls

NON_BLOCKING = 1

_unused: defaultdict[int, list[int]] = defaultdict(list)


class SideStream:
    """For capturing where the caller's stream cannot be captured, and for fences.

    Each launch stream has its own, because libraries keep workspaces by stream, and graphs on two streams may
    run at once. For the same reason the handle is passed on rather than destroyed.
    """

    def __init__(self, context_number: int) -> None:
        self.context = calls.call("cuCtxGetCurrent")
        unused = _unused[context_number]
        self.handle = unused.pop() if unused else int(calls.call("cuStreamCreate", NON_BLOCKING))
        weakref.finalize(self, unused.append, self.handle)

    def new_event(self) -> Any:
        calls.call("cuCtxPushCurrent", self.context)
        try:
            return calls.call("cuEventCreate", calls.EVENT_WITHOUT_TIMING)
        finally:
            calls.call("cuCtxPopCurrent")
