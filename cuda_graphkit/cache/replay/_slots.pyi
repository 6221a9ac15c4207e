from collections.abc import Callable, Sequence
from typing import Any, final

@final
class ResultBuilder:
    def __new__(
        cls,
        template: list[Any],
        operands: list[tuple[int, int]],
        outputs: list[int],
        steps: list[Callable[[list[Any]], None]],
        result: int,
    ) -> ResultBuilder: ...
    def __call__(self, operands: Sequence[Any], outputs: Sequence[Any]) -> Any: ...
    def fill(self, operands: Sequence[Any], outputs: Sequence[Any]) -> list[Any]: ...
