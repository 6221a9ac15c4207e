from collections.abc import Callable, Iterable
from enum import IntEnum
from types import CodeType
from typing import Any, TypeVar, final

from typing_extensions import Self

from cuda_graphkit.interop.base import ModeSwitch, Switch

_T = TypeVar("_T")

class Interest(IntEnum):
    ONCE = 0
    EVERY_FRAME = 1
    NOTHING_BELOW = 2
    ONLY_ITS_START = 3

class Repeat(IntEnum):
    NEVER = 0
    ELSEWHERE = 1
    ALWAYS = 2
    WITH_RETURN = 3

@final
class Hooks:
    capture_errors: list[tuple[dict[str, Any], str, int, str]]
    function_seconds: float
    was_displaced: bool
    def __new__(cls, mode_switches: Iterable[ModeSwitch]) -> Self: ...
    def is_inside_an_extension(self) -> bool: ...
    def report_frames_of(self, code: CodeType) -> None: ...
    def report_results_to(self, code: CodeType) -> None: ...
    def run(
        self,
        listener: object,
        function: Callable[..., _T],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        switches: list[Switch],
    ) -> _T: ...
    def without_modes(self, function: Callable[..., _T], /, *args: Any) -> _T: ...

def is_inside_a_cached_call() -> bool: ...
