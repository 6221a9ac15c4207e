"""What else can run in the process during a call: other threads, and signal handlers."""

from __future__ import annotations

import signal
import sys
import threading
from types import FrameType

from cuda_graphkit._interrupts import handler_of
from cuda_graphkit.cache.state.convention import definition_of
from cuda_graphkit.cache.state.origins import Origin, origin_of_namespace

# The service threads of these packages use neither the GPU nor a program's objects.
BYSTANDERS = (
    *("IPython", "ipykernel", "zmq", "debugpy", "_pydev", "pydevd"),
    *("tqdm", "execnet", "torch._inductor.compile_worker"),
)


def _is_bystander(frame: FrameType | None) -> bool:
    """Judges by the outermost code that is not the standard library's, which started the thread's work."""
    module = ""
    while frame is not None:
        if origin_of_namespace(frame.f_globals) is not Origin.STANDARD:
            module = str(frame.f_globals.get("__name__"))
        frame = frame.f_back
    return module.startswith(BYSTANDERS)


def _other_threads() -> list[FrameType]:
    """The innermost frame of each other Python thread that may do the program's work."""
    frames, main = sys._current_frames(), threading.main_thread().ident
    del frames[threading.get_ident()]
    return [frame for thread, frame in frames.items() if thread == main or not _is_bystander(frame)]


def is_alone() -> bool:
    return not _other_threads()


def are_others_idle() -> bool:
    """Whether each is inside the standard library, as while it waits for a lock, a queue or a socket."""
    return all(
        origin_of_namespace(frame.f_globals) is Origin.STANDARD and frame.f_code.co_name != "run"
        for frame in _other_threads()
    )


def signal_handler_codes() -> set[int]:
    """The identities of the handlers' code objects, if they run on this thread."""
    if threading.current_thread() is not threading.main_thread():
        return set()
    handlers = filter(callable, map(handler_of, range(1, signal.NSIG)))
    return {id(code) for code in map(definition_of, handlers) if code is not None}
