"""The interface between the cache and an adapter, for a call whose results need gradients.

The autograd graph that the library builds during the capture is kept, and is called the *tape*. It is
recorded on *proxies*: new leaves on the same memory as the user's parameters and inputs, so that it leads to
none of the user's own history. The activations that it has saved lie in the CUDA graph's memory, where each
replay writes them anew. So running the tape gives the gradients of the latest replay. That backward pass is
an ordinary function, which can run eagerly or be cached in its turn.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

from cuda_graphkit.interop.base import Region, Uncacheable

# Takes a replay's results and the call's arrays, and returns the results with an autograd history.
AttachHistory = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]


class ActivationCopy(NamedTuple):
    """A copy of some regions of a graph's memory, with the offset of each region in `buffer`."""

    buffer: Any
    address: int
    offsets: dict[Region, int]


class PendingBackward(Protocol):
    """One replayed call, for as long as its backward pass may still run."""

    memory: ActivationMemory
    copy: ActivationCopy | None

    def regions(self) -> Iterable[Region]:
        """Yield the parts of the graph's memory that the backward pass still needs."""


class ActivationMemory(Protocol):
    """A forward graph's memory, which holds the activations of one call at a time."""

    def holds(self, address: int) -> bool:
        """Return whether a replay may overwrite this address."""

    def set_pending(self, call: PendingBackward) -> None:
        """Note that the memory now holds the activations of `call`."""

    def copy_out(self, regions: Iterable[Region]) -> ActivationCopy:
        """Copy `regions` to a new buffer."""

    def save(self, call: PendingBackward) -> None:
        """Set `call.copy`, because its activations are about to be overwritten."""

    def with_activations_of(self, call: PendingBackward, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` while the memory holds the activations of `call`."""


class Source(NamedTuple):
    """Where a saved array lies: the index of one of the call's arrays, and an offset from its address."""

    position: int
    offset: int


class TapeContext(Protocol):
    """The services that the cache provides to a tape when its capture has ended.

    The context numbers the call's arrays that the tape asks about. AttachHistory gets them in that order.
    """

    memory: ActivationMemory
    held: tuple[Any, ...]  # the user's objects that the tape's hooks and custom functions refer to
    disable: Callable[[Uncacheable], None]  # makes calls like this one run eagerly from then on

    def position_of(self, proxy: Any) -> int:
        """Return the number of the array that `proxy` replaces."""

    def source_of(self, address: int, end: int) -> Source | None:
        """Find the call's array, or its static input, whose storage contains this range."""

    def path_of(self, array: Any) -> str | None:
        """Return the expression by which the call reaches `array`, if it does."""

    def cache_backward(self, backward: Callable[..., Any], /) -> Callable[..., Any]:
        """Return `backward` behind a cache that copies in its `gradients` argument."""


class Tape:
    """One library's autograd graph for one capture."""

    def proxy(self, original: Any, memory: Any) -> Any:
        """Return an array on the bytes of the array `memory`, which needs gradients as `original` does."""
        raise NotImplementedError

    def record(self, stack: ExitStack) -> None:
        """Record what autograd saves until `stack` closes."""
        raise NotImplementedError

    def runs_user_code(self, results: Sequence[Any], builtins: Collection[str]) -> bool:
        """Return whether the backward pass has hooks or custom functions. The call has used `builtins`."""
        raise NotImplementedError

    def finish(self, results: Sequence[Any], context: TapeContext) -> AttachHistory:
        """Prepare the tape for replays. Raises Uncacheable if they could not give eager's gradients."""
        raise NotImplementedError


class Differentiating:
    """The part of an adapter that carries gradients across a replay."""

    def needs_gradient(self, array: Any) -> bool:
        return False

    def has_history(self, array: Any) -> bool:
        """Return whether `array` was computed under autograd, and so is not a leaf."""
        return False

    def can_copy_with_proxy(self, array: Any) -> bool:
        """Return whether an array that needs gradients can be copied into a static input."""
        return False

    def refusal_for_taping(
        self, code_ids: Collection[int], code_names: Collection[str]
    ) -> Uncacheable | None:
        """Refuse a call that ran this code, if its backward pass could not run from a tape."""
        return None

    def call_on_backward(
        self, results: Sequence[Any], action: Callable[[Uncacheable | None], object]
    ) -> None:
        """Call `action` when a backward pass reaches these eager results, with any reason to stay eager."""

    def without_history(self, results: Sequence[Any], arrays: Sequence[Any]) -> Sequence[Any]:
        """An AttachHistory whose results need gradients, but raise an error if they receive any."""
        raise NotImplementedError

    def saving_hooks(self) -> Sequence[Any]:
        """Return the caller's hooks on the arrays that autograd saves. A replay calls them too."""
        return ()

    def release_idle_memory(self) -> None:
        """Free the blocks that eager passes have left in the library's allocator, which graphs cannot use."""

    def note_saved_rng_offsets(self, stack: ExitStack, offsets: list[int]) -> None:
        """Until `stack` closes, collect the generator offsets that a warm-up's checkpoints save."""

    def tape(self, rng_offsets: Sequence[int]) -> Tape:
        """Start a tape. The capture's stream is current, and is not yet being captured."""
        raise NotImplementedError

    def scratch(self, size: int) -> tuple[Any, int]:
        """Allocate `size` bytes on the current stream. Return their owner and their address."""
        raise NotImplementedError
