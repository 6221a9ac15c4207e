"""Walks all the state that a call could read, and records what each object holds.

The walk starts at the callable and its arguments. Following every attribute from there would reach most of
the process, so an attribute or a global is followed only once code that runs mentions its name. A snapshot
therefore grows during the trace, just before the code that could change the new values. If code reflects on
an object, the object is *exposed*, and all its attributes are followed.
"""

from __future__ import annotations

import gc
import operator
import os
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from types import CodeType, FunctionType
from typing import Any

from cuda_graphkit.cache.reasons import Kind, Refusal, Refused, first_line
from cuda_graphkit.cache.state import accessors, library_state
from cuda_graphkit.cache.state._arrays import info_of
from cuda_graphkit.cache.state._layouts import native_base, own_dict, struct_bytes
from cuda_graphkit.cache.state.accessors import ABSENT, Accessor, HostContents, member_label
from cuda_graphkit.cache.state.bytecode import IMPLICIT_NAMES, words_in
from cuda_graphkit.cache.state.constants import are_scalars, changeable_in, is_constant
from cuda_graphkit.cache.state.ignoring import Ignored
from cuda_graphkit.cache.state.limits import ITEMS_PER_OBJECT, MOST_ITEMS, SMALL_CONTAINER, SizeLimit
from cuda_graphkit.cache.state.origins import (
    Origin,
    is_definition,
    module_of,
    origin_of,
    origin_of_namespace,
    package_of,
    was_made_for_user,
)
from cuda_graphkit.cache.state.records import ConsumedState, Exposure, FieldValues, Record
from cuda_graphkit.cache.state.rules import SCALARS, MemoisedFunction, Rule, rule_of
from cuda_graphkit.interop.base import HOST, Field, Uncacheable

CONTAINER_TYPES = (dict, list, tuple, set, frozenset, deque)
LONGEST_PATH = 200
FUNCTION_FIELDS = tuple(
    Field(name, vars(FunctionType)[name])
    for name in ("__defaults__", "__kwdefaults__", "__closure__", "__globals__")
)
GLOBALS_RULE = Rule(by_identity=True, cls=dict)
SOME_ENTRIES, MODULE_ENTRIES = accessors.SomeEntries(), accessors.SomeEntries()


def _may_hold_data(value: object) -> bool:
    is_code = is_definition(value) or type(value) is FunctionType
    return not is_code and type(value) not in SCALARS and rule_of(value).reader is None


def _is_new_at_each_read(record: Record, field: Field, value: object) -> bool:
    """Return whether a getter wraps compiled state in a new object each time, which cannot be compared."""
    is_comparable = is_constant(value) or type(value) in (list, tuple, dict) or rule_of(value).reader
    return not is_comparable and accessors.read_field(field.getter, record.value) is not value


def _is_bare_table(record: Record) -> bool:
    return record.parent is not None and record.path.rpartition(".")[2] in record.parent.rule.bare_tables


class Snapshot:
    """The records of one call. It keeps every object that it has reached alive, so it must not be stored.

    A lenient snapshot skips what it cannot read. It serves to undo changes, and never to make guards.
    """

    def __init__(self, ignored: Ignored, is_lenient: bool = False, most_items: int = MOST_ITEMS) -> None:
        self.ignored, self.is_lenient, self.limit = ignored, is_lenient, SizeLimit(most_items)
        self.records: dict[int, Record] = {}
        self.namespaces: dict[int, Record] = {}  # for tables such as globals, by the dict's ID
        self.arrays: list[Record] = []  # on the device or the host
        self.on_array: Callable[[Record], object] | None = None  # called before code can change the array
        self.consumed: dict[int, ConsumedState] = {}
        self.unvisited: dict[int, Any] = {}  # objects from before the call whose contents are not read
        self.substitutes: dict[int, Record] = {}  # the original's record, by its substitute's ID
        self.names: set[str] = set(IMPLICIT_NAMES)
        self.users_names: set[str] = set()
        self.users_assignments: set[str] = set()  # Any other change in a library is its own bookkeeping.
        self.packages: set[str] = set()
        self.exposing_names: set[str] = set()
        self.exposed_types: dict[type, Exposure] = {}
        self.exposed_paths: dict[str, Exposure] = {}
        self.functions: defaultdict[int, list[Record]] = defaultdict(list)  # by their code's ID
        self.memoised: set[int] = set()  # the IDs of code that runs only to fill an `lru_cache`
        self.entered: dict[int, CodeType] = {}
        self._waiting: defaultdict[str, list[tuple[Record, FieldValues, Any]]] = defaultdict(list)
        self._found_under: defaultdict[str, list[Any]] = defaultdict(list)
        self._library_data: defaultdict[str, list[tuple[Record, Any, str]]] = defaultdict(list)
        self._unread: deque[Record] = deque()

    def record_of(self, value: object) -> Record | None:
        return self.records.get(id(value)) or self.substitutes.get(id(value))

    def all_records(self) -> Iterator[Record]:
        yield from self.records.values()
        yield from self.namespaces.values()

    def held_values(self) -> Iterator[Any]:
        return chain.from_iterable(part.held() for record in self.all_records() for part in record.parts)

    def add(self, value: Any, path: str, is_root: bool = False, is_exposed: bool = False) -> Record | None:
        """Walk from `value`. Guards hold a root themselves, where they load other objects from a holder."""
        record = self._visit(value, path, None)
        if record is not None:
            record.is_root |= is_root
            if is_exposed:
                self._expose(record, Exposure.DEEP)
        self._drain()
        return record

    def add_one(self, holder: Any, key: Any) -> None:
        """Walk from one attribute or key of `holder`, and leave the others."""
        record = Record(holder, rule_of(holder), "", None)
        slots = [field for field in record.rule.fields if field.name == key]
        accessor = (
            accessors.FIELDS if slots else SOME_ENTRIES if isinstance(holder, dict) else record.rule.namespace
        )
        if accessor is not None:
            record.parts.append(FieldValues(accessor, *accessor.read(holder, slots or [key])))
            self.namespaces[id(record)] = record
            self.add(record.parts[0].values[0], "", is_exposed=True)

    def add_names(self, names: Iterable[str]) -> None:
        self._add_names(names)
        self._drain()

    def _add_names(self, names: Iterable[str]) -> None:
        new = set(names) - self.names
        self.names |= new
        for name in sorted(new & self._waiting.keys()):
            for record, part, key in self._waiting.pop(name):
                self._follow(record, part, key)

    def add_users_names(self, names: Iterable[str]) -> None:
        """Follow the libraries' plain data under these names too, because the user's code refers to it."""
        new = set(names) - self.users_names
        self.users_names |= new
        for name in sorted(new & self._library_data.keys()):
            for holder, value, path in self._library_data.pop(name):
                self._link(holder, value, path)
        self._drain()

    def add_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        record = self.namespaces.get(id(namespace))
        if record is None:
            record = self._add_table(namespace, "", FieldValues(accessors.NAMESPACE, [], []))
            record.parts[0].is_trusted = origin_of_namespace(namespace) is not Origin.USER
        self._add_keys(record, names)

    def expose_globals(self, namespace: dict[str, Any]) -> None:
        """Follow all the globals in `namespace`, and guard against new ones."""
        self.add_globals(namespace, [name for name in list(namespace) if not name.startswith("__")])
        record = self.namespaces[id(namespace)]
        if not record.is_exposed:
            record.exposure = Exposure.ATTRIBUTES
            record.parts[0].list_keys(namespace)

    def add_modules(self, names: Iterable[str]) -> None:
        """Follow these keys of ``sys.modules``, present or not. An import that adds one is no effect."""
        record = self.namespaces.get(id(sys.modules))
        if record is None:
            record = self._add_table(sys.modules, "sys.modules", FieldValues(MODULE_ENTRIES, [], []))
            record.parts[0].is_trusted = True
        self._add_keys(record, names)

    def _add_table(self, holder: Any, path: str, part: FieldValues) -> Record:
        record = self.namespaces[id(holder)] = Record(holder, GLOBALS_RULE, path, None)
        record.is_root = True
        record.parts.append(part)
        return record

    def _add_keys(self, record: Record, names: Iterable[str]) -> None:
        (part,) = record.parts
        for name in names:
            if name not in part.keys and name not in self.ignored.keys_of(record.value):
                part.waiting.add(name)
                self._follow(record, part, name)
        self._drain()

    def enter(self, code: CodeType) -> None:
        """Note that `code` runs, and follow the defaults and closures of the functions that have it."""
        if id(code) not in self.entered:
            self.entered[id(code)] = code
            for record in self.functions.get(id(code), ()):
                self._read_closure_and_defaults(record)
            self._drain()

    def expose(self, value: Any, exposure: Exposure, depth: int = 3) -> None:
        """Follow every attribute of `value`. If the call made `value`, search it for older objects."""
        if (record := self.record_of(value)) is not None:
            self.exposed_paths[record.path] = max(exposure, record.exposure)
            self._expose(record, exposure, is_reflected=True)
            self._drain()
        elif (
            exposure is Exposure.DEEP and depth and id(value) not in self.unvisited and _may_hold_data(value)
        ):
            for each in gc.get_referents(value):
                self.expose(each, exposure, depth - 1)

    def expose_definition(self, definition: Any) -> None:
        """Guard all entries of a module or class that the user's code reflects on, even in a library."""
        record = self.record_of(definition)
        if record is not None and record.parts and record.parts[-1].is_trusted and not record.is_exposed:
            record.exposure = Exposure.ATTRIBUTES
            self._guard_unnamed_by_identity(record)
        self.expose(definition, Exposure.ATTRIBUTES)

    def expose_under(self, names: Iterable[str]) -> None:
        """Expose in depth whatever is found in an attribute with one of these names, now or later."""
        for name in set(names) - self.exposing_names:
            self.exposing_names.add(name)
            for value in [*self._found_under.get(name, ())]:
                self.expose(value, Exposure.DEEP)

    def names_of(self, record: Record) -> set[str]:
        """Return the attribute and variable names under which the walk has found `record`."""
        others = (
            name for name, values in self._found_under.items() if any(each is record.value for each in values)
        )
        return {record.last_name(), *filter(None, others)}  # A cell's field has no name.

    def add_consumed(self, value: Any, path: str) -> None:
        """Record the position of a random generator or an iterator, to detect if the call advances it."""
        rule = rule_of(value)
        if id(value) in self.consumed or id(value) in self.ignored.objects:
            return
        if rule.generator is not None:
            read, restore = rule.generator.read, rule.generator.restore
            self.consumed[id(value)] = ConsumedState(value, path, read, restore, read(value))
        elif rule.is_iterator:
            self.consumed[id(value)] = ConsumedState(value, path, struct_bytes, None, struct_bytes(value))
            for inner in gc.get_referents(value):
                for each in inner if type(inner) is tuple and len(inner) < 64 else (inner,):  # as in `zip`
                    if rule_of(each).is_iterator:
                        self.add_consumed(each, path)
                    elif hasattr(type(each), "__next__") or callable(each):
                        self._root(each, path)

    def _root(self, value: Any, path: str) -> Record | None:
        record = self._visit(value, path, None)
        if record is not None:
            record.is_root = True
        return record

    def _visit(self, value: Any, path: str, parent: Record | None) -> Record | None:
        if type(value) in SCALARS or value is ABSENT:
            return None
        if (record := self.record_of(value)) is not None:
            return record
        if id(value) in self.ignored.objects:
            self.unvisited[id(value)] = value
            return None
        if is_constant(value):
            self._note_constant(value, path)
            return None
        record = self.records[id(value)] = Record(value, rule_of(value), path[-LONGEST_PATH:], parent)
        self._unread.append(record)
        return record

    def _note_constant(self, value: Any, path: str) -> None:
        for each in changeable_in(value):
            self._root(each, each.__name__ if is_definition(each) else f"a part of {path}")
        package = package_of(module_of(value)) if callable(value) else rule_of(value).package
        if callable(value) or origin_of(package) is Origin.STANDARD:  # NumPy's settings affect its scalars.
            self.packages.add(package)

    def _drain(self) -> None:
        while self._unread:
            record = self._unread.popleft()
            try:
                self._read(record)
            except Refused:
                self._unread.clear()
                raise
            except Exception as error:  # A library's getter failed, on a value that the call may never use.
                if not self.is_lenient:
                    raise Refused(_unreadable(record.path, error)) from error

    def _read(self, record: Record) -> None:
        value, rule = record.value, record.rule
        self.limit.count(1, record.path)
        if is_definition(value):
            self._read_definition(record)
            return
        self.packages.add(rule.package)
        self.names.add(rule.cls.__name__)
        if rule.cls is not FunctionType:
            known = self.exposed_types.get(rule.cls), self.exposed_paths.get(record.path)
            record.exposure = max([record.exposure, *filter(None, known)])
        if rule.only_names != frozenset():
            self._read_classes(rule.cls, record.exposure)
        if rule.reader is not None:
            self._read_array(record)
        for accessor in rule.accessors:
            self._read_whole(record, accessor)
        self._read_fields(record, accessors.FIELDS, rule.fields)
        self._read_fields(record, accessors.PROPERTIES, rule.properties)
        if rule.namespace is not None and not _is_bare_table(record):
            self._read_namespace(record, rule.namespace)
        self._read_special_types(record)

    def _read_special_types(self, record: Record) -> None:
        value, rule = record.value, record.rule
        if rule.generator is not None or rule.is_iterator:
            self.add_consumed(value, record.path)
        if rule.cls in (operator.attrgetter, operator.methodcaller):
            self._add_names(words_in(tuple(gc.get_referents(value))))
        if rule.cls is FunctionType:
            self.packages.add(package_of(module_of(value)))
            self.functions[id(value.__code__)].append(record)
            if id(value.__code__) in self.entered:
                self._read_closure_and_defaults(record)
        elif rule.cls is MemoisedFunction and module_of(value.__wrapped__) != "typing":
            self._read_memo(record)

    def _read_array(self, record: Record) -> None:
        reader, library = record.rule.reader, record.rule.library
        assert reader is not None
        words, record.is_quick = reader.words(record.value)
        record.array = info_of(words)
        if record.array.device == HOST:
            self._read_whole(record, HostContents(reader.describe))
        else:
            record.words = words
            self._add_array(record)
        if library is not None:
            record.version = library.version(record.value)
            self._read_fields(record, accessors.FIELDS, tuple(library.fields(record.value)))

    def _add_array(self, record: Record) -> None:
        self.arrays.append(record)
        if self.on_array is not None:
            self.on_array(record)

    def _read_whole(self, record: Record, accessor: Accessor) -> None:
        value = record.value
        if isinstance(accessor, HostContents):
            record.array = accessor.describe(value)
            self._add_array(record)
        elif isinstance(accessor, accessors.Entries) and self.ignored.keys_of(value):
            record.exposure = max(record.exposure, Exposure.ATTRIBUTES)
            self._read_namespace(record, SOME_ENTRIES)
            return
        is_container = issubclass(record.rule.base, CONTAINER_TYPES)
        size = record.rule.base.__len__(value) if is_container else 0  # type: ignore[attr-defined]
        data_items = size if size > SMALL_CONTAINER and not record.is_member_table else 0
        self.limit.count(size, record.path, data_items)
        part = FieldValues(accessor, *accessor.read(value, ()))
        record.parts.append(part)
        if data_items and not all(map(are_scalars, (part.keys, part.values))):
            self.limit.count(0, record.path, data_items * ITEMS_PER_OBJECT)
        if isinstance(accessor, accessors.Entries) and not are_scalars(part.keys):
            for key in part.keys:
                self._link(record, key, f"a key of {record.path}")
        if not are_scalars(part.values):
            label = member_label if record.is_member_table else accessor.label
            for key, each in zip(part.keys, part.values, strict=True):
                if type(each) not in SCALARS:
                    self._link(record, each, label(record.path, key))

    def _link(self, record: Record, value: Any, path: str) -> Record | None:
        child = self._visit(value, path, record)
        if child is not None and record.exposure is Exposure.DEEP:
            self._expose(child, Exposure.DEEP)
        return child

    def _read_fields(self, record: Record, accessor: Accessor, fields: tuple[Field, ...]) -> None:
        if not fields:
            return
        part, ignored = FieldValues(accessor, [], []), self.ignored.keys_of(record.value)
        record.parts.append(part)
        for field in fields:
            if field.name not in ignored:
                part.waiting.add(field)
                if (
                    not field.named_by
                    or not self.names.isdisjoint(field.named_by)
                    or self._exposes(record, field)
                ):
                    self._follow(record, part, field)
                else:
                    for name in field.named_by:
                        self._waiting[name].append((record, part, field))

    def _read_namespace(
        self, record: Record, accessor: accessors.Namespace, is_trusted: bool = False
    ) -> None:
        part, only = FieldValues(accessor, [], []), record.rule.only_names
        keys = list(accessor.table(record.value))
        if only is None:
            part.list_keys(keys)
        part.is_trusted, part.waiting = is_trusted, set(keys if only is None else only.intersection(keys))
        part.waiting.difference_update(self.ignored.keys_of(record.value))
        record.parts.append(part)
        for key in keys:
            if key in self.names or self._exposes(record, key):
                self._follow(record, part, key)
            elif key in part.waiting:
                self._waiting[key].append((record, part, key))

    def _exposes(self, record: Record, key: Any) -> bool:
        if not record.is_exposed:
            return False
        if isinstance(key, Field):
            return record.array is None
        if not is_definition(record.value):
            return True
        # Only the data of a module or a class is followed, or one module would lead to all the others.
        value = own_dict(record.value).get(key)
        is_code = (
            is_definition(value)
            or hasattr(type(value), "__get__")
            or (callable(value) and is_constant(value))
        )
        return not (str(key).startswith("__") or is_code)

    def _guard_unnamed_by_identity(self, record: Record) -> None:
        """Guard the other entries of an exposed class or module, which a computed name could still find."""
        part = record.parts[-1]
        if isinstance(part.accessor, accessors.Namespace):
            keys = sorted(part.waiting.difference(part.shallow), key=str)
            part.shallow = {*part.shallow, *keys}
            values = part.accessor.read(record.value, keys)[1]
            part.keys += keys
            part.values += values
            for key, value in zip(keys, values, strict=True):
                if is_definition(value) and not part.is_trusted:
                    self._root(value, str(key))
                else:
                    self.unvisited[id(value)] = value

    def _follow(self, record: Record, part: FieldValues, key: Any) -> None:
        if key not in part.waiting:
            return
        part.waiting.remove(key)
        self.limit.count(1, record.path)
        (value,) = part.accessor.read(record.value, [key])[1]
        if part.accessor is accessors.PROPERTIES and _is_new_at_each_read(record, key, value):
            return
        if key not in part.shallow:
            part.keys.append(key)
            part.values.append(value)
        if type(value) in SCALARS or value is ABSENT:
            return
        name = key.name if isinstance(key, Field) else key
        is_trusted = part.is_trusted and part.accessor is not MODULE_ENTRIES
        path = self._path_of(record, part, key, name)
        if is_trusted and not self._follows_library_value(record, name, value, path):
            self.unvisited[id(value)] = value
            return
        if name in record.rule.member_tables:
            if (table := self._link(record, value, record.path)) is not None:
                table.is_member_table = True
            return
        child = self._link(record, value, path)
        if child is not None and name in self.exposing_names:
            self._expose(child, Exposure.DEEP)
        elif child is not None:
            self._found_under[name].append(value)

    def _path_of(self, record: Record, part: FieldValues, key: Any, name: str) -> str:
        if name == "__self__" and record.parent is None:
            return "self"
        if part.accessor is MODULE_ENTRIES:
            return name
        is_wrapping = name in ("__func__", "__wrapped__", "_function", "_cached")
        return record.path if is_wrapping else part.accessor.label(record.path, key)

    def _follows_library_value(self, holder: Record, name: str, value: Any, path: str) -> bool:
        """Return whether to read the contents of a value in a library's namespace: see library_state.py."""
        if value is os.environ:
            self._root(vars(os.environ)["_data"], "os.environ")
            return False
        if library_state.is_users(holder.value, name, value):
            return True
        if library_state.is_plain_data(name, value) and name not in self.users_names:
            self._library_data[name].append((holder, value, path))
        return library_state.is_plain_data(name, value) and name in self.users_names

    def _read_definition(self, record: Record) -> None:
        value = record.value
        record.is_root = True
        module = module_of(value)
        origin, is_class = origin_of(module), issubclass(type(value), type)
        if is_class and origin is Origin.STANDARD and was_made_for_user(value):
            origin = Origin.USER
        self.packages.add(package_of(module))
        known = self.exposed_paths.get(record.path, Exposure.NAMED)
        record.exposure = max(record.exposure, known) if origin is Origin.USER else Exposure.NAMED
        if is_class:
            self._read_classes(value, record.exposure)
            if origin is Origin.OURS or native_base(value) is value:
                return
        elif module == "numpy.random":
            self._root(sys.modules["numpy.random.mtrand"]._rand, "np.random")
        if origin is not Origin.OURS:
            self._read_classes(type(value), Exposure.NAMED)
            assert record.rule.namespace is not None
            self._read_namespace(record, record.rule.namespace, origin is not Origin.USER)
            if record.is_exposed:
                self._guard_unnamed_by_identity(record)

    def _read_classes(self, cls: type, exposure: Exposure) -> None:
        known = self.records.get(id(cls))
        if known is not None and known.parts and known.exposure >= exposure:
            return
        for each in cls.__mro__[:-1]:
            if (record := self._root(each, each.__name__)) is not None:
                self._expose(record, exposure)

    def _read_closure_and_defaults(self, record: Record) -> None:
        function, part = record.value, record.parts[0]
        part.keys += FUNCTION_FIELDS
        part.values += [field.getter.__get__(function) for field in FUNCTION_FIELDS]
        for defaults in (function.__defaults__, function.__kwdefaults__):
            self._visit(defaults, f"the defaults of {function.__name__}", record)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._visit(cell, name, record)
        self._visit(function.__closure__, f"the closure of {function.__name__}", record)

    def _read_memo(self, record: Record) -> None:
        """Read an ``lru_cache``. Only the garbage collector gives access to its table."""
        memo = record.value
        held = [each for each in gc.get_referents(memo) if each is not vars(memo)]
        self._root(memo.__wrapped__, record.path)
        if memo.cache_info().maxsize != 0:
            self.memoised.add(id(getattr(memo.__wrapped__, "__code__", None)))
        position = max(index for index, each in enumerate(held) if type(each) is dict)
        table = held[position]
        for each in held[:position]:  # A bounded cache lists its results first, and has links in its table.
            if not is_definition(each):
                self._root(each, f"{record.path}(...)")
        if memo.cache_info().maxsize is not None:
            self.unvisited.update({id(link): link for link in table.values()})
        if (cached := self._root(table, f"the cache of {record.path}")) is not None:
            cached.clear_memo = memo.cache_clear

    def _expose(self, first: Record, exposure: Exposure, is_reflected: bool = False) -> None:
        """Raise a record's exposure. A function leads far, so only its dict is exposed, if `is_reflected`."""
        pending = [first]
        while pending:
            record = pending.pop()
            rule, is_function = record.rule, record.rule.cls is FunctionType
            if record.exposure >= exposure or any(part.is_trusted for part in record.parts):
                continue
            if is_function and not (is_reflected and record is first):
                continue
            record.exposure = exposure
            if rule.cls is MemoisedFunction and exposure is Exposure.DEEP:
                pending += filter(None, map(self.record_of, gc.get_referents(record.value)))
            has_attributes = (rule.namespace or rule.fields) and rule.only_names is None
            if has_attributes and not is_definition(record.value):
                if rule.base is not rule.cls and record.array is None:
                    self.exposed_types[rule.cls] = max(exposure, self.exposed_types.get(rule.cls, exposure))
                self._read_classes(rule.cls, exposure)
            for part in record.parts[-1:] if is_function else record.parts:
                for key in [key for key in part.waiting if self._exposes(record, key)]:
                    self._follow(record, part, key)
                if (
                    exposure is Exposure.DEEP
                    and not is_definition(record.value)
                    and not are_scalars(part.values)
                ):
                    pending += filter(None, map(self.record_of, part.values))
            if record.parts and is_definition(record.value):
                self._guard_unnamed_by_identity(record)


def _unreadable(path: str, error: Exception) -> Refusal:
    if isinstance(error, Uncacheable):
        return Refusal(Kind.INPUT, f"`{path}` cannot be compared: {error.detail}", remedy=error.remedy)
    return Refusal(
        Kind.INPUT,
        f"`{path}` could not be read ({type(error).__name__}: {first_line(error)})",
        remedy="Name it in `ignore=` if it has no bearing on the work",
    )
