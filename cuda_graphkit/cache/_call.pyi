from collections.abc import Callable, Hashable
from typing import Any, final

from cuda_graphkit.cache._entry import Slot
from cuda_graphkit.cache._words import Signature

@final
class Call:
    key: Hashable
    function: Callable[..., Any]
    stream: object
    generation: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    def read(self, slot: Slot, staged_only: bool = False) -> Signature: ...
    def read_place(self) -> Signature: ...
