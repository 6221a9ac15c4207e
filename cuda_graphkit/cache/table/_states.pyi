import weakref
from collections.abc import Hashable
from typing import Any, final

from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.checks._guards import Guards
from cuda_graphkit.cache.memory.resources import GraphResources
from cuda_graphkit.cache.replay._program import Program
from cuda_graphkit.cache.table.history import History
from cuda_graphkit.cache.table.origin import Origin

@final
class Variant:
    key: Hashable
    watchers: list[weakref.ref[Any]]
    program: Program
    itinerary: Any
    structure: int
    location: int
    last_used: int
    replays: int
    libraries: int
    device: int
    is_bindable: bool
    is_on_trial: bool
    trial: Any
    def __new__(
        cls, program: Program, guards: Guards | None, bypass_guards: Guards | None, origin: Origin
    ) -> Variant: ...
    @property
    def guards(self) -> Guards | None: ...
    @property
    def bypass_guards(self) -> Guards | None: ...
    @property
    def origin(self) -> Origin: ...
    @property
    def resources(self) -> GraphResources: ...
    def launch(self, operands: tuple[Any, ...], call: Call, guards: Guards | None) -> Any: ...
    def live_owners(self) -> list[object]: ...

@final
class KeyState:
    recent: Variant | None
    unnamed_positions: int
    rest: int
    rests_until_a_return: bool
    backoff: Any
    submodules: Any
    def __new__(cls, history: History) -> KeyState: ...
    @property
    def generation(self) -> int: ...
    @property
    def bound(self) -> Variant | None: ...
    @property
    def groups(self) -> dict[int, tuple[Variant, ...]]: ...
    @property
    def history(self) -> History: ...
    def bind(self, generation: int, variant: Variant, operands: tuple[Any, ...], objects: object) -> None: ...
    def unbind(self) -> None: ...
    def variants(self) -> list[Variant]: ...
    def add(self, variant: Variant) -> None: ...
    def remove(self, variant: Variant) -> None: ...

@final
class Table:
    clock: int
    fruitless: int
    eager: int
    captures: int
    updates: int
    checked_replays: int
    bypassed_replays: int
    evictions: int
    failures: int
    audits: int
    @property
    def states(self) -> dict[Hashable, KeyState]: ...
    def remove(self, key: Hashable) -> None: ...
