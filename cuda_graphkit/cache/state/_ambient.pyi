from collections.abc import Callable
from typing import Any, TypeVar

from cuda_graphkit.interop.library import Library

_T = TypeVar("_T")

def library_bit(library: Library) -> int: ...
def call_on_stream(stream: int, function: Callable[..., _T], /, *args: Any) -> _T: ...
def where(stream: object, libraries: int = 0, device: int = ...) -> tuple[int, int]: ...
