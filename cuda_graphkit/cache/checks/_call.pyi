from collections.abc import Callable, Hashable
from typing import Any, final

@final
class Call:
    key: Hashable
    function: Callable[..., Any]
    stream: object
    generation: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    def with_stream(self, kwargs: dict[str, Any]) -> dict[str, Any]: ...
