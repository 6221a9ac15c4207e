"""Makes work that misses the capture fail, instead of running once and never again."""

from __future__ import annotations

import threading

from cuda_graphkit._driver import calls
from cuda_graphkit.graph._stream import PER_THREAD_STREAM, is_being_captured

# Packages whose service threads never use the GPU.
BYSTANDERS = (
    "IPython",
    "ipykernel",
    "debugpy",
    "_pydev",
    "pydevd",
    "tqdm",
    "torch._inductor.compile_worker",
)


def is_only_gpu_thread() -> bool:
    def may_use_gpu(thread: threading.Thread) -> bool:
        origin = getattr(thread, "_target", None) or thread
        is_native = type(thread).__name__ == "_DummyThread"
        return not is_native and not str(getattr(origin, "__module__", "")).startswith(BYSTANDERS)

    return not any(
        may_use_gpu(each) for each in threading.enumerate() if each is not threading.current_thread()
    )


def guard_streams(capturing: int, others: set[int]) -> None:
    """Draw `others` into the capture, so that work left on one of them fails it.

    The per-thread stream joins too: it is a blocking stream, and while one of those captures, the driver
    refuses all work on the default stream. That goes for every thread, which is why the guard is optional.
    """
    for stream in (others | {PER_THREAD_STREAM}) - {0, capturing}:
        if not is_being_captured(stream):
            calls.order_streams(capturing, stream)
