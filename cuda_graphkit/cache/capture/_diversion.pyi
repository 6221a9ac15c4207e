from collections.abc import Callable, Iterable
from typing import Any, final

@final
class Diversion:
    def __new__(
        cls, functions: Iterable[Any], hear: Callable[[Any, list[Any], dict[str, Any]], object]
    ) -> Diversion: ...
    def on(self) -> None: ...
    def off(self) -> None: ...
