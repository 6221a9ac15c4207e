"""The types in which adapters describe their libraries to the rest of the package."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Sequence, Set
from dataclasses import dataclass
from enum import Enum, auto
from types import CodeType
from typing import Any, NamedTuple

HOST = -1
UNKNOWN_DEVICE = -2

Region = tuple[int, int]  # first address, and one past the last


class Uncacheable(Exception):
    """An adapter's reason why a call has to run eagerly, with a remedy for the user."""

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
    """An allocator's capacity in bytes, and the most bytes that its arrays have taken at one time."""

    capacity: int
    peak: int


class Handles(NamedTuple):
    """The driver handles that another library's object holds. 0 means none."""

    graph: int = 0
    executable: int = 0
    node: int = 0


class ArrayInfo(NamedTuple):
    """An array's layout. Strides are in bytes, or None for row-major. `dtype` is any hashable name."""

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
        """Return whether one flat copy from the array's address moves exactly its elements."""
        covered = self.itemsize
        for stride, size in sorted(zip(self.byte_strides(), self.shape, strict=True)):
            if size != 1 and (size == 0 or stride != covered):
                return False
            covered *= size
        return True


@dataclass(frozen=True)
class AsArray:
    """The rule for an array class: guards compare the address, shape, strides, dtype and device."""

    describe: Callable[[Any], ArrayInfo]
    # Two optional, faster forms of `describe`. One is the class's DLPack exchange capsule. The other, for a
    # class with NumPy's attributes, is the type of its `.data`, which has `ptr` and `device_id`.
    exchange_api: object = None
    data_pointer: type | None = None
    row_major_flag: str | None = None  # the attribute that is True for a contiguous, row-major array
    has_attributes: bool = True  # False if its ``__dict__`` holds only the library's own bookkeeping


@dataclass(frozen=True)
class AsConstant:
    """The rule for an immutable class: two objects are equal if their `canonical` values are."""

    canonical: Callable[[Any], object] = id


@dataclass(frozen=True)
class AsFields:
    """The rule for a class of which guards compare only the attributes in `names`."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class AsIdentity:
    """The rule for an opaque class: guards compare the identity, and the objects that `contents` lists."""

    contents: Callable[[Any], Sequence[Any]] | None = None
    owns_kernels: bool = False  # so a graph has to keep the object alive


@dataclass(frozen=True)
class AsMembers:
    """The rule for a class like torch.nn.Module, whose attributes include the items of its `tables`."""

    tables: tuple[str, ...]
    # The object's other dicts, whose own attributes need no guards. A model has thousands of them.
    bare_tables: frozenset[str] = frozenset()


@dataclass(frozen=True)
class AsGenerator:
    """The rule for a random generator. `read` returns its state on the host, which is compared with ==."""

    read: Callable[[Any], object]
    restore: Callable[[Any, Any], object]


@dataclass(frozen=True)
class AsEvent:
    """The rule for a class that owns a CUDA event. `read` returns the handle, or 0 while there is none."""

    read: Callable[[Any], int]


# How guards compare the instances of a class. `Library.rule` returns one.
Rule = AsArray | AsConstant | AsEvent | AsFields | AsIdentity | AsMembers | AsGenerator


class Field(NamedTuple):
    """A guarded property of an array, such as `requires_grad`. `getter` must be compiled code."""

    name: str
    getter: Any
    is_writable: bool = False
    named_by: tuple[str, ...] = ()  # if given, only code that mentions one of these needs the guard


class Setting(NamedTuple):
    """A global or per-thread setting that changes what a library enqueues, and is therefore guarded."""

    name: str
    read: Callable[[], object]
    chooses_kernels: bool = False  # not guarded for a graph that `Library.is_independent_of_settings` accepts
    is_mode: bool = False  # restored by `Library.present_modes`
    is_left_to_tape: bool = False  # not guarded for a call with a tape, which handles any value
    named_by: tuple[str, ...] = ()  # if given, only code that mentions one of these needs the guard

    def counts_for(self, code_names: Set[str]) -> bool:
        return not (self.named_by and code_names.isdisjoint(self.named_by))


class ModeSwitch(NamedTuple):
    """Disables a library's hooks while the cache reads arrays. `restore` takes what `disable` returned."""

    disable: Callable[[], Any]
    restore: Callable[[Any], object]


class Switch(NamedTuple):
    """Changes a setting for one call. Both functions must be compiled, so that no interrupt skips `off`."""

    on: Callable[[], object]
    off: Callable[[], object]


class Blank(NamedTuple):
    """An allocator for a replay's result. Unless `is_final`, what it returns is only the base for a view."""

    allocate: Callable[[], Any]
    is_final: bool


class DeviceMemory:
    """A range of device memory, which stays allocated for as long as `owner` lives."""

    def __init__(self, address: int, size: int, owner: object) -> None:
        self.address, self.size, self.owner = address, size, owner

    def span(self) -> Region:
        return self.address, self.address + self.size

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": (self.size,), "typestr": "|u1", "data": (self.address, False), "version": 2}


class Allocation(NamedTuple):
    """One allocation that a captured function has made, and whether it is still in use."""

    address: int
    size: int
    is_live: bool


class Purpose(Enum):
    """What a capture is for."""

    ENTRY = auto()
    PROBE = auto()  # checks extensions, and may launch its graphs once: see features/extensions.py
    RESUME = auto()  # drops the work that a replay has done already, and must not fail


class CaptureRequest(NamedTuple):
    """Describes a capture that is about to begin, for `Library.scope`."""

    stream: int
    is_used: bool  # the call reaches the library's code or objects
    code_names: Collection[str]  # as in Usage
    has_drawn: bool  # a default generator on the device moved during the warm-up
    generators: Sequence[Any]  # the sources of random numbers that the call reaches, of any library
    is_exclusive: bool  # with guard=True, the user keeps other threads away from the GPU
    has_breaks: bool  # the call has eager steps, at which its allocations are listed
    purpose: Purpose


class Synchronizer(NamedTuple):
    """A function that waits for the whole device: `target.name`, and the Python code that calls it.

    With a `method`, `target.name` is a compiled class that cannot be changed, and has that function.
    """

    target: Any
    name: str
    caller: CodeType | None = None
    method: str | None = None


class Usage(NamedTuple):
    """Lists what a captured graph refers to, so that `Scope.secure` can find its library's buffers."""

    kernel_names: Collection[str]
    code_names: Collection[str]  # mentioned by the Python code that ran, or naming a type that it reached
    packages: Collection[str]  # the packages whose code or objects the call reached
    words: Collection[int]  # every value in the nodes' parameters that could be an address
    # The values that are certainly addresses, and lie outside the temporaries and the call's arrays.
    unexplained_addresses: Collection[int]
    accounted: Collection[int]  # the addresses of the call's arrays, and the integers in its state


class StreamHandle(NamedTuple):
    """A bare stream handle, wrapped in the ``__cuda_stream__`` protocol that libraries accept."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle
