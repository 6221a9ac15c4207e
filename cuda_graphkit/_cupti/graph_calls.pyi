from collections.abc import Callable
from ctypes import c_void_p

CALLS: dict[int, str]

def callback_address() -> int: ...
def watch_graph_calls(
    subscriber: c_void_p, function: Callable[[str, int, int | None], None] | None
) -> None: ...
