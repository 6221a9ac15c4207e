from collections.abc import Callable, Hashable, Sequence
from typing import Any, final

@final
class Call:
    key: Hashable
    function: Callable[..., Any]
    stream: object
    generation: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    @staticmethod
    def of(
        key: Any,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        stream: object,
        generation: int = 0,
    ) -> Call: ...
    def values(self) -> tuple[Any, ...]: ...
    def with_values(self, values: Sequence[Any], generation: int) -> Call: ...
    def with_stream(self, kwargs: dict[str, Any]) -> dict[str, Any]: ...
