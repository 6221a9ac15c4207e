"""What an adapter can tell the rest of the package about its library."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

HOST = -1
UNKNOWN_DEVICE = -2

Region = tuple[int, int]  # first address, and one past the last


class Uncacheable(Exception):
    """This call has to run eagerly. The message says why, and what would help."""


class Handles(NamedTuple):
    graph: int = 0
    executable: int = 0
    node: int = 0


class ArrayInfo(NamedTuple):
    """Strides are in bytes, and None means row-major. `dtype` is anything hashable that names the type."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: Any
    itemsize: int
    device: int


@dataclass(frozen=True)
class AsArray:
    """Compare by address, shape, strides, dtype and device."""

    describe: Callable[[Any], ArrayInfo]
    # Quicker than `describe`: the type's DLPack exchange capsule, or NumPy-like attributes
    # and the type of `.data`, which has `ptr` and `device_id`.
    exchange_api: object = None
    data_pointer: type | None = None
    row_major_flag: str | None = None  # says that `size`, `ndim` and len() can stand in for the tuples
    # More to compare, read only if this attribute is true or the layout is unusual.
    flag: str | None = None
    extra: Callable[[Any], object] | None = None


@dataclass(frozen=True)
class AsValue:
    """Compare whatever `getter` returns."""

    getter: Callable[[Any], object]


@dataclass(frozen=True)
class AsFields:
    """Compare these attributes."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class AsState:
    """Compare by identity, all instance attributes, and the code of `method`."""

    method: str | None = None


Rule = AsArray | AsValue | AsFields | AsState


class Setting(NamedTuple):
    """Ambient state that changes what a library enqueues. `detail` is read only while it is on."""

    name: str
    is_on: Callable[[], object]
    detail: Callable[[], object] | None = None


class Scope:
    """One library's part in one capture, and afterwards the owner of that capture's temporaries."""

    def redirect(self, stack: ExitStack) -> None:
        """Send this thread's allocations here until `stack` closes."""

    def begin(self) -> bool:
        """Return True if the library has begun the driver's capture itself."""
        return False

    def end(self) -> None:
        """Called once the driver's capture has ended, whether or not it succeeded."""

    def undo(self) -> None:
        """The captured work will never run: take back what it did on the host."""

    def objection(self, kernel_names: Iterable[str]) -> str | None:
        """Why a graph of these kernels must not be replayed."""
        return None

    def regions(self) -> list[Region]:
        return []

    def prepare_first_launch(self) -> Callable[[], object] | None:
        """Do what must precede a launch, and return how to do it again if later launches need it."""
        return None

    def writes(self) -> tuple[Callable[[tuple[Any, ...]], object], list[Any]] | None:
        """The arrays that the capture changed in place, and how to tell the library after a replay."""
        return None

    def replaced(self) -> list[Any]:
        """Arrays that the capture replaced, and that no opaque kernel argument can refer to."""
        return []

    def reattach(self) -> None:
        """Put the replacements of `replaced` back where the capture left them."""

    def release(self) -> None:
        """No launch is in flight and no capture is open: free the memory."""


class Library:
    """An adapter. Every method has a default that means "nothing to say"."""

    name = ""
    settings: tuple[Setting, ...] = ()
    has_current_stream = False
    # Without a current stream, a label looks for these among the variables of the code that it marks.
    passed_stream_types: tuple[type, ...] = ()
    # Quicker than `current_stream` where the device is known: either will do.
    exchange_api: object = None
    stream_on_device: Callable[[int], object] | None = None

    def graph_handles(self, obj: Any) -> Handles | None:
        """The handles that `obj` holds now (all 0 once it is closed), or None if it is no graph."""
        return None

    def capture_token(self, obj: Any) -> object:
        """A value that changes when `obj` is reused for another graph."""
        return None

    def stream_reader(self, cls: type) -> Callable[[Any], Any] | None:
        return None

    def closed_flag(self, cls: type) -> str | None:
        """For a stream whose handle never changes, the attribute that is True once it is closed."""
        return None

    def rule(self, cls: type) -> Rule | None:
        return None

    def current_stream(self) -> object | None:
        """The calling thread's stream, or None while the library has not touched the GPU."""
        return None

    def label_modules(self, model: Any, label: Callable[..., Any]) -> ExitStack | None:
        """Put each part of `model` inside `label(path)`, and return what undoes that."""
        return None

    def is_on_stream(self, stream: int) -> bool:
        """False if the library would enqueue elsewhere unless told."""
        return True

    def on_stream(self, stream: int) -> AbstractContextManager[object]:
        return nullcontext()

    def scope(self, stream: int, arrays: Sequence[Any], previous: Scope | None) -> Scope | None:
        """Prepare for a capture on `stream`. Memory may be shared with `previous`, which is being retired."""
        return None

    def copier(self, array: Any, stream: int) -> Callable[[], Any]:
        """Return a function that copies `array` on `stream`, keeping a dense array's strides."""
        raise NotImplementedError

    def objection_to_input(self, array: Any) -> str | None:
        return None

    def objection_to_result(self, array: Any) -> str | None:
        return None

    def meaningful_bytes(self, type_name: str, size: int) -> slice | None:
        """The part of a C++ kernel argument that is known to hold no padding."""
        return None

    def trim(self) -> None:
        """Give released memory back to the device."""


class StreamHandle(NamedTuple):
    """A bare handle in the form that libraries accept."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle
