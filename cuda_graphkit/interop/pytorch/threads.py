"""Judges whether another thread could use PyTorch during a capture, where that would fail."""

from __future__ import annotations

import sys
import threading
import traceback
from types import FrameType, ModuleType
from typing import Any

import torch

# A thread in one of these modules may be given any function to run.
WORKER_MODULES = ("concurrent.futures.thread", "multiprocessing.pool", "socketserver", "anyio.")
# PyTorch's own threads, such as a DataLoader's, run no operators on the device.
SERVICE_MODULES = ("torch.utils.", "torch._inductor.", "torch.multiprocessing.", "torch.distributed.")


def _is_in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def other_threads() -> list[FrameType]:
    """Return the top frame of each other thread, except one that waits for this thread's backward pass."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    waiting = "_engine_run_backward" if _is_in_backward_pass() else None
    return [each for each in frames.values() if each.f_code.co_name != waiting]


def _has_imported_torch(namespace: dict[str, Any]) -> bool:
    modules = (each for each in list(namespace.values()) if type(each) is ModuleType)
    return any(each.__name__.partition(".")[0] == "torch" for each in modules)


def could_others_use_torch() -> bool:
    """Return whether another thread runs code that has imported PyTorch, or is a server's idle worker.

    A capture outside the main thread is assumed to be in a server. Otherwise idle workers are assumed to
    belong to a logger or a compiler, as in a training script.
    """
    is_server = threading.current_thread() is not threading.main_thread() and not _is_in_backward_pass()
    for top in other_threads():
        for frame, _ in traceback.walk_stack(top):
            module = str(frame.f_globals.get("__name__"))
            if is_server and module.startswith(WORKER_MODULES):
                return True
            if not module.startswith(SERVICE_MODULES) and _has_imported_torch(frame.f_globals):
                return True
    return False
