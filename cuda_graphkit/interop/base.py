"""What an adapter can tell the rest of the package about its library."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

HOST = -1
UNKNOWN_DEVICE = -2

Region = tuple[int, int]  # first address, and one past the last


class Uncacheable(Exception):
    """This call has to run eagerly: why, and what would help."""

    def __init__(self, detail: str, remedy: str = "") -> None:
        super().__init__(f"{detail}. {remedy}" if remedy else detail)
        self.detail, self.remedy = detail, remedy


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


Rule = AsArray | AsConstant | AsFields | AsIdentity | AsMembers | AsGenerator


class Field(NamedTuple):
    """A property of an array beyond its memory. `getter` is compiled code: a descriptor or a function."""

    name: str
    getter: Any
    is_writable: bool = False
    named_by: tuple[str, ...] = ()  # if any, it counts only once code that mentions one of them has run


class Witness(NamedTuple):
    """A word of memory, `offset` bytes into an object, or into whatever an earlier witness points to."""

    parent: int | None
    offset: int
    required: int = 0  # unless it has this value, the witnesses cannot speak for the object


class Setting(NamedTuple):
    """Ambient state that changes what a library enqueues."""

    name: str
    read: Callable[[], object]
    chooses_kernels: bool = False  # it has no bearing on a graph that `Library.has_no_choice` accepts
    is_implied: bool = False  # another changes whenever it does, so it is read only to explain a miss
    variable: tuple[dict[str, Any], str] | None = None  # the global that holds it, which is quicker to guard


class Blind(NamedTuple):
    """Hides our own reads from a library's hooks. `reveal` takes what `hide` returned."""

    hide: Callable[[], Any]
    reveal: Callable[[Any], object]


class Switch(NamedTuple):
    """A setting that is changed while a call lasts. Both are compiled, so no interrupt parts them."""

    on: Callable[[], object]
    off: Callable[[], object]


class Blank(NamedTuple):
    """Allocates room for an array. With `is_twin` that is the array's like, and otherwise needs a view."""

    allocate: Callable[[], Any]
    is_twin: bool


class DeviceMemory:
    """Bytes on the device, which last for as long as `owner` does."""

    def __init__(self, address: int, size: int, owner: object) -> None:
        self.address, self.size, self.owner = address, size, owner

    def span(self) -> Region:
        return self.address, self.address + self.size

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": (self.size,), "typestr": "|u1", "data": (self.address, False), "version": 2}


# Given a host array that is being fed, the device memory that will mirror its span. Otherwise None.
Stage = Callable[[ArrayInfo], DeviceMemory | None]


def corner(shape: Sequence[int]) -> tuple[Any, ...]:
    return (*map(slice, shape), ...)


class Padding:
    """What buckets do to one library's arrays."""

    def layout(self, array: Any) -> tuple[tuple[int, ...], object]:
        return tuple(array.shape), array.dtype

    def padded(self, array: Any, shape: tuple[int, ...], value: Any) -> Any:
        """A new array of `value`, with `array` in its first corner."""
        raise NotImplementedError

    def copy_back(self, array: Any, padded: Any) -> None:
        raise NotImplementedError

    def cut(self, array: Any, shape: tuple[int, ...]) -> Any:
        """Its first corner, which is row-major if `array` is."""
        raise NotImplementedError

    def repeated(self, array: Any, shape: tuple[int, ...]) -> Any:
        """A new array, filled by cutting or repeating `array` along each axis."""
        raise NotImplementedError

    def deviation(self, wanted: Any, found: Any) -> tuple[float, float]:
        """The largest difference over the largest value, and the type's epsilon: 0 for an exact one."""
        raise NotImplementedError


class Usage(NamedTuple):
    """What a captured graph refers to, for an adapter to find its library's hidden buffers in."""

    kernel_names: Collection[str]
    code_names: Collection[str]  # mentioned by the Python code that ran, or naming a type that it reached
    packages: Collection[str]  # whose code or objects the call reached
    words: Collection[int]  # all that could be an address
    # The certain addresses that lie neither in the graph's temporaries nor in an array of the call.
    strays: Collection[int]
    accounted: Collection[int]  # the addresses of the call's arrays, and those that it holds as integers


class Scope:
    """One library's part in one capture, and afterwards the owner of that capture's temporaries."""

    splits_blocks = False  # so that it can `reserve`

    def redirect(self, stack: ExitStack) -> None:
        """Send this thread's allocations here until `stack` closes."""

    def begin(self) -> bool:
        """Return True if the library has begun the driver's capture itself."""
        return False

    def end(self) -> None:
        """Called once the driver's capture has ended, whether or not it succeeded."""

    def regions(self) -> list[Region]:
        """The graph's temporaries."""
        return []

    def cached_regions(self) -> list[Region]:
        """Memory that the library's allocator hands out in pieces, which the driver cannot tell apart."""
        return []

    def reserve(self, size: int) -> None:
        """As the capture begins, put one free block of this size in the pool."""
        raise NotImplementedError

    def has_memory_to_share(self) -> bool:
        return bool(self.regions())

    def has_survivors(self) -> bool:
        """After the first launch: whether an array of this capture's lives on where earlier graphs write."""
        return False

    def secure(self, usage: Usage) -> list[Callable[[], bool]]:
        """Hold what the graph uses of the library's own, or return tests of whether it still lives.

        Raise Uncacheable if the graph must not run at all.
        """
        return []

    def prepare_first_launch(self) -> Callable[[], object] | None:
        """Do what must precede a launch, and return how to do it again if later launches need it."""
        return None

    def release(self) -> None:
        """No launch is in flight and no capture is open: free the memory."""


class Allocating:
    """An adapter's duty to make its library's arrays, and to account for their memory."""

    # Code that mentions one of these could tell an array from a copy of its bytes.
    storage_names: tuple[str, ...] = ()
    makes_scalars = False

    def storage_of(self, array: Any) -> Region:
        """The whole allocation that `array` is a view of."""
        raise NotImplementedError

    def blank(self, array: Any, size: int, stream: int) -> Blank:
        """How to allocate `size` bytes on `stream` that can hold a view like `array`."""
        raise NotImplementedError

    def viewer(self, array: Any, offset: int) -> Callable[[Any], Any]:
        """How to make a view like `array`, `offset` bytes from another array's address."""
        raise NotImplementedError

    def can_stand_in_for(self, array: Any) -> bool:
        """Whether a copy of its bytes is all that a function could want of `array`."""
        return True

    def bytes_over(self, memory: DeviceMemory, array: Any, stream: int) -> Any:
        """An array that holds `memory` and covers it, and on which `viewer` can make one like `array`."""
        raise NotImplementedError

    def can_stand_in_for_host(self, array: Any) -> bool:
        return False

    def host_twin(self, array: Any, pages: Any, offset: int) -> Any:
        """A host array like `array`, `offset` bytes into the buffer `pages`."""
        raise NotImplementedError

    def divert_uploads(self, stack: ExitStack, stage: Stage) -> None:
        """Until `stack` closes, make this thread's copies to the device read what `stage` gives."""

    def scalar(self, value: complex, dtype: str, stream: int) -> Any:
        """A 0-d device array. A library with a current stream is on `stream` already."""
        raise NotImplementedError

    def padding(self, array: Any) -> Padding | None:
        return None

    def call_on_shortage(self, give_back: Callable[[], object]) -> None:
        """From now on, call `give_back` when the library finds the device full."""

    def headroom(self) -> int | None:
        """The bytes that it may still allocate, if it has a limit of its own."""
        return None

    def trim(self, is_urgent: bool) -> None:
        """Give released graphs' memory back to the device, and with `is_urgent` all that lies idle."""


class Watching:
    """An adapter's duty to declare what its library reads and changes on the host."""

    # Code in these packages is trusted, and `settings` stand for its internals.
    packages: tuple[str, ...] = ()
    # Names that hint at work on the default stream, or at kernels being loaded.
    default_stream_names: tuple[str, ...] = ()
    kernel_loading_names: tuple[str, ...] = ()
    # Takes a tuple of arrays that a replay has changed in place.
    note_writes: Callable[[tuple[Any, ...]], object] | None = None

    def rule(self, cls: type) -> Rule | None:
        return None

    def fields(self, array: Any) -> Iterable[Field]:
        return ()

    def witnesses(self, array: Any, field_names: Collection[str] | None) -> Sequence[Witness]:
        """Words that change whenever these fields do. For None: whenever its address, layout or type does."""
        return ()

    def version(self, array: Any) -> object:
        """A value that changes when the library writes to `array`."""
        return None

    def settings(self) -> Iterable[Setting]:
        return ()

    def has_no_choice(self, kernel_names: Collection[str], code_names: Collection[str]) -> bool:
        """Whether the library would have launched these kernels under any settings."""
        return False

    def is_public_state(self, name: str) -> bool:
        """Whether users fill the container in this global of the library's, as with hooks."""
        return False

    def generators(self) -> Iterable[tuple[str, Any]]:
        """The generators that the library draws from when it is given none, with their names."""
        return ()

    def lowers_precision(self, code_names: Collection[str]) -> bool:
        """Whether a call may have computed in a coarser type than any of its arrays has."""
        return False

    def random_state_restorer(self) -> Callable[[], object]:
        """What puts the library's own generator on the device back to where it is now."""
        return lambda: None

    def blinds(self) -> Iterable[Blind]:
        return ()

    def switches_for_watching(self) -> Iterable[Switch]:
        """What keeps all of a call's Python code on the calling thread, which alone is watched."""
        return ()

    def intercepts_reads(self, arrays: Iterable[Any]) -> bool:
        """Whether reading one of `arrays` now would run users' code, unless behind the `blinds`."""
        return False

    def is_noteworthy(self, builtin: Any) -> bool:
        """Whether `host_read` or `reseeding` could ever have something to say about this function."""
        return False

    def host_read(self, builtin: Any) -> str | None:
        """The operation's name, if this call brings a value from the device."""
        return None

    def reseeding(self, called: Any, frame: FrameType) -> Uncacheable | None:
        """The objection, if this builtin or code object touches random state that a graph would freeze."""
        return None

    def is_housekeeping(self, code: CodeType) -> bool:
        """Whether this code and all below it has no bearing on the call's state, as a compiler has none."""
        return False

    def runs_compiled_code(self, code: CodeType) -> bool:
        """Whether this code runs users' functions in a form that no longer names what they read."""
        return False

    def advice(self, holders: Sequence[Any]) -> Uncacheable | None:
        """A better explanation for a change to state inside these objects, the outermost first."""
        return None

    def objection_to_surroundings(self) -> Uncacheable | None:
        return None

    def objection_to_input(self, array: Any) -> Uncacheable | None:
        return None

    def objection_to_result(self, array: Any) -> Uncacheable | None:
        return None


class Library(Allocating, Watching):
    """An adapter. Every method has a default that means "nothing to say"."""

    name = ""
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

    def current_stream(self) -> object | None:
        """The calling thread's stream, or None while the library has not touched the GPU."""
        return None

    def label_modules(self, model: Any, label: Callable[..., Any]) -> ExitStack | None:
        """Put each part of `model` inside `label(path)`, and return what undoes that."""
        return None

    def wrap_model(self, model: Any, cached: Any) -> Any:
        """If `model` is the library's kind of model, return one that stands in for it and calls `cached`."""
        return None

    def forward_of(self, model: Any) -> Callable[..., Any] | None:
        """If `model` is the library's kind of model, the method that a call of it ends up in."""
        return None

    def is_on_stream(self, stream: int) -> bool:
        """False if the library would enqueue elsewhere unless told."""
        return True

    def on_stream(self, stream: int) -> AbstractContextManager[object]:
        return nullcontext()

    def scope(self, stream: int, previous: Scope | None) -> Scope | None:
        """Prepare for a capture on `stream`. It shares its memory with `previous`."""
        return None

    def meaningful_bytes(self, type_name: str, size: int) -> slice | None:
        """The part of a C++ kernel argument that is known to hold no padding."""
        return None


class StreamHandle(NamedTuple):
    """A bare handle in the form that libraries accept."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle
