"""What a library can tell of the memory that its operators touch, for ``overlap=True``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

from cuda_graphkit.interop.base import Region


class Operator(NamedTuple):
    """One that added `nodes` to a capture. They are counted through all of its segments."""

    name: str
    nodes: range
    reads: Sequence[Region]
    writes: Sequence[Region]
    is_known: bool  # otherwise it may touch anything


class OperatorLog:
    """Notes the operators of one capture, and delays the reuse of the memory that they are done with."""

    def record(self, stack: ExitStack, hide: Callable[[Callable[..., Any]], object]) -> None:
        """Until `stack` closes. What runs below a function that is given to `hide` is not watched."""
        raise NotImplementedError

    def paused(self) -> AbstractContextManager[object]:
        return nullcontext()

    def operators(self) -> Sequence[Operator]:
        """After the capture, in order. Raises Uncacheable if some of their memory is not known."""
        raise NotImplementedError

    def block_around(self, address: int, operator: Operator) -> Region | None:
        """What the library's allocator had handed out there when `operator` ran. Ask in their order.

        An empty region means free memory, and None that the memory is not the allocator's.
        """
        return None

    def declares_all(self, kernel_name: str) -> bool:
        """Whether any other address in this kernel's structs can only be a stale word in their padding."""
        return False
