"""Does the work of rng.py on PyTorch 2.8 and 2.9, which cannot get or set a generator's state under capture.

The offsets that the checkpoints save are measured in the warm-up instead, where the same kernels draw the
same amounts. In the captured backward pass, each checkpoint draws from a generator of its own, which is set
to that offset before each launch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from cuda_graphkit.interop._intercept import intercept
from cuda_graphkit.interop.base import Uncacheable
from cuda_graphkit.interop.pytorch.autograd.rng import CheckpointStates, Position, default_generator, state_at

UNLIKE_WARM_UP = "its checkpoints differ from those of its warm-up", "Upgrade to PyTorch 2.10"
NESTED = "it has a checkpoint inside another", "Upgrade to PyTorch 2.10"


def measure_offsets(stack: ExitStack, offsets: list[int]) -> None:
    """Append the generator's offset whenever its state is saved, and once more when `stack` closes."""

    def note(get_rng_state: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state = get_rng_state(*args, **kwargs)
        offsets.append(Position.of(state).offset)
        return state

    def note_end() -> None:
        if offsets:
            offsets.append(default_generator().get_offset())

    intercept(stack, torch.cuda, "get_rng_state", note)
    stack.callback(note_end)


class MeasuredCheckpointStates(CheckpointStates):
    """The checkpoints' states, as `measure_offsets` has found them. They count from the first checkpoint."""

    def __init__(self, offsets: Sequence[int]) -> None:
        super().__init__()
        self._offsets = [each - offsets[0] for each in offsets]
        self.generators = tuple(torch.Generator(self._default.device) for _ in offsets[:-1])

    def _save_state(self, get_rng_state: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(self._states) == len(self.generators):
            raise Uncacheable(*UNLIKE_WARM_UP)
        self._states.append((state := state_at(0, 0), self._offsets[len(self._states)]))
        return state

    def _drawn_in_capture(self) -> int:
        if len(self._states) < len(self.generators):
            raise Uncacheable(*UNLIKE_WARM_UP)
        return self._offsets[-1]

    def run(
        self, start: Position, cached: Callable[..., Any], uncached: Callable[..., Any], *args: Any
    ) -> Any:
        for generator, (state, offset) in zip(self.generators, self._states, strict=True):
            generator.set_state(state.copy_(state_at(start.seed, start.offset + offset)))
        return cached(*args)

    def around_engine(self, differentiate: Callable[[], Any]) -> Any:
        if not (self._states and torch.cuda.is_current_stream_capturing()):
            return differentiate()
        own = self._default.graphsafe_get_state()
        unused = {id(state): each for (state, _), each in zip(self._states, self.generators, strict=True)}
        recomputing: list[Any] = []

        def get_state(*_: Any, **__: Any) -> Any:
            if recomputing:
                raise Uncacheable(*NESTED)
            return own

        def set_state(_: Any, state: Any, *__: Any, **___: Any) -> None:
            if state is not own and id(state) not in unused:
                raise Uncacheable(*NESTED)
            recomputing[:] = () if state is own else [unused.pop(id(state))]
            self._default.graphsafe_set_state(recomputing[0] if recomputing else own)

        with ExitStack() as stack:
            stack.callback(self._default.graphsafe_set_state, own)
            intercept(stack, torch.cuda, "get_rng_state", get_state)
            intercept(stack, torch.cuda, "set_rng_state", set_state)
            return differentiate()
