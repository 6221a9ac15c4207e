"""What the cache and an adapter owe each other for a call whose results need gradients.

The capture runs on *proxies* of the arrays that need gradients, so the library's record of it, the *tape*,
leads to none of the user's. The tape outlives the capture, and reads whatever the latest replay has left in
the graph's memory. So a backward pass is a function like any other: it can run eagerly, or be cached itself.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

from cuda_graphkit.interop.base import Region, Uncacheable

# Takes a replay's new arrays and the call's own, and returns the new ones with their history.
Attach = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]


class Stash(NamedTuple):
    """A copy of regions of a graph's memory, and the offset in it of each."""

    buffer: Any
    address: int
    offsets: dict[Region, int]


class Tenant(Protocol):
    """One replayed call, for as long as its backward pass may still come."""

    backing: Backing
    stash: Stash | None

    def regions(self) -> Iterable[Region]:
        """What it still needs of the graph's memory."""


class Backing(Protocol):
    """The cache's side of one tape. It keeps the graph's memory, which has one tenant at a time."""

    def holds(self, address: int) -> bool:
        """Whether a replay may overwrite this address."""

    def admit(self, tenant: Tenant) -> None:
        """The memory holds what this call has just left there."""

    def copy_out(self, regions: Iterable[Region]) -> Stash: ...

    def put_aside(self, tenant: Tenant) -> None: ...

    def with_memory_of(self, tenant: Tenant, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` while the memory holds what `tenant` left there."""

    def cached(self, stage: Callable[..., Any], is_plain: bool, /) -> Callable[..., Any]:
        """`stage` behind a cache that feeds its `gradients`. `is_plain`: only the library's own code runs."""

    def give_up(self, objection: Uncacheable, /) -> None:
        """Calls like this one should run eagerly from now on."""


class Source(NamedTuple):
    """One of a call's arrays: its index, and an address within it or its static input."""

    position: int
    offset: int


class Tape:
    """One library's record of one capture."""

    def proxy(self, original: Any, memory: Any) -> Any:
        """An array that needs gradients as `original` does, on the bytes of the array `memory`."""
        raise NotImplementedError

    def record(self, stack: ExitStack) -> None:
        """Until `stack` closes."""
        raise NotImplementedError

    def has_foreign_code(self, results: Sequence[Any], builtins: Collection[str]) -> bool:
        """Whether the backward pass may run code, and hold objects, that are not the library's own."""
        raise NotImplementedError

    def conclude(self, results: Sequence[Any], arrays: TapedArrays, backing: Backing) -> Attach:
        """Raises Uncacheable if a replay could not give eager's gradients."""
        raise NotImplementedError


class TapedArrays(Protocol):
    """Numbers the arrays of the call that a tape needs, in the order in which Attach will get them."""

    held: tuple[Any, ...]  # the user's objects that the tape refers to

    def position_of(self, proxy: Any) -> int: ...

    def source_of(self, address: int, end: int) -> Source | None: ...

    def path_of(self, array: Any) -> str | None: ...


class Differentiating:
    """An adapter's duty to carry gradients across a replay."""

    def needs_gradient(self, array: Any) -> bool:
        return False

    def has_history(self, array: Any) -> bool:
        """Whether it was computed from arrays that need gradients, in a way that a replay can stand for."""
        return False

    def can_be_fed_by_proxy(self, array: Any) -> bool:
        return False

    def objection_to_taping(self, code_names: Collection[str]) -> Uncacheable | None:
        return None

    def call_on_backward(
        self, results: Sequence[Any], action: Callable[[Uncacheable | None], object]
    ) -> None:
        """When a backward pass reaches these eager results: with what a replay could not have done."""

    def without_history(self, results: Sequence[Any], arrays: Sequence[Any]) -> Sequence[Any]:
        """An Attach whose results need gradients, and raise an error if they get any."""
        raise NotImplementedError

    def saving_hooks(self) -> Sequence[Any]:
        """The caller's functions that see what is saved for the backward pass. A replay calls them too."""
        return ()

    def release_idle_memory(self) -> None:
        """What eager passes have left in the library's allocator is of no use to graphs."""

    def tape(self) -> Tape:
        """The capture's stream is current, and not yet being captured."""
        raise NotImplementedError

    def scratch(self, size: int) -> tuple[Any, int]:
        """Bytes on the current stream, and their address."""
        raise NotImplementedError
