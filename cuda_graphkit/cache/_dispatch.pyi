from collections.abc import Callable, Hashable
from typing import Any, TypeVar, final

from typing_extensions import disjoint_base

from cuda_graphkit.cache._cache import CacheStats, GraphCache
from cuda_graphkit.cache._call import Call
from cuda_graphkit.cache._entry import Entry, Slot
from cuda_graphkit.cache._words import Signature
from cuda_graphkit.document import GraphDocument

_R = TypeVar("_R")

def set_capturing_thread(capturing: bool) -> None: ...

@disjoint_base
class Dispatcher:
    _slots: dict[Hashable, Slot]
    _enabled: bool
    _clock: int
    _fruitless: int
    _audit_period: int
    _checked_replays: int
    _bypassed_replays: int
    def run(
        self,
        key: Hashable,
        function: Callable[..., _R],
        /,
        *args: Any,
        generation: int = 0,
        stream: object = None,
        **kwargs: Any,
    ) -> _R: ...
    def _remove_slot(self, key: Hashable) -> None: ...
    def _replay(self, call: Call, slot: Slot, entry: Entry, signature: Signature) -> Any: ...

@final
class Graphed:
    cache: GraphCache
    def __new__(
        cls, cache: GraphCache, key: Hashable, function: Callable[..., Any], stream: object
    ) -> Graphed: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Graphed: ...
    @property
    def stats(self) -> CacheStats: ...
    def explain(self) -> str: ...
    def documents(self) -> list[GraphDocument]: ...
    def clear(self) -> None: ...
