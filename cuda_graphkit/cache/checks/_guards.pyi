from collections.abc import Sequence
from enum import IntEnum
from typing import Any, final

from typing_extensions import Self

from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.interop.base import Blind

class Op(IntEnum):
    TYPE = 0
    SETTINGS = 1
    ENTRIES = 2
    ITEMS = 3
    MEMBERS = 4
    GLOBALS = 5
    ATTRIBUTES = 6
    FIELDS = 7
    LISTED = 8
    ARRAY = 9
    IDENTITY = 10
    SAME = 11
    HOLD = 12
    OPERAND = 13

class Flag(IntEnum):
    QUICK = 1
    ANY_ADDRESS = 2
    ANY_NAME = 4
    TRUSTED = 8

class Fault(IntEnum):
    NONE = 0
    BUSY = 1
    CONTEXT = 2
    STREAM = 3
    SIGNATURE = 4
    CLASS = 5
    SIZE = 6
    VALUE = 7
    NEW_NAME = 8
    OBJECT = 9
    ALIAS = 10
    UNREADABLE = 11

@final
class Guards:
    checks_place: bool
    context: int
    libraries: int
    thread: int
    stream: int
    device: int
    fault: Fault
    notes: Any
    def __new__(
        cls,
        guards: list[Any],
        edges: list[Any],
        roots: list[Any],
        argument_count: int,
        keywords: tuple[str, ...],
        operand_count: int,
        twins: tuple[list[int], ...],
        names: frozenset[str],
        blinds: Sequence[Blind] | None,
    ) -> Self: ...
    def operands_for(self, call: Call) -> tuple[Any, ...] | None: ...
    def hold_for(self, call: Call) -> bool: ...
    def diagnose(self, call: Call) -> tuple[Fault, int, int, Any] | None: ...
