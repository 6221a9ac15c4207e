"""Compiles a snapshot into guards."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from cuda_graphkit.cache.checks import facets
from cuda_graphkit.cache.checks._ambient import library_bit, where
from cuda_graphkit.cache.checks._guards import Guards
from cuda_graphkit.cache.checks._ops import Flag, Op
from cuda_graphkit.cache.checks.constants import are_scalars, is_constant
from cuda_graphkit.cache.checks.facets import ABSENT, member_label
from cuda_graphkit.cache.checks.origins import is_definition
from cuda_graphkit.cache.checks.reach import argument_names
from cuda_graphkit.cache.checks.records import Part, Record
from cuda_graphkit.cache.checks.watch import Watch
from cuda_graphkit.graph._stream import PER_THREAD_STREAM

CONSTANT, ANYTHING = -1, -2  # in an edge, where its register would be
# A function that sets or reads a generator's state can depend on it without moving it on.
SEEDING_NAMES = frozenset({"seed", "get_state", "set_state", "getstate", "setstate", "bit_generator"})
THREAD_NAMES = frozenset({"get_ident", "get_native_id", "current_thread"})
Label = Callable[[str, Any], str]


class Place(NamedTuple):
    """Where a call's work goes, and the arrays' libraries and device, whose current stream that is."""

    context: int
    stream: int
    libraries: int
    device: int


def place_of(watch: Watch) -> Place:
    arrays = [each for each in watch.snapshot.arrays if each.words and each.array]
    libraries = sum(library_bit(library) for library in {each.rule.library for each in arrays} if library)
    device = max((each.array.device for each in arrays if each.array), default=-1)
    return Place(*where(watch.call.stream, libraries, max(device, -1)), libraries, max(device, -1))


class Note(NamedTuple):
    """What explains a guard's failure. It holds none of the user's objects."""

    path: str
    first_edge: int
    label: Label | None = None
    keys: Sequence[Any] = ()  # one for each edge, or a function's names for them
    expected: Any = None


class Notes(NamedTuple):
    """The notes of all guards, and what their edges expect."""

    guards: list[Note]
    constants: list[Any]
    arguments: list[str]


def _key_label(path: str, key: Any) -> str:
    return facets.entry_label(path, key[0]) if key[1] else f"a key of {path}"


def _member_label(path: str, key: Any) -> str:
    return member_label(path, key[0]) if key[1] else f"a member's name in {path}"


class Compiler:
    """Lays out registers and guards in the order that _guards.pyx requires.

    `moving` arrays may have any address, and on the host any contents. `pinned` host arrays may not move.
    """

    def __init__(
        self,
        watch: Watch,
        moving: Collection[Record] = (),
        operands: Sequence[Record] = (),
        pinned: Collection[Record] = (),
    ) -> None:
        self.watch, self.snapshot = watch, watch.snapshot
        self.moving, self.pinned = set(moving), set(pinned)
        self.operands = {record: position for position, record in enumerate(operands)}
        self.guards: list[tuple[Any, ...]] = []
        self.edges: list[tuple[Any, Any, int]] = []
        self.notes: list[Note] = []
        self.roots: list[Any] = []
        self.registers: dict[Record, int] = {}
        self.aliases: list[tuple[int, Record, str]] = []
        self.twins: defaultdict[Any, list[int]] = defaultdict(list)
        self.ready: deque[Record] = deque()
        self.put_off: deque[Callable[[], None]] = deque()
        self._unchecked_class: type | None = None
        self._first_edge = 0
        self.guards_generators = not SEEDING_NAMES.isdisjoint(watch.walk.reach.users_names)
        self.guards_identities = watch.walk.reach.takes_identities
        self.arguments: list[str] = []

    def whole_call(self, place: Place, kernel_names: Collection[str] | None) -> Guards:
        """With `kernel_names`, settings are left out that could not have changed those kernels."""
        self._take_arguments(None)
        self._compile_settings(kernel_names)
        for record in self.snapshot.all_records():
            if record.is_root:
                self._register_root(record)
        guards = self._finish()
        assert self.operands.keys() <= self.registers.keys(), "the guards do not lead to every operand"
        guards.checks_place = True
        guards.context, guards.stream, guards.libraries, guards.device = place
        knows_its_thread = not THREAD_NAMES.isdisjoint(self.watch.walk.reach.users_names)
        guards.thread = threading.get_ident() if knows_its_thread or place.stream == PER_THREAD_STREAM else 0
        return guards

    def some_arguments(self, names: Collection[str]) -> Guards:
        """For a bypass, which still has to find the arrays that it copies."""
        self._take_arguments(names)
        self._add(Op.SETTINGS, self._register(None), Note("", len(self.edges)))
        return self._finish()

    def _take_arguments(self, only: Collection[str] | None) -> None:
        call = self.watch.call
        self.arguments = ["the function", *argument_names(call)]
        values = call.function, *call.values()
        self.edges += [
            self._edge(None, value, name) if only is None or name in only else (None, None, ANYTHING)
            for name, value in zip(self.arguments, values, strict=True)
        ]
        self._first_edge = len(self.edges)

    def _compile_settings(self, kernel_names: Collection[str] | None) -> None:
        watch, names = self.watch, []
        for library, setting, value in watch.settings:
            if (
                setting.is_left_to_tape
                and watch.walk.reach.taped is library
                and not watch.asks_about_capture()
            ):
                continue
            if not setting.counts_for(self.snapshot.names):
                continue
            if watch.involves(library) and not (
                setting.chooses_kernels
                and kernel_names is not None
                and library.has_no_choice(kernel_names, self.snapshot.names)
            ):
                self.edges.append(self._edge(setting.read, value, setting.name))
                names.append(setting.name)
        note = Note("", self._first_edge, lambda _, name: str(name), names)
        self._add(Op.SETTINGS, self._register(None), note)

    def _finish(self) -> Guards:
        while self.ready or self.put_off:
            while self.ready:
                self._compile(self.ready.popleft())
            if self.put_off:
                self.put_off.popleft()()
        for register, record, path in self.aliases:
            self._add(
                Op.SAME,
                register,
                Note(path, len(self.edges), expected=record.path),
                number=self.registers[record],
            )
        call, snapshot = self.watch.call, self.snapshot
        blinds = [
            blind
            for library in self.watch.libraries
            if library.intercepts_reads(
                [each.value for each in snapshot.arrays if each.rule.library is library]
            )
            and self.watch.involves(library)
            for blind in library.blinds()
        ]
        twins = tuple(group for group in self.twins.values() if len(group) > 1)
        guards = Guards(
            self.guards,
            self.edges,
            self.roots,
            len(call.args),
            tuple(call.kwargs),
            len(self.operands),
            twins,
            frozenset(snapshot.names),
            blinds or None,
        )
        guards.notes = Notes(self.notes, [constant for _, constant, _ in self.edges], self.arguments)
        return guards

    def _register(self, root: Any) -> int:
        self.roots.append(root)
        return len(self.roots) - 1

    def _register_root(self, record: Record) -> None:
        if record not in self.registers:
            self.registers[record] = self._register(record.value)
            self.ready.append(record)

    def _edge(self, key: Any, value: Any, path: str) -> tuple[Any, Any, int]:
        record = self.snapshot.record_of(value)
        if record is None:
            return key, value, CONSTANT
        if record.is_root:
            return key, record.value, CONSTANT
        register = self._register(None)
        if record in self.registers:
            self.aliases.append((register, record, path))
        else:
            self.registers[record] = register
            self.ready.append(record)
        return key, None, register

    def _add(
        self,
        op: Op,
        register: int,
        note: Note,
        flags: int = 0,
        number: int = 0,
        first: Any = None,
        second: Any = None,
    ) -> None:
        """The guard gets the edges that were added since the last one."""
        cls, self._unchecked_class = self._unchecked_class, None
        self.guards.append(
            (op, flags, register, cls, len(self.edges) - self._first_edge, number, first, second)
        )
        self.notes.append(note if note.expected or cls is None else Note(*note[:-1], cls))
        self._first_edge = len(self.edges)

    def _compile(self, record: Record) -> None:
        rule, register = record.rule, self.registers[record]
        note = Note(record.path, len(self.edges))
        # A root is held, so its class needs a check only if it can be given another.
        is_fixed = rule.by_identity and not (record.parts and is_definition(record.value))
        self._unchecked_class = None if record.is_root and is_fixed else rule.cls
        if not record.is_root and self._counts_identity(record):
            self._compile_identity(record, register, note)
        if rule.base is not tuple and not rule.is_stream and not rule.by_identity:
            size = (
                record.array.shape
                if record.array
                else len(record.parts[0].values)
                if rule.facets and record.parts
                else 0
            )
            self.twins[id(rule.cls), size].append(register)

        slow: list[Callable[[], None]] = []
        if record.words:
            is_empty = rule.library is not None and record.is_empty()
            flags = Flag.QUICK * record.is_quick | Flag.ANY_ADDRESS * (is_empty or record in self.moving)

            def compile_array() -> None:
                self._add(
                    Op.ARRAY,
                    register,
                    Note(record.path, len(self.edges), expected=(rule.reader, record.words)),
                    flags,
                    0,
                    rule.reader,
                    record.words,
                )

            compile_array() if record.is_quick else slow.append(compile_array)
        for part in [*map(partial(self._loosened, record), record.parts), *self._further_parts(record)]:
            is_ordered = part.facet is facets.ORDERED_ENTRIES and len(part.keys) > 1
            is_slow = part.facet.runs_python or is_ordered
            # An array's own properties explain a change better than the attributes behind them.
            if is_slow or (record.words and not record.is_quick):
                slow.append(partial(self._compile_part, record, part, is_slow))
            else:
                self._compile_part(record, part, False)
        if slow:
            self._add(Op.HOLD, register, Note(record.path, len(self.edges)))
            self.put_off += slow
        if record in self.operands:
            self._add_operand(record)
        if self._unchecked_class is not None:
            self._add(Op.TYPE, register, Note(record.path, len(self.edges)))

    def _add_operand(self, record: Record) -> None:
        note = Note(record.path, len(self.edges))
        self._add(Op.OPERAND, self.registers[record], note, number=self.operands[record])

    def _counts_identity(self, record: Record) -> bool:
        can_be_made_anew = record.rule.base is tuple or record in self.moving
        return record.rule.by_identity or (self.guards_identities and not can_be_made_anew)

    def _compile_identity(self, record: Record, register: int, note: Note) -> None:
        try:
            self._add(Op.IDENTITY, register, note, first=weakref.ref(record.value))
        except TypeError:
            self._add(
                Op.SAME,
                register,
                note._replace(expected="the object that it was"),
                number=self._register(record.value),
            )

    def _loosened(self, record: Record, part: Part) -> Part:
        if record not in self.moving or not isinstance(part.facet, facets.HostContents):
            return part
        layout = facets.Listed(part.facet.layout, names=part.facet.names[:-1])
        return Part(layout, part.keys[:-1], part.values[:-1])

    def _further_parts(self, record: Record) -> list[Part]:
        parts, value, generator = [], record.value, record.rule.generator
        if generator is not None and self.guards_generators:
            state = facets.Listed(lambda each: [generator.read(each)], names=["'s state"])
            parts.append(Part(state, *state.read(value, ())))
        if record in self.pinned:
            describe = record.host_contents().describe
            address = facets.Listed(lambda each: [describe(each).address], names=[".address"])
            parts.append(Part(address, *address.read(value, ())))
        return parts

    def _compile_part(self, record: Record, part: Part, is_slow: bool) -> None:
        facet, register, path, start = part.facet, self.registers[record], record.path, len(self.edges)
        if isinstance(facet, facets.Entries):
            for key, value in zip(part.keys, part.values, strict=True):
                self.edges += (
                    self._edge(None, key, f"a key of {path}"),
                    self._edge(None, value, facet.label(path, key)),
                )
            keys = [
                (key if is_constant(key) else ..., is_value)
                for key in part.keys
                for is_value in (False, True)
            ]
            note = Note(path, start, _member_label if record.is_member_table else _key_label, keys)
            self._add(
                Op.LISTED if is_slow else Op.ENTRIES, register, note, first=_in_order if is_slow else None
            )
            return
        if isinstance(facet, facets.Items | facets.Listed) and are_scalars(part.values):
            self.edges += zip(itertools.repeat(None), part.values, itertools.repeat(CONSTANT))
        else:
            for key, value in zip(part.keys, part.values, strict=True):
                getter = key.getter if isinstance(facet, facets.Fields) else key
                self.edges.append(self._edge(getter, value, facet.label(path, key)))
        note = Note(path, start, facet.label, part.keys)
        if isinstance(facet, facets.Namespace):
            self._compile_namespace(record, part, facet, note)
        elif isinstance(facet, facets.Listed):
            self._add(Op.LISTED if facet.runs_python else Op.MEMBERS, register, note, first=facet.getter)
        elif part.keys or isinstance(facet, facets.Items):
            self._add(Op.FIELDS if isinstance(facet, facets.Fields) else Op.ITEMS, register, note)

    def _compile_namespace(self, record: Record, part: Part, facet: facets.Namespace, note: Note) -> None:
        register, known = self.registers[record], None
        counts_order = record.is_exposed and part.present is not None and not part.is_trusted
        if part.present is not None:
            known = part.present.union(self.snapshot.ignored.keys_of(record.value))
            if not (record.is_exposed or part.is_trusted):
                known &= self.snapshot.names
        if facet.runs_python:
            self.edges.append((None, (), CONSTANT))
            names = None if record.is_exposed else frozenset(self.snapshot.names)
            note = note._replace(keys=[*note.keys, "__dict__"])
            self._add(Op.LISTED, register, note, first=_lister(facet, part.keys, known or frozenset(), names))
        else:
            flags = Flag.ANY_NAME * record.is_exposed | Flag.TRUSTED * part.is_trusted
            self._add(
                Op.ATTRIBUTES if isinstance(facet, facets.Attributes) else Op.GLOBALS,
                register,
                note,
                flags,
                first=known,
                second=self._order_of(record, part) if counts_order else None,
            )

    def _order_of(self, record: Record, part: Part) -> tuple[str, ...] | None:
        ignored = self.snapshot.ignored.keys_of(record.value)
        order = tuple(key for key in part.order if type(key) is str and key not in ignored)
        return order if len(order) > 1 else None


def _in_order(table: Any) -> list[Any]:
    """An OrderedDict keeps its order beside the dict, whose version does not show a move."""
    keys, values = facets.ORDERED_ENTRIES.read(table, ())
    return [each for pair in zip(keys, values, strict=True) for each in pair]


def _lister(
    facet: facets.Namespace, keys: Sequence[str], known: frozenset[str], names: frozenset[str] | None
) -> Callable[[Any], list[Any]]:
    """The values under `keys`, and then the new keys that count."""

    def list_values(holder: Any) -> list[Any]:
        table = facet.table(holder)
        new = tuple(key for key in table if key not in known and (names is None or key in names))
        return [*(table.get(key, ABSENT) for key in keys), new]

    return list_values
