"""The interface through which a library reports its operators, for ``overlap=True`` and ``fuse=True``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

from cuda_graphkit.interop.base import Region
from cuda_graphkit.interop.elementwise import Step


class Operator(NamedTuple):
    """One call of an operator under capture. Its `nodes` are numbered consecutively across segments."""

    name: str
    nodes: range
    reads: Sequence[Region]
    writes: Sequence[Region]
    is_known: bool  # False if the operator may touch any memory
    step: Step | None = None  # set if it is element-wise, and the log was asked for steps


class OperatorLog:
    """Records the operators of one capture, and delays the reuse of the memory that they free."""

    def record(self, stack: ExitStack, hide: Callable[[Callable[..., Any]], object]) -> None:
        """Record until `stack` closes. `hide(function)` keeps the log's own code out of the call's trace."""
        raise NotImplementedError

    def paused(self) -> AbstractContextManager[object]:
        return nullcontext()

    def operators(self) -> Sequence[Operator]:
        """Return the finished capture's operators in order. Raise Uncacheable if the log is incomplete."""
        raise NotImplementedError

    def block_around(self, address: int, operator: Operator) -> Region | None:
        """Return the block that held `address` when `operator` ran. Ask in the order of the operators.

        An empty region means free memory, and None that the memory is not the allocator's.
        """
        return None

    def declares_all(self, kernel_name: str) -> bool:
        """Return whether a kernel uses only its operator's arrays, so other addresses are stale padding."""
        return False

    def sample_step(self, step: Step) -> Step:
        """Return `step` with the layouts that `has_eagers_bits` will give it."""
        raise NotImplementedError

    def has_eagers_bits(self, step: Step, prepare: Callable[[Step], Callable[[], object]]) -> bool:
        """Compare the step's operator on samples with a kernel of ours, whose launch `prepare` returns."""
        raise NotImplementedError
