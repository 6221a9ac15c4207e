"""Cuts a run of element-wise steps into the groups that each become one kernel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from cuda_graphkit.cache.features.fusion.source import Kernel, KernelWriter, Unfusable, covers
from cuda_graphkit.interop.elementwise import Formula, Step

MOST_STEPS = 48
# From this size, our kernel for a single strided operator beats the library's, whose strides are variables.
FEWEST_ELEMENTS_ALONE = 1 << 20


class Group(NamedTuple):
    """The positions of some consecutive steps in their run, and the kernel that replaces them."""

    steps: range
    kernel: Kernel


def kernel_for(steps: Sequence[Step], last_node: int, expressions: Mapping[Formula, str]) -> Kernel:
    """Write the kernel for steps that end with `last_node`. Raises Unfusable."""

    def is_overwritten(number: int) -> bool:
        output = steps[number].output
        later = (each.output for each in steps[number + 1 :])
        return any(each.storage == output.storage and covers(each, output) for each in later)

    stored = [at for at, step in enumerate(steps) if step.last_use > last_node and not is_overwritten(at)]
    return KernelWriter(steps, stored, expressions).kernel()


def _gains_alone(step: Step) -> bool:
    is_strided = not all(each.is_dense() for each in (step.output, *step.operands))
    return is_strided and step.output.size >= FEWEST_ELEMENTS_ALONE


def groups_of(
    run: Sequence[Step], last_nodes: Sequence[int], expressions: Mapping[Formula, str]
) -> Iterator[Group]:
    """Yield the longest group that starts at each step which no earlier group has taken."""
    start = 0
    while start < len(run):
        shortest, following = 1 if _gains_alone(run[start]) else 2, start + 1
        for stop in reversed(range(start + shortest, min(start + MOST_STEPS, len(run)) + 1)):
            with suppress(Unfusable):
                yield Group(
                    range(start, stop), kernel_for(run[start:stop], last_nodes[stop - 1], expressions)
                )
                following = stop
                break
        start = following
