"""Processes that prepare their cases side by side, and are then timed one at a time."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

_held: dict[object, Any] = {}


def _make(key: object, cls: Callable[..., Any], args: tuple[Any, ...]) -> None:
    _held[key] = cls(*args)


def _call(key: object, method: str, args: tuple[Any, ...]) -> Any:
    return getattr(_held[key], method)(*args)


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def end_processes() -> None:
    """They hold nothing worth a clean exit, and one of them can hang in it."""
    for process in multiprocessing.active_children():
        process.kill()


class Remote:
    """An object in another process, which makes it as soon as it can."""

    def __init__(self, process: ProcessPoolExecutor, cls: Callable[..., Any], *args: Any) -> None:
        self.process = process
        self.made: Future[None] = process.submit(_make, id(self), cls, args)

    def ask(self, method: str, *args: Any) -> Any:
        self.made.result()
        return self.process.submit(_call, id(self), method, args).result()
