"""CuPy's thin wrappers of the runtime and the driver, which take streams and events as bare integers."""

from __future__ import annotations

import functools
import re
from typing import Any

import cupy

from cuda_graphkit.interop.base import Enqueuer, Parameter

# They have no `__signature__`, but each docstring starts with one in Cython's syntax.
SIGNATURE = re.compile(
    r"(?:mem(?:cpy|set)\w*Async|\w*[lL]aunch\w*|streamAddCallback|eventRecord|streamWaitEvent)\((.*)\)"
)


def _parameter(signature: str, name: str) -> Parameter | None:
    declared = enumerate(signature.split(","))
    return next((Parameter(at, name) for at, each in declared if each.endswith(f" {name}")), None)


@functools.cache
def enqueuers() -> dict[Any, Enqueuer]:
    return {
        function: Enqueuer(stream, _parameter(signature[1], "event"))
        for module in (cupy.cuda.runtime, cupy.cuda.driver)
        for function in vars(module).values()
        if callable(function) and (signature := SIGNATURE.match(function.__doc__ or ""))
        if (stream := _parameter(signature[1], "stream"))
    }
