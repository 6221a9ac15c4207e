from collections.abc import Callable, Hashable
from typing import Any, final

from cuda_graphkit.cache._call import Call
from cuda_graphkit.cache._history import History
from cuda_graphkit.cache._holdings import Holdings
from cuda_graphkit.cache._words import Signature
from cuda_graphkit.graph import GraphExec

class LaunchFailed(Exception): ...

@final
class Lane:
    stream: int
    side_stream: Any
    eager_threads: list[int]
    def __new__(cls, stream: int) -> Lane: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Entry:
    key: bytes
    staged_key: bytes
    lane: Lane
    executable: GraphExec | None
    holdings: Holdings
    slot_key: Hashable
    watchers: list[Callable[[], object]]
    alive: bool
    last_used: int
    replays: int
    libraries: int
    size: int
    device: int
    before_launch: Callable[[], object] | None
    on_written: Callable[[tuple[Any, ...]], object] | None
    constant_result: Any
    build_result: Callable[..., Any] | None
    written: tuple[int, ...] | None
    staged: tuple[tuple[int, int, int], ...] | None
    other_arrays: tuple[tuple[int, int], ...]
    rebound_offsets: tuple[int, ...]
    result_uses_inputs: bool
    switches_stream: bool
    def launch_first(self, signature: Signature) -> Any: ...

@final
class Slot:
    generation: int
    bound: Entry | None
    recent: Entry | None
    entries: dict[bytes, Entry]
    staged_positions: int
    staged_names: frozenset[str] | None
    rebinding: tuple[Entry, ...]
    history: History
    def bind(self, generation: int, entry: Entry, signature: Signature, call: Call) -> None: ...
    def unbind(self) -> None: ...
