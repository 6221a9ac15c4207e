"""The trace of a call, and its builder, which extends the snapshot with the names in each code object."""

from __future__ import annotations

import builtins
import enum
import gc
import weakref
from collections.abc import Hashable
from types import CodeType, FrameType, FunctionType
from typing import Any, Protocol

from cuda_graphkit.cache.reasons import Refusal
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.state.bytecode import facts_of, nested_in
from cuda_graphkit.cache.state.convention import convention_of
from cuda_graphkit.cache.state.origins import Origin, origin_of_namespace, package_of
from cuda_graphkit.cache.state.records import Exposure, Record
from cuda_graphkit.cache.state.rules import far_reaching_names, rule_of
from cuda_graphkit.cache.state.snapshot import Snapshot
from cuda_graphkit.cache.trace import modules
from cuda_graphkit.interop.library import Library
from cuda_graphkit.interop.transfers import HostDraw
from cuda_graphkit.interop.versions import is_batch_lookup

# Older cuda-bindings look up enum members in the driver calls that a capture adds. The names in this code,
# such as `values`, would make the capture read more state than the warm-up did, so it is skipped.
ENUM_LOOKUP = enum.Enum.__new__.__code__


class Break(Protocol):
    """A read to the host or a call of a marked function, with its outcome: see features/breaks."""

    def may_vary(self) -> bool:
        """Return whether its outcome is one of so many that it might never recur."""

    def is_like(self, other: object) -> bool:
        """Return whether the code goes the same way after both."""

    def refusal_for_changes(self) -> Refusal:
        """Return the reason to give if its outcome keeps changing."""

    def describe(self) -> str: ...


class Trace:
    """The code that one call ran, and the names that it mentions.

    A trace holds none of the call's data, so it can be kept. The next run starts its snapshot from it.
    """

    def __init__(self) -> None:
        self.codes: dict[int, tuple[CodeType, dict[str, Any]]] = {}
        self.names: set[str] = set()
        self.users_names: set[str] = set()
        self.takes_identities = False  # the user's code calls id() or hash(), so equal objects may differ
        self.has_drawn = False  # a default generator on the device advanced during the call
        self.rng_offsets: list[int] = []  # that generator's offsets at the warm-up's checkpoints
        self.may_write_buffers = self.may_write_items = False
        self.assigned_names: set[str] = set()  # by the user's code or a library's
        self.writes: set[Hashable] | None = None  # what the warm-up changed: see Effects.signatures
        self.extensions: set[str] = set()  # the names of the unknown compiled functions that were called
        self.eager_errors: set[str] = set()  # texts that mention capturing, though a warm-up raised them
        self.reflecting: set[int] = set()  # the IDs of the code under rule 2 of reflection.py
        self.taped: Library | None = None  # the library whose autograd records the call
        self.breaks: list[Any] = []  # each Break in turn
        self.has_marked_calls = False
        self.draws: list[tuple[int, HostDraw]] = []  # each with the number of breaks before it
        self.exposing_names: set[str] = set()
        self.exposed_types: dict[type, Exposure] = {}
        self.exposed_paths: dict[str, Exposure] = {}
        self.exposed_globals: dict[int, dict[str, Any]] = {}
        self.folded: dict[int, frozenset[str]] = {}  # by code ID, the names that a compiler has built in
        self.hidden_functions: list[weakref.ref[FunctionType]] = []  # see add_unreached_closure


def argument_names(call: Call) -> list[str]:
    """Return a name for each positional argument, followed by the keywords."""
    known = convention_of(call.function).positional
    return [
        known[index] if index < len(known) else f"argument {index}" for index in range(len(call.args))
    ] + [*call.kwargs]


class TraceBuilder:
    """Builds a call's trace and its snapshot together, as code runs."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.trace = snapshot, Trace()
        self._nested: set[int] = set()
        self._whole_names: set[str] = set()
        self.may_compare_or_print = False  # whether any of the user's code so far does

    def start(self, call: Call, earlier: Trace | None) -> None:
        """Add the arguments and the callable to the snapshot, then all that an `earlier` trace covered."""
        snapshot = self.snapshot
        if earlier is not None:
            snapshot.exposed_types |= earlier.exposed_types
            snapshot.exposed_paths |= earlier.exposed_paths
            snapshot.expose_under(earlier.exposing_names)
        for name, value in zip(argument_names(call), call.values(), strict=True):
            snapshot.add(value, name)
        rule = rule_of(call.function)
        is_function = rule.base is not object and not rule.member_tables
        name = str(getattr(call.function, "__name__", "the function")) if is_function else "self"
        snapshot.add(call.function, "model" if rule.member_tables else name)
        if earlier is not None:
            self._resume(earlier)

    def _resume(self, earlier: Trace) -> None:
        self.trace.taped, self.trace.takes_identities = earlier.taped, earlier.takes_identities
        self.trace.has_drawn, self.trace.rng_offsets = earlier.has_drawn, earlier.rng_offsets
        for code, namespace in earlier.codes.values():
            self.add_code(code, namespace)
        self.snapshot.add_names(earlier.names)
        self.add_names(frozenset(earlier.users_names), frozenset(), is_users=True)
        self.trace.writes, self.trace.reflecting = earlier.writes, set(earlier.reflecting)
        self.trace.assigned_names |= earlier.assigned_names
        self.trace.eager_errors |= earlier.eager_errors
        self.trace.breaks, self.trace.draws = earlier.breaks, earlier.draws
        self.trace.has_marked_calls = earlier.has_marked_calls
        for namespace in earlier.exposed_globals.values():
            self.expose_globals(namespace)
        for reference in earlier.hidden_functions:
            if (function := reference()) is not None:
                self._add_hidden(function)
        for key, names in earlier.folded.items():
            self.add_folded(*earlier.codes[key], names)

    def forget_path(self) -> None:
        """Drop what was true only of the way that the earlier trace went, before a run that goes another."""
        trace = self.trace
        trace.breaks, trace.draws, trace.rng_offsets, trace.taped, trace.writes = [], [], [], None, None
        trace.has_marked_calls = False

    def finish(self) -> Trace:
        trace, snapshot = self.trace, self.snapshot
        trace.names, trace.exposing_names = snapshot.names, snapshot.exposing_names
        trace.exposed_types, trace.exposed_paths = snapshot.exposed_types, snapshot.exposed_paths
        return trace

    def add_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        if id(code) in self.trace.codes:
            return
        self.trace.codes[id(code)] = code, namespace
        snapshot, origin = self.snapshot, origin_of_namespace(namespace)
        snapshot.enter(code)
        if origin is Origin.OURS or code is ENUM_LOOKUP:
            return
        facts = facts_of(code)
        snapshot.packages.add(package_of(namespace.get("__name__")))
        # The rest of a batch is new in each call, so it is guarded only if the tracer sees a lookup by index.
        names = frozenset({"data"}) if is_batch_lookup(code, namespace) else facts.names
        self.add_names(names, facts.assigned_names, origin is Origin.USER)
        self.trace.may_write_items |= facts.may_write_items
        if origin is not Origin.STANDARD:
            snapshot.add_globals(namespace, facts.global_names)
        elif "environ" in facts.global_names:
            snapshot.add_globals(namespace, ["environ"])
        if origin is Origin.USER:
            self.trace.may_write_buffers |= facts.may_write_buffers
            self._nested.update(map(id, nested_in(code)))
            self._whole_names.update(*facts.whole)
            self.may_compare_or_print |= facts.may_compare_or_print
            snapshot.add_globals(
                vars(builtins), [name for name in facts.global_names if name not in namespace]
            )
            modules.follow_modules(snapshot, code, namespace)

    def add_names(self, names: frozenset[str], assigned: frozenset[str], is_users: bool) -> None:
        self.snapshot.add_names(names)
        self.trace.assigned_names |= assigned
        if is_users:
            self.trace.users_names |= names
            self.snapshot.users_assignments |= assigned
            self.snapshot.add_users_names(names)
            self.snapshot.add_names(far_reaching_names(names))

    def is_used_whole(self, record: Record) -> bool:
        """Return whether the user's code may have done more with the object than read its attributes."""
        names = self.snapshot.names_of(record)
        return any(not name.isidentifier() or name in self._whole_names for name in names)

    def add_unreached_closure(self, frame: FrameType) -> None:
        """Add the closure of a running function that the snapshot lacks, such as a hook held by C++ code."""
        code = frame.f_code
        variables = [name for name in code.co_freevars if name != "__class__"]
        if not variables or id(code) in self._nested or id(code) in self.snapshot.functions:
            return
        functions = [each for each in gc.get_referrers(code) if type(each) is FunctionType]
        for function in functions:
            self._add_hidden(function)
        if not functions:  # `gc.freeze` hides objects from `get_referrers`.
            for name in variables:
                self.snapshot.add(frame.f_locals.get(name), name, is_root=True)

    def _add_hidden(self, function: FunctionType) -> None:
        self.trace.hidden_functions.append(weakref.ref(function))
        self.snapshot.add(function, function.__name__, is_root=True)

    def expose_globals(self, namespace: dict[str, Any]) -> None:
        self.trace.exposed_globals[id(namespace)] = namespace
        self.snapshot.expose_globals(namespace)

    def add_folded(self, code: CodeType, namespace: dict[str, Any], names: frozenset[str]) -> None:
        """Add the `names` that a compiler read for `code`, including those of functions that it inlined."""
        snapshot, opened = self.snapshot, set[Record]()
        self.trace.folded[id(code)] = names
        snapshot.add_names(names)
        snapshot.add_globals(namespace, sorted(names & namespace.keys()))
        snapshot.add_globals(vars(builtins), sorted(names & vars(builtins).keys() - {"_"}))
        while new := [each for group in snapshot.functions.values() for each in group if each not in opened]:
            opened.update(new)
            for function in (each.value for each in new):
                snapshot.enter(function.__code__)
                if origin_of_namespace(function.__globals__) is Origin.USER:
                    codes = function.__code__, *nested_in(function.__code__)
                    used = {name for each in codes for name in each.co_names}
                    snapshot.add_globals(
                        function.__globals__, sorted(used & names & function.__globals__.keys())
                    )

    def assume_all_code_ran(self) -> None:
        """Add the code of every reachable function, to take a snapshot of a call without running it."""
        known = -1
        while known != len(self.trace.codes):
            known = len(self.trace.codes)
            for records in list(self.snapshot.functions.values()):
                for function in [record.value for record in records]:
                    for code in (function.__code__, *nested_in(function.__code__)):
                        self.add_code(code, function.__globals__)
            # A model's `forward` is called by library code, which is not followed here.
            for record in list(self.snapshot.records.values()):
                if record.rule.member_tables:
                    self.snapshot.add_names(["forward"])
                    self.snapshot.expose(record.value, Exposure.DEEP)
