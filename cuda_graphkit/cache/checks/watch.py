"""Runs a call once, keeps its snapshot ahead of it, and notices what no snapshot can show."""

from __future__ import annotations

import gc
import inspect
import io
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FrameType
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit._interrupts import resume_collector, without_collector
from cuda_graphkit.cache.checks import host, readings, vouching
from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.checks._taps import OPENING_NAMES, Access
from cuda_graphkit.cache.checks._tracer import Interest, Tracer
from cuda_graphkit.cache.checks.code import facts_of
from cuda_graphkit.cache.checks.finders import FIELD_TABLE, Finders, is_finder
from cuda_graphkit.cache.checks.foreign import Handovers, is_foreign_builtin
from cuda_graphkit.cache.checks.ignoring import Ignored
from cuda_graphkit.cache.checks.imports import Imports
from cuda_graphkit.cache.checks.locks import LockUse
from cuda_graphkit.cache.checks.origins import (
    Origin,
    is_on_behalf_of_user,
    origin_of_namespace,
    place,
    users_place,
)
from cuda_graphkit.cache.checks.pinned import wait_for_downloads
from cuda_graphkit.cache.checks.reach import Reach, Walk
from cuda_graphkit.cache.checks.records import Record
from cuda_graphkit.cache.checks.reflection import NOTABLE_NAMES, Reflection, Use
from cuda_graphkit.cache.checks.rules import SCALARS, rule_of
from cuda_graphkit.cache.checks.snapshot import Snapshot
from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.interop.base import Setting, Switch
from cuda_graphkit.interop.duties import Library

ASKS_ABOUT_CAPTURE = re.compile("capturing|captured")
READING_GLOBALS = frozenset({"globals", "eval", "exec"})
TOO_MANY_KINDS = Refusal(
    Kind.TOO_LARGE,
    "it reaches over 40 kinds of compiled object that find their attributes in their own ways, "
    "or over 300 compiled operators of one form",
    remedy="Name some in `ignore=` if they have no bearing on the work",
)


def _before_reading(stream: object, on_array: Callable[[Record], object] | None, record: Record) -> None:
    wait_for_downloads(record, stream)
    if on_array is not None:
        on_array(record)


class Watch:
    """One observed run. It owns the snapshot, and collects the refusals in the order of their causes."""

    def __init__(
        self,
        call: Call,
        ignored: Ignored,
        is_lenient: bool,
        earlier: Reach | None = None,
        on_array: Callable[[Record], object] | None = None,
    ) -> None:
        self.call, self.ignored, self.libraries = call, ignored, interop.libraries()
        self.snapshot = Snapshot(ignored, is_lenient)
        self.snapshot.on_array = partial(_before_reading, call.stream, on_array)
        self.walk = Walk(self.snapshot)
        self.vouched = Snapshot(Ignored())
        self.settings: list[tuple[Library, Setting, object]] = []
        self.objections: list[tuple[Library, Refusal]] = []
        self.refusals: list[Refusal] = []
        self.is_complete = True  # until the walk has to stop
        self.kernel_owners: list[object] = []
        self.has_loaded_kernels = False
        self.builtin_names: set[str] = set()  # of those that an adapter finds noteworthy
        self.hidden_code: set[int] = set()  # by identity
        self.switches: list[Switch] = []  # for the next run
        self.on_stream: Callable[[Any], object] | None = None  # hears of those in the code's variables
        self._entered_from: dict[int, str] = {}
        self._locks, self._imports, self._finders = LockUse(), Imports(), Finders(self.snapshot)
        self._reflection = Reflection(self.walk)
        self._caller: FrameType | None = None
        blinds = [blind for library in self.libraries for blind in library.blinds()]
        self.tracer = Tracer(blinds, self.snapshot.names, NOTABLE_NAMES)
        self.snapshot.tap = self.tracer.tap
        self._handovers = Handovers(self.snapshot, self.tracer)
        self.tracer.tap(io.open, False)  # compiled code, such as np.fromfile, finds these by itself
        self.tracer.tap(io.FileIO, True)
        self.tracer.unseen(self._carefully, self._prepare, earlier)

    def _prepare(self, earlier: Reach | None) -> None:
        if self.ignored.objects or self.ignored.pairs:
            self.vouched = vouching.snapshot_of_ignored(self.ignored)
        self.walk.start(self.call, earlier)
        for library in self.libraries:
            for name, generator in library.generators():
                self.snapshot.add_probe(generator, name)

    def read_surroundings(self) -> None:
        """Not behind the blinds, which are settings themselves."""
        for library in self.libraries:
            for setting in library.settings():
                self.settings.append((library, setting, value := setting.read()))
                if type(value) not in SCALARS:
                    self.tracer.unseen(self._carefully, self.snapshot.add, value, setting.name)
            if (objection := library.objection_to_surroundings()) is not None:
                self.objections.append((library, Refusal.of(Kind.SURROUNDINGS, objection)))

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._caller = sys._getframe()
        try:
            self.switches += [each for library in self.libraries for each in library.switches_for_watching()]
            # Finalisers would count as part of the call.
            return without_collector(self.tracer.run, self, function, args, kwargs, self.switches)
        finally:
            self._caller, self.switches = None, []

    def involves(self, library: Library) -> bool:
        return not self.snapshot.packages.isdisjoint(library.packages)

    def surrounding_objections(self) -> list[Refusal]:
        return [refusal for library, refusal in self.objections if self.involves(library)]

    def asks_about_capture(self) -> bool:
        return any(map(ASKS_ABOUT_CAPTURE.search, self.walk.reach.users_names))

    def conclude(self) -> None:
        """Add the refusals that only the whole run can show."""
        self.refusals[:0] = self.surrounding_objections()
        for library in filter(self.involves, self.libraries):
            if objection := library.objection_to_names(self.walk.reach.users_names):
                self.refusals.append(Refusal.of(Kind.IRREVERSIBLE, objection))
        self.refusals += filter(None, [self._locks.refusal_for_kept()])
        self._carefully(self._imports.conclude, self.snapshot, self.refusals)
        shown = itertools.starmap(readings.has_shown_a_warning, self.walk.reach.codes.values())
        if self._reflection.has_consulted_filters or any(shown):  # other filters could show it, or raise it
            self._carefully(self.snapshot.add_reading, readings.WARNING_FILTERS)
        if FIELD_TABLE in self.walk.reach.users_names:
            self._carefully(self._finders.add_all_fields)
        for name in sorted(self.walk.reach.users_names & host.FRAME_TABLES):
            self.refusals.append(host.reads_frames(name, self.place_of(name)))
        if "datetime64" in self.walk.reach.users_names:
            for word in sorted(self.walk.reach.users_names & host.CALENDAR):
                self.refusals.append(host.reads_clock(f"datetime64({word!r})", self.place_of("datetime64")))
        if self.tracer.was_displaced:
            self.refusals.append(
                Refusal(Kind.SURROUNDINGS, "a profiler or a debugger kept it from being watched")
            )
        if self.tracer.was_deaf:
            self.refusals.append(TOO_MANY_KINDS)
        if self.asks_about_capture():
            # Such code leaves its reads out of a capture.
            self.refusals = [each for each in self.refusals if each.kind is not Kind.HOST_READ]

    def place_of(self, name: str) -> str:
        """The user's line that assigns to `name`, or else mentions it, or calls the library that does."""
        places: dict[bool, str] = {}
        for code, namespace in self.walk.reach.codes.values():
            if name in code.co_names or name in code.co_freevars:
                line, assigns = facts_of(code).line_of(name)
                own = place(code.co_filename, line) if origin_of_namespace(namespace) is Origin.USER else ""
                if where := self._entered_from.get(id(code), own):
                    places.setdefault(assigns, where)
        return places.get(True) or places.get(False, "")

    # What the tracer calls.

    def first_entry(self, frame: FrameType, code: CodeType) -> Interest:
        interest: Interest | None = self._carefully(self._first_entry, frame, code)
        return interest or Interest.ONCE

    def every_frame(self, frame: FrameType, result: object) -> None:
        self._carefully(self._every_frame, frame, result)

    def builtin(self, frame: FrameType, function: Any) -> bool:
        return bool(self._carefully(self._builtin, frame, function))

    def use(self, frame: FrameType, use: tuple[Access, object, str]) -> None:
        self._carefully(self._use, frame, use)

    def _carefully(self, method: Callable[..., Any], *args: Any) -> Any:
        """The user's function is running, and must not hear of our troubles."""
        if not self.is_complete:
            return None
        try:
            return method(*args)
        except Exception as error:
            self.refusals.append(Refusal.for_error(error))
        self.is_complete = False
        return None

    def _first_entry(self, frame: FrameType, code: CodeType) -> Interest:
        namespace = frame.f_globals
        origin = origin_of_namespace(namespace)
        if id(code) in self.hidden_code or host.is_collectors(code):
            return Interest.NOTHING_BELOW
        if origin is Origin.STANDARD and code.co_name in (host.IMPORTING, host.WARNING):
            return Interest.ONLY_ITS_START
        is_generated = "__name__" not in namespace
        if (origin is Origin.LIBRARY or is_generated) and any(
            each.is_housekeeping(code) for each in self.libraries
        ):
            return Interest.NOTHING_BELOW
        self.walk.add_code(code, namespace)
        for library in self.libraries if id(code) not in self.walk.reach.folded else ():
            if (names := library.folded_names(code)) is not None:
                self.walk.add_folded(code, namespace, names)
        if origin is Origin.OURS:
            return Interest.ONCE
        if (caller := self.users_line(frame)) != place(code.co_filename, frame.f_lineno):
            self._entered_from[id(code)] = caller
        for probe in self.snapshot.probes.values():
            if getattr(probe.value, "gi_code", None) is code:
                self._refuse(host.advanced(probe.path), frame.f_back)

        shows_streams = self.on_stream is not None and facts_of(code).mentions_streams
        if origin is Origin.LIBRARY:
            self._ask_adapters(frame, code)
            return Interest.EVERY_FRAME if shows_streams and code.co_name == "__exit__" else Interest.ONCE
        if origin is Origin.USER:
            self.walk.add_unreached_closure(frame)
        facts = facts_of(code)
        is_notable = origin is Origin.STANDARD and (
            not self._follow_standard_code(frame)
            or host.refusal_for_code(code, namespace) is not None
            or is_finder(code, namespace)
        )
        loads_kernels = any(not facts.names.isdisjoint(each.kernel_loading_names) for each in self.libraries)
        self.has_loaded_kernels |= loads_kernels
        meets_compiled = self._handovers.wants_frames_like(frame)
        return (
            Interest.EVERY_FRAME
            if meets_compiled or is_notable or loads_kernels or shows_streams
            else Interest.ONCE
        )

    def _follow_standard_code(self, frame: FrameType) -> bool:
        """False if it is trusted this time, since the user's code may yet call it too."""
        if id(frame.f_code) not in self.walk.run_for_user:
            if not is_on_behalf_of_user(frame) or host.follows_a_death(frame) or self._is_excused(frame):
                return False
            self.walk.add_run_for_user(frame.f_code, frame.f_globals)
        return True

    def _every_frame(self, frame: FrameType, result: object) -> None:
        code = frame.f_code
        self._handovers.see_frame(frame, result)
        if origin_of_namespace(frame.f_globals) is not Origin.STANDARD:
            values = [*frame.f_locals.values(), result]
            self.kernel_owners += [each for each in values if rule_of(each).owns_kernels]
            if self.on_stream is not None:
                if code.co_name == "__exit__":
                    values.append(inspect.getattr_static(values[0], "stream", None))
                for each in values:
                    if rule_of(each).is_stream:
                        self.on_stream(each)
        elif is_on_behalf_of_user(frame):
            if refusal := host.refusal_for_code(code, frame.f_globals):
                self._refuse(refusal, frame)
            elif id(code) in self.walk.reach.codes:
                self._follow_standard_code(frame)
                self._finders.hear(frame, result)
            elif code.co_name == host.IMPORTING and not self._is_excused(frame):
                self._imports.note(frame.f_locals["name"], self.users_line(frame))

    def _builtin(self, frame: FrameType, function: Any) -> bool:
        name = function.__name__
        if reading := readings.for_builtin(function, host.module_name(function)):
            is_news = reading.key not in self.snapshot.readings and is_on_behalf_of_user(frame)
            if is_news and not (self._vouches_for(function) or self._is_excused(frame)):
                self.snapshot.add_reading(reading)
        if name in OPENING_NAMES:
            if (origin := origin_of_namespace(frame.f_globals)) is not Origin.OURS:
                self._reflection.open(function.__self__, origin)
        elif name in READING_GLOBALS and host.module_name(function) == "builtins":
            if origin_of_namespace(frame.f_globals) is Origin.USER:
                self.walk.expose_globals(frame.f_globals)
        elif host.is_lock(function.__self__):
            is_checked = is_on_behalf_of_user(frame) and not self._vouches_for(function)
            if is_checked and (refusal := self._locks.note(frame, function)):
                self._refuse(refusal, frame)
        elif reading is None and host.is_noteworthy(function):
            if function.__self__ is gc and is_on_behalf_of_user(frame):
                resume_collector()
            refusal = host.refusal_for_builtin(function, self.snapshot)
            if refusal and is_on_behalf_of_user(frame) and not self._vouches_for(function):
                self.snapshot.add_probe(function.__self__, "random")
                self._refuse(refusal, frame)
        elif any(library.is_noteworthy(function) for library in self.libraries):
            if origin_of_namespace(frame.f_globals) is not Origin.OURS:
                self.builtin_names.add(name)
                self._ask_adapters(frame, function)
        elif is_foreign_builtin(function):  # a bound one is new at each use
            self._handovers.tap(function)
        else:
            return reading is not None
        return True

    def _ask_adapters(self, frame: FrameType, called: Any) -> None:
        is_users_call = type(called) is not CodeType and origin_of_namespace(frame.f_globals) is Origin.USER
        for library in self.libraries:
            if (objection := library.objection_to_call(called, frame)) is not None:
                self._refuse(Refusal.of(Kind.IRREVERSIBLE, objection), frame)
            elif is_users_call and (operation := library.host_read(called)):
                self.refusals.append(host.host_read(operation, self.users_line(frame)))

    def _use(self, frame: FrameType, use: tuple[Access, object, str]) -> None:
        access, subject, name = use
        is_root = frame is self._caller  # the function itself is compiled
        origin = Origin.USER if is_root else origin_of_namespace(frame.f_globals)
        if origin is Origin.OURS:
            return
        if access is Access.HANDOVER:
            if origin is not Origin.LIBRARY:
                self._handovers.hear(subject)
            return
        is_for_user = is_root or is_on_behalf_of_user(frame)
        self._reflection.hear(Use(access, subject, name, frame.f_code.co_name, origin, is_for_user))
        if not is_for_user:
            return
        if method := host.hidden_method(subject, name):  # compiled code may call it
            self._builtin(frame, method)
        elif name == "__repr__" and host.is_lock(subject) and self.snapshot.record_of(subject):
            self._refuse(host.outside("a lock's repr"), frame)

    def frames(self, frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None and frame is not self._caller:
            yield frame
            frame = frame.f_back

    def users_line(self, frame: FrameType | None) -> str:
        return users_place((each, each.f_lineno) for each in self.frames(frame))

    def _vouches_for(self, builtin: Any) -> bool:
        return vouching.covers_builtin(self.ignored, self.vouched, builtin)

    def _is_excused(self, frame: FrameType | None) -> bool:
        """Whether it runs inside a memoised function, or a function or method that the user ignores."""
        return any(
            id(each.f_code) in self.snapshot.memoised
            or (self.vouched.records and vouching.covers_frame(self.ignored, self.vouched, each))
            for each in self.frames(frame)
        )

    def _refuse(self, refusal: Refusal, frame: FrameType | None) -> None:
        if all(each.detail != refusal.detail for each in self.refusals) and not self._is_excused(frame):
            self.refusals.append(
                Refusal(refusal.kind, refusal.detail, self.users_line(frame), refusal.remedy)
            )
