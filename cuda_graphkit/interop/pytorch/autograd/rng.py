"""Lets a checkpoint inside the function draw the forward pass's random numbers again.

Under capture the generator's offset counts from the start of the graph. A checkpoint keeps such an offset,
and goes back to it in the backward pass, which is another graph or none.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from cuda_graphkit.interop._intercept import intercept
from cuda_graphkit.interop.base import Uncacheable

LAYOUT = struct.Struct("Qq")
SMALLEST_DRAW = 4


class Position(NamedTuple):
    """The state of a generator."""

    seed: int
    offset: int


def _position(state: Any) -> Position:
    return Position(*LAYOUT.unpack(bytes(state.tolist())))


def _state(seed: int, offset: int) -> Any:
    return torch.frombuffer(bytearray(LAYOUT.pack(seed, offset)), dtype=torch.uint8)


class CheckpointStates:
    """The states of the default generator that the checkpoints in one capture have saved."""

    def __init__(self) -> None:
        self.generator = torch.cuda.default_generators[torch.cuda.current_device()]
        self.kept: list[tuple[Any, int]] = []
        self._drawn = 0
        self._start, self._present = Position(0, 0), 0

    def record(self, stack: ExitStack) -> None:
        intercept(stack, torch.cuda, "get_rng_state", self._keep)
        stack.callback(self._note_end)

    def _keep(self, get_rng_state: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state = get_rng_state(*args, **kwargs)
        self.kept.append((state, _position(state).offset))
        return state

    def _note_end(self) -> None:
        if self.kept:
            self._drawn = _position(self.generator.get_state()).offset

    def start_of_latest_replay(self) -> Position | None:
        """Return the generator's state before the replay that has just run, if a checkpoint needs it."""
        if not self.kept:
            return None
        return Position(self.generator.initial_seed(), self.generator.get_offset() - self._drawn)

    def run(self, start: Position, cached: Callable[..., Any], plain: Callable[..., Any], *args: Any) -> Any:
        """A graph counts from wherever the generator is, so it goes back to where the forward pass began."""
        self._start, self._present = start, self.generator.get_offset()
        self.generator.set_offset(start.offset)
        try:
            return (cached if start.seed == self.generator.initial_seed() else plain)(*args)
        finally:
            self.generator.set_offset(self._present)

    def around_engine(self, differentiate: Callable[[], Any]) -> Any:
        """Inside `run`, fill in the saved states, and run the engine eagerly or under capture."""
        if not self.kept:
            return differentiate()
        seed, offset = self._start
        is_capturing = torch.cuda.is_current_stream_capturing()
        for state, within in self.kept:
            state.copy_(_state(seed, within + (0 if is_capturing else offset)))
        if not is_capturing:
            self.generator.set_offset(self._present)
            gradients = differentiate()
            self._present = self.generator.get_offset()
            return gradients
        gradients = differentiate()
        if _position(self.generator.get_state()).offset:
            raise Uncacheable("it draws new random numbers beside those of a checkpoint")
        # PyTorch tells a graph where the generator is only if the graph moves it on.
        self.generator.set_state(_state(seed, SMALLEST_DRAW))
        return gradients
