"""CuPy's thin wrappers of the runtime and the driver, which take a stream as a bare integer."""

from __future__ import annotations

import functools
import re
from typing import Any

import cupy

from cuda_graphkit.interop.base import StreamArgument

# They have no `__signature__`, but each docstring starts with one in Cython's syntax.
SENDS_WORK = re.compile(r"(?:mem(?:cpy|set)\w*Async|\w*[lL]aunch\w*|streamAddCallback)\((.*?)\bstream\b")


@functools.cache
def enqueuers() -> dict[Any, StreamArgument]:
    return {
        function: StreamArgument(before_stream[1].count(","), "stream")
        for module in (cupy.cuda.runtime, cupy.cuda.driver)
        for function in vars(module).values()
        if callable(function) and (before_stream := SENDS_WORK.match(function.__doc__ or ""))
    }
