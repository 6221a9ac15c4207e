"""Compiles a snapshot into guards."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from cuda_graphkit.cache.guards._guards import Guards
from cuda_graphkit.cache.guards._kinds import Flag, GuardKind
from cuda_graphkit.cache.guards.listing import ANYTHING, CONSTANT, Edge, Guard, Listing
from cuda_graphkit.cache.state import accessors
from cuda_graphkit.cache.state._ambient import library_bit, where
from cuda_graphkit.cache.state.accessors import ABSENT, member_label
from cuda_graphkit.cache.state.constants import are_scalars, is_constant
from cuda_graphkit.cache.state.origins import is_definition
from cuda_graphkit.cache.state.records import FieldValues, Record
from cuda_graphkit.cache.trace.trace import argument_names
from cuda_graphkit.cache.trace.tracer import Tracer
from cuda_graphkit.graph._stream import PER_THREAD_STREAM

# A function that sets or reads a generator's state can depend on it without advancing it.
SEEDING_NAMES = frozenset({"seed", "get_state", "set_state", "getstate", "setstate", "bit_generator"})
THREAD_NAMES = frozenset({"get_ident", "get_native_id", "current_thread"})
SAME_OBJECT = "the object that it was"


class Place(NamedTuple):
    """The context and stream of a call's work, and the libraries and device that determine that stream."""

    context: int
    stream: int
    libraries: int
    device: int


def place_of(tracer: Tracer) -> Place:
    arrays = [each for each in tracer.snapshot.arrays if each.words and each.array]
    libraries = sum(library_bit(library) for library in {each.rule.library for each in arrays} if library)
    device = max((each.array.device for each in arrays if each.array), default=-1)
    return Place(*where(tracer.call.stream, libraries, max(device, -1)), libraries, max(device, -1))


def _key_label(path: str, key: Any) -> str:
    return accessors.entry_label(path, key[0]) if key[1] else f"a key of {path}"


def _member_label(path: str, key: Any) -> str:
    return member_label(path, key[0]) if key[1] else f"a member's name in {path}"


class Compiler:
    """Lays out registers and guards in the order that _guards.pyx requires.

    `moving` arrays may have any address, and on the host any contents. `pinned` host arrays must not move.
    """

    def __init__(
        self,
        tracer: Tracer,
        moving: Collection[Record] = (),
        operands: Sequence[Record] = (),
        pinned: Collection[Record] = (),
    ) -> None:
        self.tracer, self.snapshot = tracer, tracer.snapshot
        self.moving, self.pinned = set(moving), set(pinned)
        self.operands = {record: position for position, record in enumerate(operands)}
        self.guards: list[Guard] = []
        self.edges: list[Edge] = []
        self.roots: list[Any] = []
        self.registers: dict[Record, int] = {}
        self.aliases: list[tuple[int, Record, str]] = []
        self.must_not_alias: defaultdict[Any, list[int]] = defaultdict(list)
        self.ready: deque[Record] = deque()
        self.deferred: deque[Callable[[], None]] = deque()
        self._unchecked_class: type | None = None
        self._first_edge = 0
        self.guards_generators = not SEEDING_NAMES.isdisjoint(tracer.trace.users_names)
        self.guards_identities = tracer.trace.takes_identities
        self.arguments: list[str] = []

    def whole_call(self, place: Place, kernel_names: Collection[str] | None) -> Guards:
        """Return guards for a whole call. Settings that cannot affect the `kernel_names` are left out."""
        self._take_arguments(None)
        self._compile_settings(kernel_names)
        for record in self.snapshot.all_records():
            if record.is_root:
                self._register_root(record)
        guards = self._finish()
        assert self.operands.keys() <= self.registers.keys(), "the guards do not lead to every operand"
        guards.checks_place = True
        guards.context, guards.stream, guards.libraries, guards.device = place
        reads_thread_id = not THREAD_NAMES.isdisjoint(self.tracer.trace.users_names)
        guards.thread = threading.get_ident() if reads_thread_id or place.stream == PER_THREAD_STREAM else 0
        return guards

    def some_arguments(self, names: Collection[str]) -> Guards:
        """Return guards for the named arguments alone, which a replay by generation needs for its copies."""
        self._take_arguments(names)
        self._add(GuardKind.SETTINGS, self._register(None), "")
        return self._finish()

    def _take_arguments(self, only: Collection[str] | None) -> None:
        call = self.tracer.call
        self.arguments = ["the function", *argument_names(call)]
        values = call.function, *call.values()
        self.edges += [
            self._edge(None, value, name) if only is None or name in only else Edge(None, None, ANYTHING)
            for name, value in zip(self.arguments, values, strict=True)
        ]
        self._first_edge = len(self.edges)

    def _compile_settings(self, kernel_names: Collection[str] | None) -> None:
        tracer, names = self.tracer, []
        for library, setting, value in tracer.settings:
            if setting.is_left_to_tape and tracer.trace.taped is library:
                continue
            if not setting.counts_for(self.snapshot.names):
                continue
            if tracer.involves(library) and not (
                setting.chooses_kernels
                and kernel_names is not None
                and library.is_independent_of_settings(kernel_names, self.snapshot.names)
            ):
                self.edges.append(self._edge(setting.read, value, setting.name))
                names.append(setting.name)
        self._add(GuardKind.SETTINGS, self._register(None), "", label=lambda _, name: str(name), keys=names)

    def _finish(self) -> Guards:
        while self.ready or self.deferred:
            while self.ready:
                self._compile(self.ready.popleft())
            if self.deferred:
                self.deferred.popleft()()
        for register, record, path in self.aliases:
            self._add(
                GuardKind.ALIAS_MATCH, register, path, target=self.registers[record], other_source=record.path
            )
        call, snapshot = self.tracer.call, self.snapshot
        mode_switches = [
            switch
            for library in self.tracer.libraries
            if library.intercepts_reads(
                [each.value for each in snapshot.arrays if each.rule.library is library]
            )
            and self.tracer.involves(library)
            for switch in library.mode_switches()
        ]
        must_not_alias = tuple(group for group in self.must_not_alias.values() if len(group) > 1)
        return Guards(
            Listing(self.guards, self.edges, self.arguments),
            self.roots,
            len(call.args),
            tuple(call.kwargs),
            len(self.operands),
            must_not_alias,
            frozenset(snapshot.names),
            mode_switches or None,
        )

    def _register(self, root: Any) -> int:
        self.roots.append(root)
        return len(self.roots) - 1

    def _register_root(self, record: Record) -> None:
        if record not in self.registers:
            self.registers[record] = self._register(record.value)
            self.ready.append(record)

    def _edge(self, key: Any, value: Any, path: str) -> Edge:
        record = self.snapshot.record_of(value)
        if record is None:
            return Edge(key, value, CONSTANT)
        if record.is_root:
            return Edge(key, record.value, CONSTANT)
        register = self._register(None)
        if record in self.registers:
            self.aliases.append((register, record, path))
        else:
            self.registers[record] = register
            self.ready.append(record)
        return Edge(key, None, register)

    def _add(self, kind: GuardKind, register: int, source: str, **fields: Any) -> None:
        """Add a guard, with the edges that were added since the last one and any pending class check."""
        cls, self._unchecked_class = self._unchecked_class, None
        edges, self._first_edge = range(self._first_edge, len(self.edges)), len(self.edges)
        self.guards.append(Guard(kind, register, source, cls, edges, **fields))

    def _compile(self, record: Record) -> None:
        rule, register = record.rule, self.registers[record]
        # A root is always the same object, so its class needs a check only if `__class__` can be assigned.
        is_fixed = rule.by_identity and not (record.parts and is_definition(record.value))
        self._unchecked_class = None if record.is_root and is_fixed else rule.cls
        if not record.is_root and self._guards_identity_of(record):
            self._compile_identity(record, register)
        if rule.base is not tuple and not rule.is_stream and not rule.by_identity:
            # Objects of different classes or sizes cannot alias, which keeps the groups small.
            length = len(record.parts[0].values) if rule.accessors and record.parts else 0
            self.must_not_alias[id(rule.cls), record.array.shape if record.array else length].append(register)

        # Guards that can run Python code come after all the others: see _guards.pyx.
        slow: list[Callable[[], None]] = []
        if record.words and record.is_quick:
            self._compile_array(record)
        elif record.words:
            slow.append(partial(self._compile_array, record))
        for part in [
            *map(partial(self._without_moving_contents, record), record.parts),
            *self._extra_parts(record),
        ]:
            is_ordered = part.accessor is accessors.ORDERED_ENTRIES and len(part.keys) > 1
            is_slow = part.accessor.runs_python or is_ordered
            # An array is checked before its attributes, because that gives the clearer explanation.
            if is_slow or (record.words and not record.is_quick):
                slow.append(partial(self._compile_part, record, part, is_slow))
            else:
                self._compile_part(record, part, False)
        if slow:
            self._add(GuardKind.HOLD, register, record.path)
            self.deferred += slow
        if record in self.operands:
            self._add(GuardKind.OPERAND, register, record.path, target=self.operands[record])
        if self._unchecked_class is not None:
            self._add(GuardKind.TYPE_MATCH, register, record.path)

    def _compile_array(self, record: Record) -> None:
        may_move = record in self.moving or (record.rule.library is not None and record.is_empty())
        flags = Flag.QUICK * record.is_quick | Flag.ANY_ADDRESS * may_move
        fields = {"flags": flags, "reader": record.rule.reader, "words": record.words}
        self._add(GuardKind.ARRAY_MATCH, self.registers[record], record.path, **fields)

    def _guards_identity_of(self, record: Record) -> bool:
        can_be_made_anew = record.rule.base is tuple or record in self.moving
        return record.rule.by_identity or (self.guards_identities and not can_be_made_anew)

    def _compile_identity(self, record: Record, register: int) -> None:
        try:
            self._add(
                GuardKind.ID_MATCH,
                register,
                record.path,
                reference=weakref.ref(record.value),
                other_source=SAME_OBJECT,
            )
        except TypeError:  # The object allows no weak reference, so a register keeps it alive.
            self._add(
                GuardKind.ALIAS_MATCH,
                register,
                record.path,
                target=self._register(record.value),
                other_source=SAME_OBJECT,
            )

    def _without_moving_contents(self, record: Record, part: FieldValues) -> FieldValues:
        if record not in self.moving or not isinstance(part.accessor, accessors.HostContents):
            return part
        layout = accessors.Listed(part.accessor.layout, names=part.accessor.names[:-1])
        return FieldValues(layout, part.keys[:-1], part.values[:-1])

    def _extra_parts(self, record: Record) -> list[FieldValues]:
        parts, value, generator = [], record.value, record.rule.generator
        if generator is not None and self.guards_generators:
            state = accessors.Listed(lambda each: [generator.read(each)], names=["'s state"])
            parts.append(FieldValues(state, *state.read(value, ())))
        if record in self.pinned:
            describe = record.host_contents().describe
            address = accessors.Listed(lambda each: [describe(each).address], names=[".address"])
            parts.append(FieldValues(address, *address.read(value, ())))
        return parts

    def _compile_part(self, record: Record, part: FieldValues, is_slow: bool) -> None:
        accessor, path = part.accessor, record.path
        add = partial(self._add, register=self.registers[record], source=path, accessor=accessor)
        if isinstance(accessor, accessors.Entries):
            for key, value in zip(part.keys, part.values, strict=True):
                self.edges.append(self._edge(None, key, f"a key of {path}"))
                self.edges.append(self._edge(None, value, accessor.label(path, key)))
            keys = [
                (key if is_constant(key) else ..., is_value)
                for key in part.keys
                for is_value in (False, True)
            ]
            kind, getter = (
                (GuardKind.LISTED_VALUES, _ordered_items) if is_slow else (GuardKind.DICT_ITEMS, None)
            )
            add(kind, label=_member_label if record.is_member_table else _key_label, keys=keys, getter=getter)
            return
        if isinstance(accessor, accessors.Items | accessors.Listed) and are_scalars(part.values):
            self.edges += (Edge(None, value, CONSTANT) for value in part.values)
        else:
            for key, value in zip(part.keys, part.values, strict=True):
                lookup = key.getter if isinstance(accessor, accessors.Fields) else key
                self.edges.append(self._edge(lookup, value, accessor.label(path, key)))
        add = partial(add, label=accessor.label, keys=part.keys)
        if isinstance(accessor, accessors.Namespace):
            self._compile_namespace(record, part, accessor, add)
        elif isinstance(accessor, accessors.Listed):
            add(
                GuardKind.LISTED_VALUES if accessor.runs_python else GuardKind.SET_MEMBERS,
                getter=accessor.getter,
            )
        elif isinstance(accessor, accessors.Items):
            add(GuardKind.SEQUENCE_ITEMS)
        elif part.keys:
            add(GuardKind.FIELDS)

    def _compile_namespace(
        self, record: Record, part: FieldValues, accessor: accessors.Namespace, add: Callable[..., None]
    ) -> None:
        known = None
        if part.present is not None:
            known = part.present.union(self.snapshot.ignored.keys_of(record.value))
            if not (record.is_exposed or part.is_trusted):
                known &= self.snapshot.names
        if accessor.runs_python:
            self.edges.append(Edge(None, (), CONSTANT))
            names = None if record.is_exposed else frozenset(self.snapshot.names)
            getter = _lister(accessor, part.keys, known or frozenset(), names)
            add(GuardKind.LISTED_VALUES, keys=[*part.keys, "__dict__"], getter=getter)
            return
        counts_order = record.is_exposed and part.present is not None and not part.is_trusted
        add(
            GuardKind.ATTRIBUTES if isinstance(accessor, accessors.Attributes) else GuardKind.GLOBALS,
            flags=Flag.ANY_NAME * record.is_exposed | Flag.TRUSTED * part.is_trusted,
            known_keys=known,
            key_order=self._order_of(record, part) if counts_order else None,
        )

    def _order_of(self, record: Record, part: FieldValues) -> tuple[str, ...] | None:
        ignored = self.snapshot.ignored.keys_of(record.value)
        order = tuple(key for key in part.order if type(key) is str and key not in ignored)
        return order if len(order) > 1 else None


def _ordered_items(table: Any) -> list[Any]:
    """List an OrderedDict's keys and values. Its order is kept outside the dict and the dict's version."""
    keys, values = accessors.ORDERED_ENTRIES.read(table, ())
    return [each for pair in zip(keys, values, strict=True) for each in pair]


def _lister(
    accessor: accessors.Namespace, keys: Sequence[str], known: frozenset[str], names: frozenset[str] | None
) -> Callable[[Any], list[Any]]:
    """Return a getter that lists the values under `keys`, and then a tuple of the guarded new keys."""

    def list_values(holder: Any) -> list[Any]:
        table = accessor.table(holder)
        new = tuple(key for key in table if key not in known and (names is None or key in names))
        return [*(table.get(key, ABSENT) for key in keys), new]

    return list_values
