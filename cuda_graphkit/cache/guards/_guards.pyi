from collections.abc import Sequence
from enum import IntEnum
from typing import Any, final

from typing_extensions import Self

from cuda_graphkit.cache.guards.listing import Listing
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.interop.base import ModeSwitch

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
    ORDER = 9
    OBJECT = 10
    ALIAS = 11
    UNREADABLE = 12

@final
class Guards:
    checks_place: bool
    context: int
    libraries: int
    thread: int
    stream: int
    device: int
    fault: Fault
    listing: Listing
    names: frozenset[str]
    def __new__(
        cls,
        listing: Listing,
        roots: list[Any],
        argument_count: int,
        keywords: tuple[str, ...],
        operand_count: int,
        must_not_alias: tuple[list[int], ...],
        names: frozenset[str],
        mode_switches: Sequence[ModeSwitch] | None,
    ) -> Self: ...
    def operands_for(self, call: Call) -> tuple[Any, ...] | None: ...
    def hold_for(self, call: Call) -> bool: ...
    def lead_to(self, call: Call, operands: tuple[Any, ...]) -> bool: ...
    def objects_for(self, call: Call) -> list[Any] | None: ...
    def diagnose(self, call: Call) -> tuple[Fault, int, int, Any] | None: ...
