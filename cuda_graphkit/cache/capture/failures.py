"""Distinguishes a failed capture from the function's own exception, and describes the failure."""

from __future__ import annotations

import dis
import linecache
import re
import traceback

from cuda_graphkit.cache.reasons import Kind, Refusal, first_line, is_out_of_memory
from cuda_graphkit.cache.state.origins import Origin, origin_of, origin_of_namespace, place, users_place
from cuda_graphkit.cache.trace._hooks import Hooks
from cuda_graphkit.cache.trace.trace import Trace

GPU_WORDS = re.compile(r"captur|cuda|cublas|cudnn|cufft|curand|cusolver|cusparse|nccl|out of memory", re.I)
HOST_READS = re.compile(r"\.(item|tolist|cpu|numpy|get|nonzero|copy_to_host)\(\)|\b(float|int|bool|print)\(")
MOVE_IT = "Move that step out of the function"
OWN_STREAM = "Enqueue on the current stream, or on the one given as stream="

ESCAPED = Refusal(
    Kind.CAPTURE_FAILED, "it sends work to a stream that is not being captured", remedy=OWN_STREAM
)


def is_raised_by_user(error: Exception) -> bool:
    """Return whether `error` comes from a `raise` statement in the user's code."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or origin_of_namespace(last.tb_frame.f_globals) is not Origin.USER:
        return False
    code = last.tb_frame.f_code.co_code  # a Cython frame has none
    return 0 <= last.tb_lasti < len(code) and dis.opname[code[last.tb_lasti]] == "RAISE_VARARGS"


def is_from_capturing(error: Exception) -> bool:
    """Return whether `error` may be a library's refusal to work under capture, unknown to the driver."""
    if is_raised_by_user(error):
        return False
    is_from_library = origin_of(type(error).__module__) is Origin.LIBRARY
    return is_from_library or (
        isinstance(error, RuntimeError | MemoryError) and bool(GPU_WORDS.search(str(error)))
    )


def refusal_for_exception(error: Exception, has_escaped: bool = False) -> Refusal:
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    where, message = users_place(frames), f"{type(error).__name__}: {first_line(error)}"
    if is_out_of_memory(error):
        return Refusal(
            Kind.OUT_OF_MEMORY, f"the device has no room for its graph ({message})", where, "Lower max_bytes"
        )
    if has_escaped:
        return Refusal(Kind.CAPTURE_FAILED, f"{ESCAPED.detail} ({message})", where, OWN_STREAM)
    frame, line = next(each for each in frames if not each[0].f_code.co_filename.endswith(".pyx"))
    read = HOST_READS.search(linecache.getline(frame.f_code.co_filename, line))
    if read and not isinstance(error, NotImplementedError):
        operation = read[0] if read[1] else f"{read[2]}()"
        is_users = origin_of_namespace(frame.f_globals) is Origin.USER
        module = "" if is_users else f" in {frame.f_globals.get('__name__')}"
        return Refusal(
            Kind.CAPTURE_FAILED, f"`{operation}`{module} reads a value to the host", where, MOVE_IT
        )
    return Refusal(Kind.CAPTURE_FAILED, f"under capture it raised {message}", where, MOVE_IT)


def refusal_for_caught(hooks: Hooks, trace: Trace, raised: Exception | None) -> Refusal | None:
    """Refuse a function that caught a capture error, and so took a path that the eager call does not."""
    for namespace, file, line, text in hooks.capture_errors:
        was_reraised = raised is not None and text == BaseException.__str__(raised)
        if origin_of_namespace(namespace) is Origin.USER and not (was_reraised or text in trace.eager_errors):
            detail = f"under capture it raised an error, and caught it ({text.splitlines()[0]})"
            return Refusal(Kind.CAPTURE_FAILED, detail, place(file, line), MOVE_IT)
    return None


def refusal_for_capture(error: Exception) -> Refusal:
    remedy = "Do not wait for the device inside the function, and let other streams rejoin its own"
    return Refusal(Kind.CAPTURE_FAILED, first_line(error), remedy=remedy)
