"""The terms in which adapters describe their libraries to the rest of the package."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Sequence, Set
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple, Protocol

HOST = -1
UNKNOWN_DEVICE = -2

Region = tuple[int, int]  # first address, and one past the last


class Uncacheable(Exception):
    """This call has to run eagerly: why, and what would help."""

    def __init__(self, detail: str, remedy: str = "") -> None:
        super().__init__(f"{detail}. {remedy}" if remedy else detail)
        self.detail, self.remedy = detail, remedy


ASKS_ABOUT_MEMORY = Uncacheable(
    "it looks at how much device memory is in use, which a replay would not", "Do that outside the function"
)
USES_BARE_EVENTS = Uncacheable(
    "it records or waits for an event through a bare handle, which a replay could not order with other work",
    "Use the stream and event objects of cuda.core, CuPy or PyTorch",
)


class MemoryUse(NamedTuple):
    """The bytes that an allocator could get in all, and the most that its arrays have taken at one time."""

    capacity: int
    peak: int


class Handles(NamedTuple):
    """The driver handles that another library's object holds. 0 means none."""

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

    def byte_strides(self) -> tuple[int, ...]:
        if self.strides is not None:
            return self.strides
        return tuple(itertools.accumulate(reversed(self.shape), operator.mul, initial=self.itemsize))[-2::-1]

    def span(self) -> Region:
        if 0 in self.shape:
            return self.address, self.address
        reach = [(size - 1) * stride for size, stride in zip(self.shape, self.byte_strides(), strict=True)]
        below, above = sum(each for each in reach if each < 0), sum(each for each in reach if each > 0)
        return self.address + below, self.address + above + self.itemsize

    def is_dense(self) -> bool:
        """Whether one flat copy from its address moves exactly its elements."""
        covered = self.itemsize
        for stride, size in sorted(zip(self.byte_strides(), self.shape, strict=True)):
            if size != 1 and (size == 0 or stride != covered):
                return False
            covered *= size
        return True


@dataclass(frozen=True)
class AsArray:
    """Compare by address, shape, strides, dtype and device."""

    describe: Callable[[Any], ArrayInfo]
    # Quicker than `describe`: the type's DLPack exchange capsule, or NumPy-like attributes
    # and the type of `.data`, which has `ptr` and `device_id`.
    exchange_api: object = None
    data_pointer: type | None = None
    row_major_flag: str | None = None  # says that `size`, `ndim` and len() can stand in for the tuples
    has_attributes: bool = True  # False if its ``__dict__`` holds only the library's own bookkeeping


@dataclass(frozen=True)
class AsConstant:
    """It cannot change, and two are equal if `canonical` says the same of them."""

    canonical: Callable[[Any], object] = id


@dataclass(frozen=True)
class AsFields:
    """Compare these attributes."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class AsIdentity:
    """Trust its inside, except for what `contents` lists."""

    contents: Callable[[Any], Sequence[Any]] | None = None
    owns_kernels: bool = False


@dataclass(frozen=True)
class AsMembers:
    """A plain object that shows the entries of these dicts as its attributes."""

    tables: tuple[str, ...]
    # Other dicts of its library's, on which nothing sets attributes. A model has thousands.
    bare_tables: frozenset[str] = frozenset()


@dataclass(frozen=True)
class AsGenerator:
    """A source of random numbers. `read` gives its state on the host, as something that == compares."""

    read: Callable[[Any], object]
    restore: Callable[[Any, Any], object]


@dataclass(frozen=True)
class AsEvent:
    """It owns one of the driver's events. `read` gives the handle, or 0 while there is none."""

    read: Callable[[Any], int]


Rule = AsArray | AsConstant | AsEvent | AsFields | AsIdentity | AsMembers | AsGenerator


class Field(NamedTuple):
    """A property of an array beyond its memory. `getter` is compiled code: a descriptor or a function."""

    name: str
    getter: Any
    is_writable: bool = False
    named_by: tuple[str, ...] = ()  # if any, it counts only once code that mentions one of them has run


class Setting(NamedTuple):
    """Ambient state that changes what a library enqueues."""

    name: str
    read: Callable[[], object]
    chooses_kernels: bool = False  # it has no bearing on a graph that `Library.has_no_choice` accepts
    is_mode: bool = False  # `Library.present_modes` covers it
    is_left_to_tape: bool = False  # a replay under autograd heeds it by itself
    named_by: tuple[str, ...] = ()  # if any, it counts only for code that mentions one

    def counts_for(self, code_names: Set[str]) -> bool:
        return not (self.named_by and code_names.isdisjoint(self.named_by))


class ModeSwitch(NamedTuple):
    """Hides our own reads from a library's hooks. `restore` takes what `disable` returned."""

    disable: Callable[[], Any]
    restore: Callable[[Any], object]


class Switch(NamedTuple):
    """A setting that is changed while a call lasts. Both are compiled, so no interrupt parts them."""

    on: Callable[[], object]
    off: Callable[[], object]


class Blank(NamedTuple):
    """Allocates room for an array. With `is_final` that is the array's like, and otherwise needs a view."""

    allocate: Callable[[], Any]
    is_final: bool


class DeviceMemory:
    """Bytes on the device, which last for as long as `owner` does."""

    def __init__(self, address: int, size: int, owner: object) -> None:
        self.address, self.size, self.owner = address, size, owner

    def span(self) -> Region:
        return self.address, self.address + self.size

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": (self.size,), "typestr": "|u1", "data": (self.address, False), "version": 2}


class Staging(Protocol):
    """A capture's static inputs on the host, and the device buffers that a replay uploads them to."""

    def holds(self, address: int) -> bool:
        """Whether this host address lies in a static input."""

    def stage(self, source: ArrayInfo) -> DeviceMemory | None:
        """Return a buffer that will hold the span of `source`, or None if that is not in a static input."""


class CaptureRequest(NamedTuple):
    """What an adapter needs to know about a capture that is about to begin."""

    stream: int
    is_used: bool  # the call reaches the library's code or objects
    code_names: Collection[str]  # as in Usage
    has_drawn: bool  # a default generator on the device moved during the warm-up
    generators: Sequence[Any]  # the sources of random numbers that the call reaches, of any library
    is_exclusive: bool  # with guard=True, the user keeps other threads away from the GPU


class Synchronizer(NamedTuple):
    """A function that waits for the whole device: `target.name`, and the Python code that calls it.

    With a `method`, `target.name` is a compiled class that cannot be changed, and has that function.
    """

    target: Any
    name: str
    caller: CodeType | None = None
    method: str | None = None


class Usage(NamedTuple):
    """What a captured graph refers to, for an adapter to find its library's hidden buffers in."""

    kernel_names: Collection[str]
    code_names: Collection[str]  # mentioned by the Python code that ran, or naming a type that it reached
    packages: Collection[str]  # whose code or objects the call reached
    words: Collection[int]  # all that could be an address
    # The certain addresses that lie neither in the graph's temporaries nor in an array of the call.
    unexplained_addresses: Collection[int]
    accounted: Collection[int]  # the addresses of the call's arrays, and those that it holds as integers


class StreamHandle(NamedTuple):
    """A bare handle in the form that libraries accept."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle
