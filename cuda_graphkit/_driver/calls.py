"""Driver calls for cold paths, made through cuda-bindings."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda_graphkit._driver.api import error_for, load

CAPTURE_MODES = {"global": 0, "thread_local": 1, "relaxed": 2}
NON_BLOCKING = 1
EVENT_WITHOUT_TIMING = 2
DEVICE_MEMORY = 2
NOT_READY = 600


def bindings() -> Any:
    load()
    return sys.modules["cuda.bindings.driver"]


def call(name: str, *args: object) -> Any:
    """Call a driver function, and return what it gives besides its status."""
    status, *results = getattr(bindings(), name)(*args)
    if status:
        raise error_for(status, name)
    return results[0] if len(results) == 1 else results


def begin_capture(stream: int, mode: str = "thread_local") -> None:
    call("cuStreamBeginCapture", stream, bindings().CUstreamCaptureMode(CAPTURE_MODES[mode]))


def order_streams(first: int, then: int) -> None:
    """Make `then` wait for what `first` holds now. Under capture, this draws `then` into the capture."""
    event = call("cuEventCreate", EVENT_WITHOUT_TIMING)
    try:
        call("cuEventRecord", event, first)
        call("cuStreamWaitEvent", then, event, 0)
    finally:
        bindings().cuEventDestroy(event)


def memory_type(address: int) -> int:
    """The ``CUmemorytype`` of an address, or 0 if the driver does not know it."""
    driver = bindings()
    failed, kind = driver.cuPointerGetAttribute(
        driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address
    )
    return 0 if failed else int(kind)


def current_architecture() -> str:
    """Return the name of the current device's architecture, such as "sm_90"."""
    kinds, device = bindings().CUdevice_attribute, call("cuCtxGetDevice")
    major = call("cuDeviceGetAttribute", kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = call("cuDeviceGetAttribute", kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    return f"sm_{major}{minor}"


@contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """Let this thread allocate, free and query without invalidating any open capture."""
    relaxed = bindings().CUstreamCaptureMode(CAPTURE_MODES["relaxed"])
    previous = call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", previous)
