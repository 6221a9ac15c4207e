"""Plans how a replay rebuilds the result and the effects of a captured call.

The plan is a list of steps that fill a list of slots. Objects that existed before the call are reused.
Objects that the call made are made again, without running their classes' code: the captured run has already
shown what their constructors and properties do.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from cuda_graphkit.cache.replay._slots import ResultBuilder
from cuda_graphkit.cache.replay.arrays import NewArrays
from cuda_graphkit.cache.replay.steps import Operands
from cuda_graphkit.cache.state import accessors
from cuda_graphkit.cache.state.accessors import ABSENT, Accessor
from cuda_graphkit.cache.state.constants import is_constant
from cuda_graphkit.cache.state.origins import is_definition
from cuda_graphkit.cache.state.records import Record
from cuda_graphkit.cache.state.rules import Rule, rule_of
from cuda_graphkit.cache.state.snapshot import Snapshot
from cuda_graphkit.cache.trace.effects import Change
from cuda_graphkit.interop.autograd import AttachHistory
from cuda_graphkit.interop.base import Uncacheable

Step = Callable[[list[Any]], None]

DEEPEST = 100
FILLED_TYPES = (object, SimpleNamespace, dict, OrderedDict, defaultdict, list, set, deque)
VALUE_TYPES = (int, float, str, bytes)


class ResultPlan:
    """The steps that rebuild one call's result and effects.

    Its methods raise Uncacheable, with a description of the value, for one that cannot be rebuilt exactly.
    """

    def __init__(
        self, snapshot: Snapshot, ignored_state: Snapshot, operands: Operands, arrays: NewArrays
    ) -> None:
        self.snapshot, self.ignored_state = snapshot, ignored_state
        self.operands, self.arrays = operands, arrays
        self.used: set[Record] = set()
        self.with_history: list[Any] = []  # the new arrays that need gradients
        self.new_arrays: list[Any] = []
        self.mutable: list[Any] = []  # the other new objects that can change
        self.makes_functions = False  # whether to rebuild callables, as for a marked function's call
        self.result_builder: ResultBuilder | None = None
        self.constant_result: Any = None
        self.template: list[Any] = []
        self._operand_slots: list[tuple[int, int]] = []
        self._views: list[Step] = []
        self._steps: list[Step] = []
        self._slots: dict[int, int] = {}
        self._record_slots: dict[Record, int] = {}
        self._seen: list[Any] = []  # so that no other object takes an identity in `_slots`
        self._result = self._slot(None)

    def returns(self, result: Any) -> None:
        self._result = self.slot_of(result)

    def stores(self, change: Change) -> None:
        record, accessor = change.record, change.part.accessor
        holder = self._slot(record.value) if record.is_root else self.slot_of(record.value)
        if appended := change.appended():
            self._steps.append(partial(_extend, holder, [self.slot_of(each, 1) for each in appended]))
        elif change.is_whole:
            self._refill(holder, accessor, change.keys, change.values, 0)
        else:
            self._put(holder, accessor, change.keys, change.values, 0)

    def attaches(self, attach: AttachHistory, inputs: Sequence[Record]) -> None:
        """Attach autograd history to the arrays in `with_history`, before any object holds them."""
        results = [self._slots[id(array)] for array in self.with_history]
        self._steps.insert(
            0, partial(_attach, attach, results, [self.slot_of(each.value) for each in inputs])
        )

    def finish(self, always: bool = False) -> ResultBuilder | None:
        """Set `result_builder`, unless the result is a constant or the only output, with no effects."""
        outputs: list[int] = []
        for pieces in self.arrays.plan_outputs():
            outputs.append(pieces[0].slot if pieces[0].view is None else self._slot(None))
            self._views += [partial(_view, each.slot, each.view, outputs[-1]) for each in pieces if each.view]
        steps = self._views + self._steps
        if not (always or steps or self._operand_slots) and outputs in ([], [self._result]):
            self.constant_result = self.template[self._result]
        else:
            self.result_builder = ResultBuilder(
                self.template, self._operand_slots, outputs, steps, self._result
            )
        return self.result_builder

    def _slot(self, constant: Any) -> int:
        self.template.append(constant)
        return len(self.template) - 1

    def _slot_for(self, value: Any, constant: Any = None) -> int:
        self._seen.append(value)
        slot = self._slots[id(value)] = self._slot(constant)
        return slot

    def slot_of(self, value: Any, depth: int = 0) -> int:
        if (slot := self._slots.get(id(value))) is not None:
            return slot
        if (record := self.snapshot.record_of(value)) is not None:
            return self._slot_of_record(record)
        if self._is_reused(value):
            if self.arrays.is_graphs_address(value):
                raise Uncacheable("an address that only the graph has", "Use the array itself")
            return self._slot_for(value, value)
        if depth > DEEPEST:
            raise Uncacheable(f"objects that are nested over {DEEPEST} deep", "Flatten them")
        rule = rule_of(value)
        slot = (
            self._make_array(value, rule, depth)
            if rule.reader is not None
            else self._make(value, rule, depth)
        )
        if rule.namespace is accessors.ATTRIBUTES and (table := accessors.ATTRIBUTES.table(value)):
            self._put(slot, accessors.ATTRIBUTES, list(table), list(table.values()), depth)
        if fields := [field for field in rule.fields if field.is_writable]:
            self._put(slot, accessors.FIELDS, *accessors.FIELDS.read(value, fields), depth)
        return slot

    def _slot_of_record(self, record: Record) -> int:
        if record not in self._record_slots:
            slot = self._record_slots[record] = self._slot(record.value if record.is_root else None)
            if not record.is_root:
                self.used.add(record)
                self._operand_slots.append((slot, self.operands.position_of(record)))
        return self._record_slots[record]

    def _is_reused(self, value: Any) -> bool:
        is_known = id(value) in self.snapshot.unvisited or id(value) in self.ignored_state.records
        return (
            is_known
            or value is ABSENT
            or is_constant(value)
            or is_definition(value)
            or issubclass(type(value), Enum)
        )

    def _make_array(self, array: Any, rule: Rule, depth: int) -> int:
        source = self.arrays.input_under(array)
        self.new_arrays.append(array)
        if self.arrays.has_history(array):
            self.with_history.append(array)
        if rule.library is None:
            if source is None or rule.base is not object:
                raise Uncacheable(
                    f"a new {rule.cls.__name__}, which we can neither own nor copy",
                    "Write into an array that is passed in",
                )
            self._steps.append(partial(_allocate, slot := self._slot_for(array), object, rule.cls))
            return slot
        if source is not None:
            base, view = self._slot_of_record(source), self.arrays.viewer(array, source)
            self._views.append(partial(_view, slot := self._slot_for(array), view, base))
            return slot
        if self.arrays.is_borrowed(array):
            return self._slot_for(array, array)
        self.arrays.add_output(array, slot := self._slot_for(array))
        return slot

    def _make(self, value: Any, rule: Rule, depth: int) -> int:
        cls, base = rule.cls, rule.base
        if self.makes_functions and (found := _callable_parts(value)) is not None:
            return self._make_callable(value, *found, depth)
        is_immutable = issubclass(base, tuple | frozenset)
        is_sequence = is_immutable and getattr(cls, "n_fields", len(value)) == len(value)
        # A copy of the fields would lack the resource or the registration that such an object has.
        is_registered = hasattr(cls, "__del__") or weakref.getweakrefcount(value) or rule.by_identity
        if is_registered or not (is_sequence or base in (*FILLED_TYPES, *VALUE_TYPES, slice)):
            raise Uncacheable(
                f"a {cls.__name__}, which a replay cannot rebuild",
                "Use device arrays and scalars, in containers or plain objects",
            )
        if base in FILLED_TYPES:
            self.mutable.append(value)
            self._steps.append(partial(_allocate, slot := self._slot_for(value), base, cls))
            if base is deque:
                self._steps.append(partial(_bound_deque, slot, value.maxlen))
            for accessor in (each for each in rule.accessors if each.can_refill):
                self._refill(slot, accessor, *accessor.read(value, ()), depth)
            return slot
        parts = (
            (value.start, value.stop, value.step) if base is slice else rule.accessors[0].read(value, ())[1]
        )
        items = [self.slot_of(each, depth + 1) for each in parts]
        if id(value) not in self._slots:  # unless a cycle has led back to it
            self._steps.append(partial(_construct, self._slot_for(value), base, cls, items, is_sequence))
        return self._slots[id(value)]

    def _make_callable(self, value: Any, make: Callable[..., Any], parts: Sequence[Any], depth: int) -> int:
        items = [self.slot_of(each, depth + 1) for each in parts]
        if id(value) not in self._slots:
            self._steps.append(partial(_call, self._slot_for(value), make, items))
            self.mutable += [value] * (type(value) is CellType)
        return self._slots[id(value)]

    def _put(
        self, holder: int, accessor: Accessor, keys: Sequence[Any], values: Sequence[Any], depth: int
    ) -> None:
        for key, value in zip(keys, values, strict=True):
            slots = self._key_slot(accessor, key, depth), self.slot_of(value, depth + 1)
            self._steps.append(partial(_put, accessor.put, holder, *slots))

    def _refill(
        self, holder: int, accessor: Accessor, keys: Sequence[Any], values: Sequence[Any], depth: int
    ) -> None:
        key_slots = (
            [self._key_slot(accessor, key, depth) for key in keys]
            if isinstance(accessor, accessors.Entries)
            else []
        )
        value_slots = [self.slot_of(value, depth + 1) for value in values]
        self._steps.append(partial(_refill, accessor.refill, holder, key_slots, value_slots))

    def _key_slot(self, accessor: Accessor, key: Any, depth: int) -> int:
        return self.slot_of(key, depth + 1) if isinstance(accessor, accessors.Entries) else self._slot(key)


def _callable_parts(value: Any) -> tuple[Callable[..., Any], Sequence[Any]] | None:
    """Return a function that rebuilds the callable or cell `value`, and that function's arguments.

    A cell is made empty, and filled later like any object's field.
    """
    cls = type(value)
    if cls is MethodType:
        return cls, (value.__func__, value.__self__)
    if cls is BuiltinFunctionType:
        return getattr, (value.__self__, value.__name__)
    if cls is partial:
        return _partial, (value.func, value.args, value.keywords)
    if cls is FunctionType:
        make = partial(_function, value.__code__, value.__globals__)
        return make, (value.__defaults__, value.__kwdefaults__, value.__closure__)
    return (CellType, ()) if cls is CellType else None


def _partial(function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return partial(function, *args, **keywords)


def _function(code: CodeType, namespace: dict[str, Any], defaults: Any, keywords: Any, closure: Any) -> Any:
    function = FunctionType(code, namespace, None, defaults, closure)
    function.__kwdefaults__ = keywords
    return function


def _call(slot: int, make: Callable[..., Any], items: list[int], slots: list[Any]) -> None:
    slots[slot] = make(*[slots[item] for item in items])


def _view(slot: int, view: Callable[[Any], Any], base: int, slots: list[Any]) -> None:
    slots[slot] = view(slots[base])


def _attach(attach: AttachHistory, results: list[int], inputs: list[int], slots: list[Any]) -> None:
    made = attach([slots[slot] for slot in results], [slots[slot] for slot in inputs])
    for slot, array in zip(results, made, strict=True):
        slots[slot] = array


def _allocate(slot: int, base: Any, cls: type, slots: list[Any]) -> None:
    slots[slot] = base.__new__(cls)


def _bound_deque(slot: int, most: int | None, slots: list[Any]) -> None:
    deque.__init__(slots[slot], (), most)


def _construct(
    slot: int, base: Any, cls: type, items: list[int], is_sequence: bool, slots: list[Any]
) -> None:
    values = [slots[item] for item in items]
    slots[slot] = base.__new__(cls, values) if is_sequence else base.__new__(cls, *values)


def _put(put: Callable[..., None], holder: int, key: int, value: int, slots: list[Any]) -> None:
    put(slots[holder], slots[key], slots[value])


def _extend(holder: int, items: list[int], slots: list[Any]) -> None:
    list.extend(slots[holder], [slots[item] for item in items])


def _refill(
    refill: Callable[..., None], holder: int, keys: list[int], values: list[int], slots: list[Any]
) -> None:
    refill(slots[holder], [slots[key] for key in keys], [slots[value] for value in values])
