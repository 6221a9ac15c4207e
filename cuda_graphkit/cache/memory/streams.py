"""The cache's own streams."""

from __future__ import annotations

import weakref
from collections import defaultdict
from typing import Any

from cuda_graphkit._driver import calls

_unused: defaultdict[int, list[int]] = defaultdict(list)


class SideStream:
    """A stream to capture on when the caller's cannot be captured, and to wait for launches on.

    Each launch stream has its own, because libraries keep a workspace for each stream, and graphs on two
    streams may run at once. The handle is reused and never destroyed, so those workspaces do not pile up.
    """

    def __init__(self, context_number: int) -> None:
        self.context = calls.call("cuCtxGetCurrent")
        unused = _unused[context_number]
        self.handle = unused.pop() if unused else int(calls.call("cuStreamCreate", calls.NON_BLOCKING))
        weakref.finalize(self, unused.append, self.handle)

    def new_event(self) -> Any:
        calls.call("cuCtxPushCurrent", self.context)
        try:
            return calls.call("cuEventCreate", calls.EVENT_WITHOUT_TIMING)
        finally:
            calls.call("cuCtxPopCurrent")
