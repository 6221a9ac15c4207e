"""Finds the other threads and the signal handlers that could change Python objects during a call."""

from __future__ import annotations

import signal
import sys
import threading
from types import FrameType

from cuda_graphkit._interrupts import handler_of
from cuda_graphkit.cache.state.convention import definition_of
from cuda_graphkit.cache.state.origins import Origin, origin_of_namespace

# The service threads of these packages use neither the GPU nor a program's objects.
SERVICE_PACKAGES = (
    *("IPython", "ipykernel", "zmq", "debugpy", "_pydev", "pydevd"),
    *("tqdm", "execnet", "torch._inductor.compile_worker", "cuda_graphkit.cache.features.fusion"),
)


def _is_service_thread(frame: FrameType | None) -> bool:
    """Classify a thread by its outermost frame outside the standard library, which started its work."""
    module = ""
    while frame is not None:
        if origin_of_namespace(frame.f_globals) is not Origin.STANDARD:
            module = str(frame.f_globals.get("__name__"))
        frame = frame.f_back
    return module.startswith(SERVICE_PACKAGES)


def _other_threads() -> list[FrameType]:
    """Return the innermost frame of each other Python thread, leaving out service threads."""
    frames, main = sys._current_frames(), threading.main_thread().ident
    del frames[threading.get_ident()]
    return [frame for thread, frame in frames.items() if thread == main or not _is_service_thread(frame)]


def is_alone() -> bool:
    return not _other_threads()


def are_others_idle() -> bool:
    """Return whether every other thread is inside the standard library, as when it waits for a queue."""
    return all(
        origin_of_namespace(frame.f_globals) is Origin.STANDARD and frame.f_code.co_name != "run"
        for frame in _other_threads()
    )


def signal_handler_codes() -> set[int]:
    """Return the IDs of the signal handlers' code objects, if handlers run on this thread."""
    if threading.current_thread() is not threading.main_thread():
        return set()
    handlers = filter(callable, map(handler_of, range(1, signal.NSIG)))
    return {id(code) for code in map(definition_of, handlers) if code is not None}
