"""Runs a call once under the hooks, and produces its snapshot and its refusals.

The snapshot must hold each value from before the call changes it, but which values matter is known only as
code runs. So the tracer extends the snapshot whenever a code object is about to run for the first time. It
also records a refusal for each action that a snapshot cannot show, such as printing or reading a clock.
"""

from __future__ import annotations

import gc
import inspect
import io
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    MethodWrapperType,
    WrapperDescriptorType,
)
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit._interrupts import resume_collector, without_collector
from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.cache.state import ignored_objects
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.state.accessors import ABSENT
from cuda_graphkit.cache.state.bytecode import facts_of
from cuda_graphkit.cache.state.ignoring import Ignored
from cuda_graphkit.cache.state.origins import (
    Origin,
    is_on_behalf_of_user,
    origin_of_namespace,
    place,
    users_place,
)
from cuda_graphkit.cache.state.pinned import wait_for_downloads
from cuda_graphkit.cache.state.records import Record
from cuda_graphkit.cache.state.rules import SCALARS, rule_of
from cuda_graphkit.cache.state.snapshot import Snapshot
from cuda_graphkit.cache.trace import side_effects, threads
from cuda_graphkit.cache.trace._hooks import Hooks, Interest, Repeat
from cuda_graphkit.cache.trace.extensions import ExtensionListener, is_extension, name_of_extension
from cuda_graphkit.cache.trace.listening import Listener, Listening
from cuda_graphkit.cache.trace.reflection import GETTERS, Reflection, is_reflective
from cuda_graphkit.cache.trace.trace import Trace, TraceBuilder
from cuda_graphkit.interop.base import Setting
from cuda_graphkit.interop.library import Library
from cuda_graphkit.interop.versions import is_batch_lookup

ASKS_ABOUT_CAPTURE = re.compile("capturing|captured")
# These standard functions use registries that no snapshot follows, so their `self` or result is added to it.
LOOKUP_FUNCTIONS = frozenset(
    {
        ("logging", "isEnabledFor"),
        ("logging", "getLogger"),
        ("importlib", "import_module"),
        ("threading", "current_thread"),
    }
)
# A graphed function that is itself compiled has no frame. This gives it a caller that counts as user code.
call_for_user = eval(
    "lambda function, /, *args, **kwargs: function(*args, **kwargs)", {"__name__": "__main__"}
)


def _before_reading(stream: object, on_array: Callable[[Record], object] | None, record: Record) -> None:
    wait_for_downloads(record, stream)
    if on_array is not None:
        on_array(record)


class Tracer:
    """Traces one run of a call. It owns the snapshot, and lists refusals in the order of their causes.

    `earlier` is a previous trace of the call, whose state is added to the snapshot at the start. `on_array`
    is called with each array's record before any code can change the array.
    """

    def __init__(
        self,
        call: Call,
        ignored: Ignored,
        is_lenient: bool,
        earlier: Trace | None = None,
        on_array: Callable[[Record], object] | None = None,
    ) -> None:
        self.call, self.ignored, self.libraries = call, ignored, interop.libraries()
        self.snapshot = Snapshot(ignored, is_lenient)
        self.snapshot.on_array = partial(_before_reading, call.stream, on_array)
        self.builder = TraceBuilder(self.snapshot)
        self.trace = self.builder.trace
        self.ignored_state = Snapshot(Ignored())
        self.settings: list[tuple[Library, Setting, object]] = []
        self.context_refusals: list[tuple[Library, Refusal]] = []
        self.refusals: list[Refusal] = []
        self.is_complete = True  # false once an error has stopped the snapshot from growing
        self.has_exempted = False  # whether `_is_exempt` has let anything pass
        self.kernel_owners: list[object] = []
        self.has_loaded_kernels = False
        self.builtin_names: set[str] = set()  # the called builtins that an adapter reports as noteworthy
        self.hidden_code: set[int] = set()  # the IDs of code objects that are not traced
        self.listening: Listening | None = None  # set during a run that has a listener
        self.on_stream: Callable[[Any], object] | None = None  # gets the streams in frames' variables
        self.listener: Listener | None = None  # answers for the next run's transfers and marked functions
        self.extension_listener: ExtensionListener | None = None
        # Whether another thread or a signal handler may have changed the snapshot's objects.
        self.is_disturbed = not threads.is_alone()
        self._handler_codes = threads.signal_handler_codes()
        self._compiled_codes: set[int] = set()  # the IDs of the code that enters a compiler's output
        self._entered_from: dict[int, str] = {}
        self._caller: FrameType | None = None
        self.hooks = Hooks(switch for library in self.libraries for switch in library.mode_switches())
        self.without_modes = self.hooks.without_modes
        self._reflection = Reflection(self.builder, self.hooks)
        self.without_modes(self._carefully, self._prepare, earlier)

    def _prepare(self, earlier: Trace | None) -> None:
        if self.ignored.objects or self.ignored.pairs:
            self.ignored_state = ignored_objects.snapshot_of_ignored(self.ignored)
        self.builder.start(self.call, earlier)
        for library in self.libraries:
            for name, generator in library.generators():
                self.snapshot.add_consumed(generator, name)

    def record_settings(self) -> None:
        """Record each library's settings. Modes must still be enabled, since they are among the settings."""
        for library in self.libraries:
            for setting in library.settings():
                self.settings.append((library, setting, value := setting.read()))
                if type(value) not in SCALARS:
                    self.without_modes(self._carefully, self.snapshot.add, value, setting.name)
            if (reason := library.refusal_for_context()) is not None:
                self.context_refusals.append((library, Refusal.of(Kind.CONTEXT, reason)))

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._caller = sys._getframe()
        if is_extension(function):
            function, args = call_for_user, (function, *args)
        try:
            with ExitStack() as stack:
                switches = [each for library in self.libraries for each in library.switches_for_tracing()]
                if self.listener is not None:
                    self.listening = Listening(
                        self.listener, self.libraries, self.snapshot, self.hidden_code, stack
                    )
                    switches += self.listening.switches
                # The collector would run unrelated finalisers, which would count as part of the call.
                return without_collector(self.hooks.run, self, function, args, kwargs, switches)
        finally:
            self._caller = None
            self.listener = self.listening = self.extension_listener = self.on_stream = (
                None  # These make cycles.
            )
            self.is_disturbed = self.is_disturbed or not threads.is_alone()

    def involves(self, library: Library) -> bool:
        return not self.snapshot.packages.isdisjoint(library.packages)

    def refusals_for_context(self) -> list[Refusal]:
        return [refusal for library, refusal in self.context_refusals if self.involves(library)]

    def asks_about_capture(self) -> bool:
        return any(map(ASKS_ABOUT_CAPTURE.search, self.trace.users_names))

    def expose_namespaces(self) -> None:
        self.without_modes(self._carefully, self._reflection.expose_namespaces)

    def conclude(self) -> None:
        """Add the refusals that only the whole run can show."""
        self.refusals[:0] = self.refusals_for_context()
        for library in filter(self.involves, self.libraries):
            if reason := library.refusal_for_names(self.trace.users_names):
                self.refusals.append(Refusal.of(Kind.IRREVERSIBLE, reason))
        self.expose_namespaces()
        for record in filter(side_effects.is_readable_file, self.snapshot.records.values()):
            if self.builder.is_used_whole(record):
                self.refusals.append(
                    side_effects.outside(f"reading `{record.path}`").at(self.place_of(record.last_name()))
                )
        for name in sorted(self.trace.users_names & side_effects.FRAME_TABLES):
            self.refusals.append(side_effects.reads_frames(name, self.place_of(name)))
        if "datetime64" in self.trace.users_names:
            for word in sorted(self.trace.users_names & side_effects.CALENDAR):
                self.refusals.append(
                    side_effects.reads_clock(f"datetime64({word!r})", self.place_of("datetime64"))
                )
        if self.hooks.was_displaced:
            self.refusals.append(Refusal(Kind.CONTEXT, "a profiler or a debugger kept it from being traced"))
        if self.asks_about_capture():
            # Code that asks whether it is being captured is expected to skip its host reads in a capture.
            self.refusals = [each for each in self.refusals if each.kind is not Kind.HOST_READ]

    def place_of(self, name: str) -> str:
        """Return the user's line that assigns to `name`, or mentions it, or calls a library that does."""
        places: dict[bool, str] = {}
        for code, namespace in self.trace.codes.values():
            if name in code.co_names or name in code.co_freevars:
                line, assigns = facts_of(code).line_of(name)
                own = place(code.co_filename, line) if origin_of_namespace(namespace) is Origin.USER else ""
                if where := self._entered_from.get(id(code), own):
                    places.setdefault(assigns, where)
        return places.get(True) or places.get(False, "")

    # The hooks call the next five methods.

    def on_code(self, frame: FrameType, code: CodeType) -> Interest:
        interest: Interest | None = self._carefully(self._on_code, frame, code)
        if self.listening is not None:
            self.listening.intercept_used_libraries()
        return interest or Interest.ONCE

    def on_frame(self, frame: FrameType, result: object) -> None:
        if id(frame.f_code) not in self._compiled_codes:
            self._carefully(self._on_frame, frame, result)
        elif self.listening is not None:
            self.listening.on_compiled_frame(frame)

    def on_result(self, result: object, code: CodeType) -> None:
        self._carefully(self._reflection.on_result, result, code)

    def on_call(self, frame: FrameType, function: Any, first: object) -> Repeat:
        given = function
        while type(function) is partial:
            function, first = function.func, ABSENT
        repeat: Repeat = self._carefully(self._on_call, frame, function, first) or Repeat.NEVER
        if repeat is Repeat.WITH_RETURN and self.extension_listener is not None:
            self.extension_listener.before_call(name_of_extension(function), self.users_line(frame))
        # All partials share one key in the hooks, and the next may wrap another function.
        return repeat if function is given else max(repeat, Repeat.ALWAYS)

    def on_return(self, frame: FrameType, has_raised: bool) -> None:
        if self.extension_listener is not None:
            self.extension_listener.after_call(has_raised)

    def _carefully(self, method: Callable[..., Any], *args: Any) -> Any:
        """Call `method`, and turn an error into a refusal, so it is not raised in the user's function."""
        if not self.is_complete:
            return None
        try:
            return method(*args)
        except Exception as error:
            self.refusals.append(Refusal.for_error(error))
        self.is_complete = False
        return None

    def _on_code(self, frame: FrameType, code: CodeType) -> Interest:
        namespace = frame.f_globals
        origin = origin_of_namespace(namespace)
        if id(code) in self._handler_codes:
            self.is_disturbed = True
            return Interest.NOTHING_BELOW
        if id(code) in self.hidden_code or side_effects.is_gc_callback(code):
            return Interest.NOTHING_BELOW
        if origin is Origin.STANDARD and code.co_name in (side_effects.IMPORTING, side_effects.WARNING):
            return Interest.ONLY_ITS_START
        is_generated = "__name__" not in namespace
        if (origin is Origin.LIBRARY or is_generated) and any(
            each.needs_no_tracing(code) for each in self.libraries
        ):
            return Interest.NOTHING_BELOW
        self.builder.add_code(code, namespace)
        for library in self.libraries if id(code) not in self.trace.folded else ():
            if (names := library.folded_names(code)) is not None:
                self.builder.add_folded(code, namespace, names)
        if origin is Origin.OURS:
            return Interest.ONCE
        if (caller := self.users_line(frame)) != place(code.co_filename, frame.f_lineno):
            self._entered_from[id(code)] = caller
        for probe in self.snapshot.consumed.values():
            if getattr(probe.value, "gi_code", None) is code:
                self.refuse(side_effects.advanced(probe.path), frame.f_back)

        shows_streams = self.on_stream is not None and facts_of(code).mentions_streams
        if origin is Origin.LIBRARY:
            self._ask_adapters(frame, code)
            if any(each.runs_compiled_code(code) for each in self.libraries):
                self._compiled_codes.add(id(code))
                return Interest.EVERY_FRAME
            return Interest.EVERY_FRAME if shows_streams and code.co_name == "__exit__" else Interest.ONCE
        if origin is Origin.USER:
            self.builder.add_unreached_closure(frame)
        facts = facts_of(code)
        is_standard = origin is Origin.STANDARD
        is_notable = is_standard and (
            side_effects.refusal_for_code(code, namespace) is not None
            or (namespace.get("__name__"), code.co_name) in LOOKUP_FUNCTIONS
        )
        loads_kernels = any(not facts.names.isdisjoint(each.kernel_loading_names) for each in self.libraries)
        self.has_loaded_kernels |= loads_kernels
        reflects = facts.reflects_on_unknown or facts.dict_owners or id(code) in self.trace.reflecting
        return (
            Interest.EVERY_FRAME
            if reflects or is_notable or loads_kernels or shows_streams or is_batch_lookup(code, namespace)
            else Interest.ONCE
        )

    def _on_frame(self, frame: FrameType, result: object) -> None:
        code, origin = frame.f_code, origin_of_namespace(frame.f_globals)
        if is_for_user := is_on_behalf_of_user(frame):
            self._reflection.on_frame(frame)
        if is_batch_lookup(code, frame.f_globals) and type(frame.f_locals[code.co_varnames[1]]) is not str:
            self.builder.add_names(facts_of(code).names, frozenset(), is_users=True)
        if origin is not Origin.STANDARD:
            values = [*frame.f_locals.values(), result]
            self.kernel_owners += [each for each in values if rule_of(each).owns_kernels]
            if self.on_stream is not None:
                if code.co_name == "__exit__":
                    values.append(inspect.getattr_static(values[0], "stream", None))
                for each in values:
                    if rule_of(each).is_stream:
                        self.on_stream(each)
        elif is_for_user and (refusal := side_effects.refusal_for_code(code, frame.f_globals)):
            self.refuse(refusal, frame)
        elif is_for_user and (frame.f_globals.get("__name__"), code.co_name) in LOOKUP_FUNCTIONS:
            self.snapshot.add(frame.f_locals.get("self", result), f"{code.co_name}()", is_root=True)

    def _on_call(self, frame: FrameType, function: Any, first: object) -> Repeat:
        origin, cls = origin_of_namespace(frame.f_globals), type(function)
        is_builtin = issubclass(cls, BuiltinFunctionType)
        is_slot_or_getter = cls in (WrapperDescriptorType, MethodWrapperType) or any(
            function is each for each in GETTERS
        )
        if (is_builtin or is_slot_or_getter) and is_reflective(
            function, side_effects.module_name(function) if is_builtin else ""
        ):
            return self._reflection.on_call(frame, function, first)
        if is_builtin and side_effects.is_noteworthy(function):
            if is_on_behalf_of_user(frame) and not self._is_ignored(function):
                self._on_standard_builtin(frame, function)
        elif is_builtin and any(library.is_noteworthy(function) for library in self.libraries):
            if origin is not Origin.OURS:
                self.builtin_names.add(function.__name__)
                self._ask_adapters(frame, function)
        elif function is io.FileIO:
            if is_on_behalf_of_user(frame):
                self.refuse(side_effects.outside("`FileIO()`"), frame)
        elif (is_unknown := is_extension(function)) or any(
            each.may_enqueue(function) for each in self.libraries
        ):
            if is_on_behalf_of_user(frame) and not (self._is_ignored(function) or self._is_exempt(frame)):
                self._ask_adapters(frame, function)
                self.trace.extensions.add(name_of_extension(function))
                if is_unknown:
                    self._reflection.expose_frame(frame)
                return Repeat.WITH_RETURN
        else:  # The hooks identify a callable object only by its class, and another instance may differ.
            return Repeat.NEVER if is_builtin or issubclass(cls, type) else Repeat.ELSEWHERE
        return Repeat.ALWAYS

    def _on_standard_builtin(self, frame: FrameType, function: Any) -> None:
        if function.__self__ is gc:
            resume_collector()
        if refusal := side_effects.refusal_for_builtin(function, frame.f_globals, self.snapshot):
            self.snapshot.add_consumed(function.__self__, "random")
            self.refuse(refusal, frame)

    def _ask_adapters(self, frame: FrameType, called: Any) -> None:
        for library in self.libraries:
            if (reason := library.refusal_for_call(called, frame)) is not None:
                self.refuse(Refusal.of(Kind.IRREVERSIBLE, reason), frame)

    def frames(self, frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None and frame is not self._caller:
            yield frame
            frame = frame.f_back

    def can_break_in(self, frame: FrameType) -> bool:
        """Return whether a read in `frame` is the call's own, and a resumed run could go on from it."""
        # Compiled code holds on to its stream. Untraced code, such as a signal handler, runs at other times.
        untraced = self.hidden_code | self._handler_codes
        return not self.hooks.is_inside_an_extension() and all(
            id(each.f_code) not in untraced or origin_of_namespace(each.f_globals) is Origin.OURS
            for each in self.frames(frame)
        )

    def users_line(self, frame: FrameType | None) -> str:
        return users_place((each, each.f_lineno) for each in self.frames(frame))

    def _is_ignored(self, builtin: Any) -> bool:
        return ignored_objects.covers_builtin(self.ignored, self.ignored_state, builtin)

    def _is_exempt(self, frame: FrameType | None) -> bool:
        """Return whether `frame` runs inside a memoised function, or one that `ignore=` covers."""
        is_exempt = any(
            id(each.f_code) in self.snapshot.memoised
            or (
                self.ignored_state.records
                and ignored_objects.covers_frame(self.ignored, self.ignored_state, each)
            )
            for each in self.frames(frame)
        )
        self.has_exempted |= is_exempt
        return is_exempt

    def refuse(self, refusal: Refusal, frame: FrameType | None) -> None:
        if all(each.detail != refusal.detail for each in self.refusals) and not self._is_exempt(frame):
            self.refusals.append(
                Refusal(refusal.kind, refusal.detail, self.users_line(frame), refusal.remedy)
            )
