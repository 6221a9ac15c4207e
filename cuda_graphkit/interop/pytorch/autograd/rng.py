"""Lets a checkpoint inside the function draw the forward pass's random numbers again.

A checkpoint saves the generator's state, and restores it in the backward pass. Under capture, the offset in
that state counts from the start of the graph, and the backward pass is another graph or none. So the saved
states are rewritten for each backward pass, from where the generator was when its forward pass began.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from cuda_graphkit.interop._intercept import intercept
from cuda_graphkit.interop.base import Uncacheable

STATE_LAYOUT = struct.Struct("Qq")
SMALLEST_DRAW = 4


class Position(NamedTuple):
    """The state of a generator on the device."""

    seed: int
    offset: int

    @classmethod
    def of(cls, state: Any) -> Position:
        return cls(*STATE_LAYOUT.unpack(bytes(state.tolist())))


def state_at(seed: int, offset: int) -> Any:
    return torch.frombuffer(bytearray(STATE_LAYOUT.pack(seed, offset)), dtype=torch.uint8)


def default_generator() -> Any:
    device = torch.cuda.current_device()  # which also makes the generators
    return torch.cuda.default_generators[device]


class CheckpointStates:
    """The states of the default generator that the checkpoints in one capture have saved."""

    generators: tuple[Any, ...] = ()  # any others that the backward pass draws from

    def __init__(self) -> None:
        self._default = default_generator()
        self._states: list[tuple[Any, int]] = []  # each with its offset within the forward pass
        self._drawn = 0  # by the whole forward pass
        # During a backward pass: where its forward pass began, and the offset that the generator returns to.
        self._start, self._present = Position(0, 0), 0

    def record(self, stack: ExitStack) -> None:
        intercept(stack, torch.cuda, "get_rng_state", self._save_state)
        stack.push(self._note_end)

    def _save_state(self, get_rng_state: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state = get_rng_state(*args, **kwargs)
        self._states.append((state, Position.of(state).offset))
        return state

    def _note_end(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._states and error is None:
            self._drawn = self._drawn_in_capture()

    def _drawn_in_capture(self) -> int:
        return Position.of(self._default.get_state()).offset

    def start_of_latest_replay(self) -> Position | None:
        """Return the generator's state before the replay that has just run, if a checkpoint needs it."""
        if not self._states:
            return None
        return Position(self._default.initial_seed(), self._default.get_offset() - self._drawn)

    def run(
        self, start: Position, cached: Callable[..., Any], uncached: Callable[..., Any], *args: Any
    ) -> Any:
        """Run a backward pass with the generator at `start`, since a graph counts from wherever that is.

        A graph also uses the present seed, so the pass runs `uncached` if that has changed meanwhile.
        """
        self._start, self._present = start, self._default.get_offset()
        self._default.set_offset(start.offset)
        try:
            return (cached if start.seed == self._default.initial_seed() else uncached)(*args)
        finally:
            self._default.set_offset(self._present)

    def around_engine(self, differentiate: Callable[[], Any]) -> Any:
        """Inside `run`, fill in the saved states, and run the engine eagerly or under capture."""
        if not self._states:
            return differentiate()
        seed, start = self._start
        is_capturing = torch.cuda.is_current_stream_capturing()
        for state, offset in self._states:
            state.copy_(state_at(seed, offset + (0 if is_capturing else start)))
        if not is_capturing:
            self._default.set_offset(self._present)
            gradients = differentiate()
            self._present = self._default.get_offset()
            return gradients
        gradients = differentiate()
        if self._drawn_in_capture():
            raise Uncacheable("it draws new random numbers beside those of a checkpoint")
        # PyTorch passes the generator's state to a graph only if the graph advances it.
        self._default.set_state(state_at(seed, SMALLEST_DRAW))
        return gradients
