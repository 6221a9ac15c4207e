from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, final

from typing_extensions import Self

_T = TypeVar("_T")

@final
class InterruptsDeferred:
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...
    def __call__(self, number: int, frame: FrameType | None) -> Any: ...
    def allow(self, function: Callable[..., _T], /, *args: Any) -> _T: ...
