from collections.abc import Callable, Hashable
from types import GenericAlias
from typing import Any, Generic, TypeVar, final

from typing_extensions import disjoint_base

from cuda_graphkit.cache.api import CacheStats, GraphCache
from cuda_graphkit.cache.features.breaks.fork import Fork as Fork
from cuda_graphkit.cache.features.passes.trial import NOT_RUN as NOT_RUN
from cuda_graphkit.cache.guards.listing import GuardInfo
from cuda_graphkit.cache.miss import MissHandler
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.table._table import Table
from cuda_graphkit.document import GraphDocument
from cuda_graphkit.graph import Graph, GraphExec

_R = TypeVar("_R")
_R_co = TypeVar("_R_co", covariant=True)

@disjoint_base
class Dispatcher:
    _table: Table
    _forks: Any
    _trial: Any
    _misses: MissHandler
    _preparer: Any
    _decoding: Any
    _named: frozenset[str]
    _pads: bool
    _enabled: bool
    _audit_period: int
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

def dispatch_prepared(cache: Dispatcher, call: Call) -> Any: ...

@final
class Graphed(Generic[_R_co]):
    cache: GraphCache
    _key: Hashable
    _function: Callable[..., _R_co]
    __wrapped__: Callable[..., _R_co]
    _stream: object
    def __new__(
        cls, cache: GraphCache, key: Hashable, function: Callable[..., _R_co], stream: object
    ) -> Graphed[_R_co]: ...
    @classmethod
    def __class_getitem__(cls, result: Any) -> GenericAlias: ...
    def __call__(self, *args: Any, **kwargs: Any) -> _R_co: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Graphed[_R_co]: ...
    def __copy__(self) -> Any: ...
    def __deepcopy__(self, memo: dict[int, Any]) -> Any: ...
    @property
    def __graphed__(self) -> Graphed[_R_co]: ...
    @property
    def stats(self) -> CacheStats: ...
    def explain(self) -> str: ...
    def capture_buckets(self, /, *args: Any, **kwargs: Any) -> None: ...
    def guards(self) -> list[list[GuardInfo]]: ...
    def graphs(self) -> list[tuple[Graph, GraphExec]]: ...
    def documents(self) -> list[GraphDocument]: ...
    def clear(self) -> None: ...
