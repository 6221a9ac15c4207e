"""The interface that each adapter implements.

An adapter subclasses `Library`, and overrides the methods that apply to its library. The defaults describe a
library without that feature. `code_names` always means the names that a call's code mentions.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence, Set
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import CodeType, FrameType
from typing import Any

from cuda_graphkit.interop.autograd import Differentiating
from cuda_graphkit.interop.base import (
    Allocation,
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
    Switch,
    Synchronizer,
    Uncacheable,
    Usage,
)
from cuda_graphkit.interop.operators import OperatorLog
from cuda_graphkit.interop.padding import Padding


class Scope:
    """Redirects one library's allocations during one capture, and then owns that graph's temporaries."""

    splits_blocks = False  # The pool serves small requests from large blocks, and implements `reserve`.

    def redirect(self, stack: ExitStack) -> None:
        """Send this thread's allocations to the scope's pool until `stack` closes."""

    def begin(self) -> bool:
        """Begin a segment. Return True if the library has begun the driver's capture itself."""
        return False

    def pause(self) -> None:
        """End a segment whose driver capture has ended. `begin` follows for the next segment."""

    def end(self) -> None:
        """End the last segment. The driver's capture has ended, and may have failed."""

    def allocations(self) -> list[Allocation]:
        """Return the capture's allocations so far, in order. The request must have had `has_breaks`."""
        return []

    def before_launch(self) -> None:
        """Prepare for the only launch of the segment that has just ended, in place of `preparation`."""

    def go_on_eagerly(self) -> None:
        """Make what the captured code has left behind fit for eager code. Its device work has been done."""

    def regions(self) -> list[Region]:
        """Return the memory of the scope's pool, which holds the graph's temporaries."""
        return []

    def cached_regions(self) -> list[Region]:
        """Return the allocator's other driver allocations, each of which may hold many arrays."""
        return []

    def reserve(self, size: int) -> None:
        """Put one free block of `size` bytes in the pool, as the capture begins."""
        raise NotImplementedError

    def has_loaded_code(self) -> bool:
        """Return False if the library may have unloaded one of the graph's kernels."""
        return True

    def has_survivors(self) -> bool:
        """Return whether an array has outlived the capture, in memory that earlier graphs write to."""
        return False

    def regions_in_use(self) -> list[Region]:
        """Return the pool's memory that live arrays occupy. Call `has_survivors` first."""
        return []

    def secure(self, usage: Usage) -> list[Callable[[], bool]]:
        """Keep alive the library's internal buffers that the graph uses, such as FFT plans.

        For those that cannot be kept alive, return tests that they still exist, to be run before each replay.
        Raise Uncacheable if neither is possible.
        """
        return []

    def preparation(self) -> dict[int, Callable[[], object]]:
        """Return the functions to call before each launch of a segment, by the segment's number."""
        return {}

    def release(self) -> None:
        """Free the pool. The caller ensures that no launch is in flight and no capture is open."""


class Allocating:
    """The part of an adapter that makes its library's arrays, and accounts for their memory."""

    # Code that mentions one of these names could tell an array from a static input with the same bytes.
    storage_names: tuple[str, ...] = ()
    widening_names: tuple[str, ...] = ()  # the `storage_names` that lead from a view to its whole storage
    makes_scalars = False  # whether `scalar` is implemented

    def storage_of(self, array: Any) -> Region:
        """Return the whole allocation that `array` is a view of."""
        raise NotImplementedError

    def is_view(self, array: Any) -> bool:
        """Return whether `array` refers to another array as its base."""
        return False

    def blank(self, array: Any, size: int, stream: int) -> Blank:
        """Return an allocator of `size` bytes on `stream`, which can hold an array like `array`."""
        raise NotImplementedError

    def viewer(self, array: Any, offset: int) -> Callable[[Any], Any]:
        """Return a function that makes a view like `array`, `offset` bytes into the array that it gets."""
        raise NotImplementedError

    def is_copyable(self, array: Any) -> bool:
        """Return whether a static input with the same bytes could take the place of `array`."""
        return True

    def watch_memory(self, array: Any) -> Callable[[], bool] | None:
        """Return a test of whether the memory of `array` has been freed. It must not keep that alive."""
        return None

    def bytes_over(self, memory: DeviceMemory, array: Any, stream: int) -> Any:
        """Wrap `memory` in a byte array that keeps it alive, as a base for `viewer`'s views.

        The views will be like `array`, or of any kind if that is None.
        """
        raise NotImplementedError

    def is_copyable_on_host(self, array: Any) -> bool:
        """Return whether `array` is a host array that `host_view` can make a static input for."""
        return False

    def host_view(self, array: Any, pages: Any, offset: int) -> Any:
        """Return a host array like `array`, `offset` bytes into the buffer `pages`."""
        raise NotImplementedError

    def take_layout(self, array: Any, other: Any) -> None:
        """Give `array` the shape of `other`, a copy of it that a marked function has reshaped in place."""
        array.shape = other.shape

    def scalar(self, value: complex, dtype: str, stream: int) -> Any:
        """Return a 0-d device array. If the library has a current stream, that is `stream` already."""
        raise NotImplementedError

    def raw_kernel_sources(self, objects: Iterable[Any], code_names: Set[str]) -> list[str]:
        """Return the source of each kernel that would take a `scalar` without checking its type.

        `objects` are the objects that the call reaches. An unknown source is an empty string.
        """
        return []

    def padding(self, array: Any) -> Padding | None:
        return None

    def call_on_shortage(self, give_back: Callable[[], object]) -> None:
        """From now on, call `give_back` when the library runs out of device memory."""

    def headroom(self) -> int | None:
        """Return the bytes that the library may still allocate, if it has a limit of its own."""
        return None

    def memory_use(self) -> MemoryUse | None:
        """Describe the allocator, if it cannot retry a failed allocation after graphs are evicted."""
        return None

    def trim(self, is_urgent: bool) -> None:
        """Free the memory of released graphs. With `is_urgent`, free all idle memory."""


class Tracing:
    """The part of an adapter that declares what its library reads and changes on the host."""

    # The globals of these packages are not guarded. `settings` lists the state in them that matters.
    packages: tuple[str, ...] = ()
    # Names that hint at work on the default stream, or at kernels being loaded.
    default_stream_names: tuple[str, ...] = ()
    kernel_loading_names: tuple[str, ...] = ()
    # Python functions that return the default stream. A call of one is seen, so its mention does not count.
    default_stream_getters: tuple[Callable[..., Any], ...] = ()
    # Advances the `version` of each array in a tuple, after a replay has changed them in place.
    note_writes: Callable[[tuple[Any, ...]], object] | None = None

    def rule(self, cls: type) -> Rule | None:
        return None

    def fields(self, array: Any) -> Iterable[Field]:
        return ()

    def flags(self, array: Any) -> object:
        """Return the properties, beyond their layout, by which code could tell two arrays apart."""
        return None

    def present_modes(self) -> Callable[[], AbstractContextManager[object]]:
        """Return a context manager's factory, which re-enters the present modes, such as autocast."""
        return nullcontext

    def version(self, array: Any) -> object:
        """Return a value that changes when the library writes to `array`."""
        return None

    def settings(self) -> Iterable[Setting]:
        return ()

    def is_independent_of_settings(self, kernel_names: Collection[str], code_names: Collection[str]) -> bool:
        """Return whether the library would have launched these kernels under any settings."""
        return False

    def is_public_state(self, name: str) -> bool:
        """Return whether users change the library's global `name`, as they do a table of hooks."""
        return False

    def generators(self) -> Iterable[tuple[str, Any]]:
        """Return the library's default generators on the host, each after its name."""
        return ()

    def lowers_precision(self, code_names: Collection[str]) -> bool:
        """Return whether a call may have computed in a coarser type than any of its arrays has."""
        return False

    def generator_offset(self) -> int:
        """Return the offset of the library's default generator on the device."""
        return 0

    def random_state_restorer(self) -> Callable[[], object]:
        """Return a function that resets the default generator on the device to its present state."""
        return lambda: None

    def mode_switches(self) -> Iterable[ModeSwitch]:
        return ()

    def switches_for_tracing(self) -> Iterable[Switch]:
        """Return the switches that keep a call's Python code on its thread, since no other is traced."""
        return ()

    def intercepts_reads(self, arrays: Iterable[Any]) -> bool:
        """Return whether reading one of `arrays` would run user code, unless `mode_switches` are used."""
        return False

    def is_noteworthy(self, builtin: Any) -> bool:
        """Return whether a call of `builtin` can matter to `refusal_for_call` or a tape."""
        return False

    def transfer_switch(self) -> Switch | None:
        """Return a switch that makes this thread's transfers go to `transfers.this_thread` while it is on."""
        return None

    def intercept_transfers(self, stack: ExitStack) -> None:
        """Do the same until `stack` closes, in a library whose functions have to be wrapped for that."""

    def refusal_for_call(self, called: Any, frame: FrameType) -> Uncacheable | None:
        """Refuse a builtin or code object that uses state which a graph would freeze, such as a seed."""
        return None

    def rewinds_generators(self, builtin_names: Collection[str]) -> bool:
        """Return whether a call may rewind a generator, which a replay can do only within one segment."""
        return False

    def needs_no_tracing(self, code: CodeType) -> bool:
        """Return whether `code` and its callees need no tracing, like a compiler: no replay needs them."""
        return False

    def runs_compiled_code(self, code: CodeType) -> bool:
        """Return whether `code` is the entry to a compiled function, whose operators cannot be logged."""
        return False

    def folded_names(self, code: CodeType) -> frozenset[str] | None:
        """If a compiler has generated `code`, return the attributes and globals that it has built in."""
        return None

    def advice(self, holders: Sequence[Any]) -> Uncacheable | None:
        """Explain a change to state inside known objects, such as optimizers. `holders` go inwards."""
        return None

    def refusal_for_names(self, users_names: Collection[str]) -> Uncacheable | None:
        """Refuse user code that mentions certain compiled functions, whose calls Python does not report."""
        return None

    def refusal_for_context(self) -> Uncacheable | None:
        """Refuse any call that uses the library now, as under a mode that has to see each operator."""
        return None

    def refusal_for_input(self, array: Any) -> Uncacheable | None:
        return None

    def refusal_for_result(self, array: Any) -> Uncacheable | None:
        return None


class Submodules:
    """The part of an adapter that finds a model's submodules, and reroutes their calls."""

    def model_of(self, function: Any, args: Sequence[Any]) -> Any:
        """Return the model that `function` is, or is a method of. Otherwise return None."""

    def submodules_of(self, model: Any) -> Iterable[tuple[str, Any]]:
        """Yield all modules in `model` that could gain from a graph, each after its dotted name or ""."""
        return ()

    def route(self, routes: Sequence[tuple[Any, Callable[..., Any]]]) -> None:
        """Send each module's calls, from any thread, to the function that it is paired with."""

    def unroute(self, routes: Sequence[tuple[Any, Callable[..., Any]]]) -> None:
        """Undo `route`."""

    def unrouted(self, model: Any) -> Callable[..., Any]:
        """Return the function that a call of `model` goes to when it is not routed."""
        raise NotImplementedError


class Library(Allocating, Differentiating, Tracing, Submodules):
    """An adapter: all that the package knows about one library."""

    name = ""
    has_current_stream = False
    # For a library without a current stream: a label finds its stream among local variables of these types.
    passed_stream_types: tuple[type, ...] = ()
    # Two optional, faster forms of `current_stream`: a DLPack exchange capsule, and a function of the device.
    exchange_api: object = None
    stream_on_device: Callable[[int], object] | None = None

    def graph_handles(self, obj: Any) -> Handles | None:
        """Return the handles that `obj` holds now (all 0 once it is closed), or None if it is no graph."""
        return None

    def capture_token(self, obj: Any) -> object:
        """Return a value that changes when `obj` is reused for another graph."""
        return None

    def stream_reader(self, cls: type) -> Callable[[Any], Any] | None:
        return None

    def may_enqueue(self, function: Any) -> bool:
        """Return whether the library's `function` is checked like an extension (features/extensions.py).

        That suits a function that runs other people's compiled code, or takes its stream as a bare handle.
        """
        return False

    def closed_flag(self, cls: type) -> str | None:
        """For a stream class whose handles never change, name the attribute that says "closed"."""
        return None

    def current_stream(self) -> object | None:
        """Return the calling thread's stream, or None if the library has not used the GPU yet."""
        return None

    def label_modules(
        self, model: Any, label: Callable[..., Any], span: Callable[..., Any]
    ) -> ExitStack | None:
        """Run each submodule of `model` inside `label(path)`, until the returned stack closes.

        `span(labels)` is for work that cannot be put in a `with` block. It labels nodes until its `end()`.
        """
        return None

    def wrap_model(self, model: Any, cached: Any) -> Any:
        """If `model` is one of the library's, return a wrapper that acts like it and calls `cached`."""
        return None

    def forward_of(self, model: Any) -> Callable[..., Any] | None:
        """If `model` is one of the library's, return the method that has the parameters of its calls."""
        return None

    def is_on_stream(self, stream: int) -> bool:
        """Return False if the library has a current stream, and that is not `stream`."""
        return True

    def on_stream(self, stream: int) -> AbstractContextManager[object]:
        return nullcontext()

    def synchronizers(self) -> Iterable[Synchronizer]:
        """Return the functions that other threads must not enter while a capture is open."""
        return ()

    def scope(self, request: CaptureRequest, previous: Scope | None) -> Scope | None:
        """Return a scope for a new capture. It shares the pool of `previous`, if there is one."""
        return None

    def operator_log(
        self, count_nodes: Callable[[], int], spare_bytes: int, has_steps: bool
    ) -> OperatorLog | None:
        """Return a log for one capture. It may keep `spare_bytes` idle, so that operators share less."""
        return None

    def meaningful_bytes(self, type_name: str, size: int) -> slice | None:
        """Return the part of a C++ kernel argument that is known to hold no padding."""
        return None
