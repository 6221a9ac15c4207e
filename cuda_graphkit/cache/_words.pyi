from enum import IntEnum
from typing import Any, final

class Tag(IntEnum):
    ABSENT = 0
    NONE = 1
    WORD = 2
    DOUBLE = 3
    UTF8 = 4
    RAW = 5
    OBJECT = 6
    REVISIT = 7
    GROUP = 8
    PAIRS = 9
    TENSOR = 10

class Role(IntEnum):
    OPAQUE = 0
    ARRAY_IN_PLACE = 1
    ARRAY_STAGED = 2
    NAMED_STREAM = 3

@final
class Signature:
    libraries: int
    device: int
    stream: int
    context: int
    def key(self) -> bytes: ...
    def values(self) -> tuple[Any, ...]: ...
    def find(self, role: Role) -> list[tuple[int, int, Any]]: ...
