from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, final

from cuda_graphkit.interop.base import AsArray, Library

class Kind(IntEnum):
    IDENTITY = 0
    INTEGER = 1
    FLOAT = 2
    TEXT = 3
    BUFFER = 4
    SEQUENCE = 5
    MAPPING = 6
    FIELDS = 7
    VALUE = 8
    STATE = 9
    FUNCTION = 10
    METHOD = 11
    STREAM = 12
    ARRAY = 13

@final
class Layout:
    kind: Kind
    serial: int
    name: str
    labels: tuple[str, ...] | None
    library: Library | None
    getter: Any
    method: Callable[..., Any] | None
    is_wrapper: bool
    def __init__(
        self, kind: Kind, name: str, labels: tuple[str, ...] | None = None, getter: Any = None
    ) -> None: ...
    def for_array(self, cls: type, rule: AsArray, library: Library | None) -> Layout: ...
    def for_code(
        self,
        global_names: tuple[str, ...],
        attribute_names: tuple[str, ...],
        self_cell: int,
        installed: bool,
        takes_self: bool,
    ) -> Layout: ...

by_serial: Mapping[int, Layout]

def layout_of(value: object) -> Layout: ...
