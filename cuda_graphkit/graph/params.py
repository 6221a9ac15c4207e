"""Plain values that describe nodes and edges."""

from __future__ import annotations

from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from cuda_graphkit.graph._graph import GraphNode

# By CUmemorytype.
MEMORY_TYPES = {"host": 1, "device": 2, "array": 3, "unified": 4}


class NodeType(IntEnum):
    """``CUgraphNodeType``. A type that is newer than this package is named ``UNKNOWN_<value>``."""

    KERNEL = 0
    MEMCPY = 1
    MEMSET = 2
    HOST = 3
    GRAPH = 4
    EMPTY = 5
    WAIT_EVENT = 6
    EVENT_RECORD = 7
    EXT_SEMAS_SIGNAL = 8
    EXT_SEMAS_WAIT = 9
    MEM_ALLOC = 10
    MEM_FREE = 11
    BATCH_MEM_OP = 12
    CONDITIONAL = 13

    @classmethod
    def _missing_(cls, value: object) -> NodeType | None:
        if not isinstance(value, int):
            return None
        member = int.__new__(cls, value)
        member._name_, member._value_ = f"UNKNOWN_{value}", value
        return member


class Edge(NamedTuple):
    """A dependency and its ``CUgraphEdgeData``, which is all zero for an ordinary edge."""

    source: GraphNode
    target: GraphNode
    from_port: int
    to_port: int
    type: int


class KernelParams(NamedTuple):
    """A kernel node's launch. `name` is mangled, and `function` is the address of its ``CUfunction``."""

    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_memory: int
    arguments: tuple[bytes, ...]
    cluster: tuple[int, int, int] | None
    cooperative: bool
    priority: int
    function: int


class CopyEndpoint(NamedTuple):
    """One side of a copy. ``memory`` is "host", "device", "array" or "unified"."""

    memory: str
    address: int
    offset: tuple[int, int, int]
    pitch: int
    height: int


class CopyParams(NamedTuple):
    """``extent`` is (bytes per row, rows, slices)."""

    source: CopyEndpoint
    destination: CopyEndpoint
    extent: tuple[int, int, int]


class FillParams(NamedTuple):
    """A fill of `height` rows, `pitch` bytes apart, each of `width` elements."""

    address: int
    value: int
    element_size: int
    width: int
    height: int
    pitch: int


class MemoryParams(NamedTuple):
    """An allocation node's memory, or a free node's, whose size is None."""

    address: int
    size: int | None


class ConditionalParams(NamedTuple):
    """``kind`` is "if", "while" or "switch"."""

    kind: str
    bodies: int


NodeParams = KernelParams | CopyParams | FillParams | MemoryParams | ConditionalParams | None
