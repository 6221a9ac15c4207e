"""What an adapter does for its library."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence, Set
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import CodeType, FrameType
from typing import Any

from cuda_graphkit.interop.autograd import Differentiating
from cuda_graphkit.interop.base import (
    Blank,
    CaptureRequest,
    DeviceMemory,
    Field,
    Handles,
    MemoryUse,
    ModeSwitch,
    Region,
    Rule,
    Setting,
    Staging,
    Switch,
    Synchronizer,
    Uncacheable,
    Usage,
)
from cuda_graphkit.interop.operators import OperatorLog
from cuda_graphkit.interop.padding import Padding


class Scope:
    """One library's part in one capture, and afterwards the owner of that capture's temporaries."""

    splits_blocks = False  # so that it can `reserve`

    def redirect(self, stack: ExitStack) -> None:
        """Send this thread's allocations here until `stack` closes."""

    def begin(self) -> bool:
        """Return True if the library has begun the driver's capture itself."""
        return False

    def pause(self) -> None:
        """The driver's capture of one segment has ended, and `begin` follows for the next."""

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

    def has_its_code(self) -> bool:
        """False once the library may have unloaded one of the graph's kernels."""
        return True

    def has_survivors(self) -> bool:
        """After the first launch: whether an array of this capture's lives on where earlier graphs write."""
        return False

    def regions_in_use(self) -> list[Region]:
        """Those that `has_survivors` last found arrays in, wherever they lie."""
        return []

    def secure(self, usage: Usage) -> list[Callable[[], bool]]:
        """Hold what the graph uses of the library's own, or return tests of whether it still lives.

        Raise Uncacheable if the graph must not run at all.
        """
        return []

    def preparation(self) -> dict[int, Callable[[], object]]:
        """What must precede each launch, by segment."""
        return {}

    def release(self) -> None:
        """No launch is in flight and no capture is open: free the memory."""


class Allocating:
    """An adapter's duty to make its library's arrays, and to account for their memory."""

    # Code that mentions one of these could tell an array from a copy of its bytes.
    storage_names: tuple[str, ...] = ()
    widening_names: tuple[str, ...] = ()  # those of them that lead from a view to the rest of its storage
    # The class, if any, whose static inputs on the host are of a subclass.
    subclassed_on_host: str | None = None
    makes_scalars = False

    def storage_of(self, array: Any) -> Region:
        """The whole allocation that `array` is a view of."""
        raise NotImplementedError

    def is_view(self, array: Any) -> bool:
        """Whether it knows of another array as its base."""
        return False

    def blank(self, array: Any, size: int, stream: int) -> Blank:
        """How to allocate `size` bytes on `stream` that can hold a view like `array`."""
        raise NotImplementedError

    def viewer(self, array: Any, offset: int) -> Callable[[Any], Any]:
        """How to make a view like `array`, `offset` bytes from another array's address."""
        raise NotImplementedError

    def is_copyable(self, array: Any) -> bool:
        """Whether a static input with the same bytes could take the place of `array`."""
        return True

    def bytes_over(self, memory: DeviceMemory, array: Any, stream: int) -> Any:
        """An array that holds `memory` and covers it, and on which `viewer` can make one like `array`.

        Without an `array`, on which it can make any.
        """
        raise NotImplementedError

    def is_copyable_on_host(self, array: Any) -> bool:
        """Whether `array` is one of the library's host arrays, and `host_view` can make its like."""
        return False

    def host_view(self, array: Any, pages: Any, offset: int) -> Any:
        """A host array like `array`, `offset` bytes into the buffer `pages`."""
        raise NotImplementedError

    def divert_uploads(self, stack: ExitStack, staging: Staging, code_names: Set[str]) -> None:
        """Until `stack` closes, make this thread's uploads from static inputs read their staging buffers."""

    def scalar(self, value: complex, dtype: str, stream: int) -> Any:
        """A 0-d device array. A library with a current stream is on `stream` already."""
        raise NotImplementedError

    def raw_kernel_sources(self, objects: Iterable[Any], code_names: Set[str]) -> list[str]:
        """The source of each kernel that would take a `scalar` without checking its parameter's type.

        `objects` and `code_names` are what a call reaches. A source that is not known is empty.
        """
        return []

    def padding(self, array: Any) -> Padding | None:
        return None

    def call_on_shortage(self, give_back: Callable[[], object]) -> None:
        """From now on, call `give_back` when the library finds the device full."""

    def headroom(self) -> int | None:
        """The bytes that it may still allocate, if it has a limit of its own."""
        return None

    def memory_use(self) -> MemoryUse | None:
        """Describe its allocator, if a failed allocation cannot be retried after graphs have been evicted."""
        return None

    def trim(self, is_urgent: bool) -> None:
        """Give released graphs' memory back to the device, and with `is_urgent` all that lies idle."""


class Tracing:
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

    def flags(self, array: Any) -> object:
        """What a function could tell two arrays of one layout apart by."""
        return None

    def present_modes(self) -> Callable[[], AbstractContextManager[object]]:
        """What enters the modes that are on now."""
        return nullcontext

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

    def generator_offset(self) -> int:
        """How far the library's default generator on the device has got."""
        return 0

    def random_state_restorer(self) -> Callable[[], object]:
        """What puts the library's own generator on the device back to where it is now."""
        return lambda: None

    def mode_switches(self) -> Iterable[ModeSwitch]:
        return ()

    def switches_for_tracing(self) -> Iterable[Switch]:
        """What keeps all of a call's Python code on the calling thread, which alone is watched."""
        return ()

    def intercepts_reads(self, arrays: Iterable[Any]) -> bool:
        """Whether reading one of `arrays` now would run users' code, unless behind the `mode_switches`."""
        return False

    def is_noteworthy(self, builtin: Any) -> bool:
        """Whether `host_read`, `refusal_for_call` or a tape could ever have something to say about it."""
        return False

    def host_read(self, builtin: Any) -> str | None:
        """The operation's name, if this call brings a value from the device."""
        return None

    def refusal_for_call(self, called: Any, frame: FrameType) -> Uncacheable | None:
        """If this builtin or code object uses state that a graph would freeze, such as a seed."""
        return None

    def rewinds_generators(self, builtin_names: Collection[str]) -> bool:
        """Whether a call may go back to a generator's earlier state, which only one graph can repeat."""
        return False

    def is_housekeeping(self, code: CodeType) -> bool:
        """Whether this code and all below it has no bearing on the call's state, as a compiler has none."""
        return False

    def runs_compiled_code(self, code: CodeType) -> bool:
        """Whether this code runs users' functions in a form that no longer names what they read."""
        return False

    def folded_names(self, code: CodeType) -> frozenset[str] | None:
        """If a compiler has made `code`, the attributes and globals whose values it has built in."""
        return None

    def advice(self, holders: Sequence[Any]) -> Uncacheable | None:
        """A better explanation for a change to state inside these objects, the outermost first."""
        return None

    def refusal_for_names(self, users_names: Collection[str]) -> Uncacheable | None:
        """For its functions whose calls Python does not report, so that a mention has to count."""
        return None

    def refusal_for_context(self) -> Uncacheable | None:
        return None

    def refusal_for_input(self, array: Any) -> Uncacheable | None:
        return None

    def refusal_for_result(self, array: Any) -> Uncacheable | None:
        return None


class Submodules:
    """An adapter's duty to take its library's models apart."""

    def model_of(self, function: Any, args: Sequence[Any]) -> Any:
        """The model that `function` is, or is a method of. Otherwise None."""

    def submodules_of(self, model: Any) -> Iterable[tuple[str, Any]]:
        """Its children that are worth a try, by their dotted names."""
        return ()

    def route(self, detours: Sequence[tuple[Any, Callable[..., Any]]]) -> None:
        """Make each model's calls, from any thread, go to the function beside it."""

    def unroute(self, detours: Sequence[tuple[Any, Callable[..., Any]]]) -> None:
        """Leave each model as it was."""

    def unrouted(self, model: Any) -> Callable[..., Any]:
        """What a call of `model` would have gone to."""
        raise NotImplementedError


class Library(Allocating, Differentiating, Tracing, Submodules):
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

    def may_enqueue(self, function: Any) -> bool:
        """Whether this callable of the library's is checked like an extension: see features/extensions.py.

        That holds for one that runs other people's compiled code, or takes its stream as a bare handle.
        """
        return False

    def closed_flag(self, cls: type) -> str | None:
        """For a stream whose handle never changes, the attribute that is True once it is closed."""
        return None

    def current_stream(self) -> object | None:
        """The calling thread's stream, or None while the library has not touched the GPU."""
        return None

    def label_modules(
        self, model: Any, label: Callable[..., Any], span: Callable[..., Any]
    ) -> ExitStack | None:
        """Put each part of `model` inside `label(path)`, and return what undoes that.

        `span(labels)` is for work that cannot be put in a block: it marks the nodes up to its `end()`.
        """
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

    def synchronizers(self) -> Iterable[Synchronizer]:
        """The functions that other threads must not enter while a capture is open."""
        return ()

    def scope(self, request: CaptureRequest, previous: Scope | None) -> Scope | None:
        """Prepare for a capture, which shares its memory with that of `previous`."""
        return None

    def operator_log(self, count_nodes: Callable[[], int], spare_bytes: int) -> OperatorLog | None:
        """A log for one capture, which may leave `spare_bytes` idle so that operators share less memory."""
        return None

    def meaningful_bytes(self, type_name: str, size: int) -> slice | None:
        """The part of a C++ kernel argument that is known to hold no padding."""
        return None
