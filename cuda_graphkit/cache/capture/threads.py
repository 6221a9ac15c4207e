"""Holds the process's other Python threads still while the default stream is forbidden."""

from __future__ import annotations

import dis
import re
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from cuda_graphkit.cache.capture._parking import hook_other_threads, unhook_other_threads
from cuda_graphkit.cache.checks.origins import Origin, origin_of_namespace

LONGEST_GATHERING = 0.02
LONGEST_STALL = 0.25
WAITS = re.compile(r"_?(acquire|wait|sleep|select|poll|recv\w*|accept|read\w*|input|join|run_backward)")
# Packages whose service threads never use the GPU.
BYSTANDERS = (
    "IPython",
    "ipykernel",
    "zmq",
    "debugpy",
    "_pydev",
    "pydevd",
    "tqdm",
    "torch._inductor.compile_worker",
)


def _other_frames() -> dict[int, FrameType]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames


def is_alone() -> bool:
    def is_bystander(thread: threading.Thread) -> bool:
        origin = getattr(thread, "_target", None) or thread
        return str(getattr(origin, "__module__", "")).startswith(BYSTANDERS)

    return _other_frames().keys() <= {each.ident for each in threading.enumerate() if is_bystander(each)}


def _is_waiting(frame: FrameType) -> bool:
    """Whether the compiled code that this frame is in leaves the GPU alone."""
    code = frame.f_code
    if str(frame.f_globals.get("__name__")).startswith(BYSTANDERS):
        return True
    if origin_of_namespace(frame.f_globals) is Origin.STANDARD:
        return code.co_name != "run"  # which calls a thread's target
    offsets = [range(first, end) for first, end, line in code.co_lines() if line == frame.f_lineno]
    on_the_line = (
        each for each in dis.get_instructions(code) if any(each.offset in part for part in offsets)
    )
    return any(WAITS.fullmatch(str(each.argval)) for each in on_the_line)


class Parking:
    """A thread that wakes waits here. If the capture stops making `progress`, it may be waiting for that
    thread, which then calls `give_up` and goes on.
    """

    def __init__(self, progress: Callable[[], int], give_up: Callable[[], object]) -> None:
        self.progress, self.give_up = progress, give_up
        self._parked: set[int] = set()
        self._is_hooked = False
        self._over = threading.Event()

    def begin(self) -> bool:
        """False if some thread stays inside compiled code that may be using the GPU."""
        self._is_hooked = hook_other_threads(self._park)
        deadline = time.monotonic() + LONGEST_GATHERING
        while self._is_hooked and time.monotonic() < deadline:
            if all(thread in self._parked or _is_waiting(frame) for thread, frame in _other_frames().items()):
                return True
            time.sleep(2e-4)
        self.end()
        return False

    def end(self) -> None:
        self._over.set()
        if self._is_hooked:
            self._is_hooked = False
            unhook_other_threads()

    def _park(self) -> None:
        self._parked.add(threading.get_ident())
        before = self.progress()
        while not self._over.wait(LONGEST_STALL):
            if before == (before := self.progress()):
                self.give_up()
                self._over.set()
