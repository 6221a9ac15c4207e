"""cuda.bindings: bare handles, from its driver and runtime modules."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Mapping
from types import CodeType, ModuleType
from typing import Any

from cuda_graphkit.interop.base import AsConstant, Enqueuer, Handles, Parameter, Rule
from cuda_graphkit.interop.duties import Library

RUNTIME_NAMES = {
    "cudaGraph_t": "CUgraph",
    "cudaGraphExec_t": "CUgraphExec",
    "cudaGraphNode_t": "CUgraphNode",
    "cudaStream_t": "CUstream",
    "cudaKernel_t": "CUkernel",
    "cudaFunction_t": "CUfunction",
}
HANDLE_FIELDS = {"CUgraph": "graph", "CUgraphExec": "executable", "CUgraphNode": "node"}
MODULES = ("cuda.bindings.driver", "cuda.bindings.runtime")
ENQUEUES = re.compile(
    r"cu\w*(Launch|Mem(cpy|set)\w*Async|WriteValue|BatchMemOp|AddCallback|EventRecord|StreamWaitEvent)"
)
STREAM_PARAMETERS = {"hStream": None, "stream": None, "config": "hStream"}
EVENT_PARAMETERS = {"hEvent": None, "event": None}


def _driver_name(cls: type) -> str | None:
    if not str(cls.__module__).startswith("cuda.bindings"):
        return None
    return RUNTIME_NAMES.get(cls.__name__, cls.__name__)


def handle_type(obj: object) -> str | None:
    """The driver's name for the type of a cuda.bindings object, such as "CUgraph"."""
    return _driver_name(type(obj))


def _parameter(code: CodeType, attributes: Mapping[str, str | None]) -> Parameter | None:
    names = enumerate(code.co_varnames[: code.co_argcount])
    return next((Parameter(at, name, attributes[name]) for at, name in names if name in attributes), None)


@functools.cache
def _enqueuers_of(module: ModuleType) -> dict[Any, Enqueuer]:
    codes = {
        each: each.__code__
        for name, each in vars(module).items()
        if ENQUEUES.match(name) and hasattr(each, "__code__")
    }
    return {
        function: Enqueuer(stream, _parameter(code, EVENT_PARAMETERS))
        for function, code in codes.items()
        if (stream := _parameter(code, STREAM_PARAMETERS))
    }


class Bindings(Library):
    """The adapter for cuda.bindings, which is always there."""

    name = "cuda.bindings"
    packages = ("cuda",)
    default_stream_names = ("CU_STREAM_LEGACY", "cudaStreamLegacy")

    def graph_handles(self, obj: Any) -> Handles | None:
        field = HANDLE_FIELDS.get(handle_type(obj) or "")
        return Handles(**{field: int(obj)}) if field else None

    def stream_reader(self, cls: type) -> Callable[[Any], Any] | None:
        return int if _driver_name(cls) == "CUstream" else None

    def enqueuers(self) -> Mapping[Any, Enqueuer]:
        modules = filter(None, map(sys.modules.get, MODULES))
        return {function: where for each in modules for function, where in _enqueuers_of(each).items()}

    def rule(self, cls: type) -> Rule | None:
        # Function handles stay compared by identity: an unloaded function's address is reused.
        return AsConstant(int) if _driver_name(cls) == "CUdeviceptr" else None
