"""The adapter for cuda.bindings, whose driver and runtime modules deal in bare handles."""

from __future__ import annotations

import re
from collections.abc import Callable
from types import FrameType
from typing import Any

from cuda_graphkit.interop.base import USES_BARE_EVENTS, AsConstant, Handles, Rule, Uncacheable
from cuda_graphkit.interop.library import Library

RUNTIME_NAMES = {
    "cudaGraph_t": "CUgraph",
    "cudaGraphExec_t": "CUgraphExec",
    "cudaGraphNode_t": "CUgraphNode",
    "cudaStream_t": "CUstream",
    "cudaKernel_t": "CUkernel",
    "cudaFunction_t": "CUfunction",
}
HANDLE_FIELDS = {"CUgraph": "graph", "CUgraphExec": "executable", "CUgraphNode": "node"}
ENQUEUES = re.compile(r"cu\w*(Launch|Mem(cpy|set)|WriteValue|BatchMemOp|AddCallback|EventRecord|StreamWait)")


def _driver_name(cls: type) -> str | None:
    if not str(cls.__module__).startswith("cuda.bindings"):
        return None
    return RUNTIME_NAMES.get(cls.__name__, cls.__name__)


def handle_type(obj: object) -> str | None:
    """Return the driver's name for the type of a cuda.bindings object, such as "CUgraph"."""
    return _driver_name(type(obj))


class Bindings(Library):
    """The adapter for cuda.bindings. It is always loaded, since this package depends on that one."""

    name = "cuda.bindings"
    packages = ("cuda",)
    default_stream_names = ("CU_STREAM_LEGACY", "cudaStreamLegacy")

    def graph_handles(self, obj: Any) -> Handles | None:
        field = HANDLE_FIELDS.get(handle_type(obj) or "")
        return Handles(**{field: int(obj)}) if field else None

    def stream_reader(self, cls: type) -> Callable[[Any], Any] | None:
        return int if _driver_name(cls) == "CUstream" else None

    def may_enqueue(self, function: Any) -> bool:
        module = (
            str(getattr(function, "__module__", "")) if "cython_function" in type(function).__name__ else ""
        )
        return module.startswith("cuda.bindings") and bool(ENQUEUES.match(function.__name__))

    def refusal_for_call(self, called: Any, frame: FrameType) -> Uncacheable | None:
        return USES_BARE_EVENTS if self.may_enqueue(called) and "Event" in called.__name__ else None

    def rule(self, cls: type) -> Rule | None:
        # Function handles stay compared by identity: an unloaded function's address is reused.
        return AsConstant(int) if _driver_name(cls) == "CUdeviceptr" else None
