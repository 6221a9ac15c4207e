import weakref
from collections.abc import Hashable
from typing import Any, final

from cuda_graphkit.cache.guards._guards import Guards
from cuda_graphkit.cache.memory.resources import GraphResources
from cuda_graphkit.cache.replay._program import Program
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.table.capture_info import CaptureInfo
from cuda_graphkit.cache.table.history import History

@final
class Entry:
    key: Hashable
    weak_references: list[weakref.ref[Any]]
    program: Program
    segmented: Any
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
        cls, program: Program, guards: Guards | None, bypass_guards: Guards | None, info: CaptureInfo
    ) -> Entry: ...
    @property
    def guards(self) -> Guards | None: ...
    @property
    def bypass_guards(self) -> Guards | None: ...
    @property
    def info(self) -> CaptureInfo: ...
    @property
    def resources(self) -> GraphResources: ...
    def launch(self, operands: tuple[Any, ...], call: Call, guards: Guards | None) -> Any: ...
    def live_owners(self) -> list[object]: ...

@final
class KeyState:
    recent: Entry | None
    unnamed_positions: int
    skips_left: int
    skips_until_success: bool
    backoff: Any
    submodules: Any
    def __new__(cls, history: History) -> KeyState: ...
    @property
    def generation(self) -> int: ...
    @property
    def bound(self) -> Entry | None: ...
    @property
    def groups(self) -> dict[int, tuple[Entry, ...]]: ...
    @property
    def history(self) -> History: ...
    def bind(self, generation: int, entry: Entry, operands: tuple[Any, ...], objects: object) -> None: ...
    def unbind(self) -> None: ...
    def entries(self) -> list[Entry]: ...
    def add(self, entry: Entry) -> None: ...
    def remove(self, entry: Entry) -> None: ...

@final
class Table:
    clock: int
    misses_since_progress: int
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
