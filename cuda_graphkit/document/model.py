"""The parts of a document. docs/formats.md describes each field."""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from cuda_graphkit.document._ids import Tid, Uid

MOST_DIMENSIONS = 64

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Signed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
ToolsId = Annotated[int, Meta(ge=0)]
Byte = Annotated[int, Meta(ge=0, le=255)]
Triple = tuple[Count, Count, Count]

# Bytes per element. "opaque" is any other type, of any size.
DTYPE_SIZES = {
    "bool": 1,
    **{f"{kind}{8 * size}": size for kind in ("int", "uint") for size in (1, 2, 4, 8)},
    **{f"float{8 * size}": size for size in (2, 4, 8)},
    **{f"complex{8 * size}": size for size in (4, 8, 16)},
    "bfloat16": 2,
    **{f"float8_{layout}": 1 for layout in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    "float4_e2m1fn_x2": 1,
}


class Part(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """Parts form a tree, so the garbage collector need not walk the million of a large graph."""


# In a label's metadata, with one number: a segment's last node, and the first node of the next.
STOPS, RESUMES = "stops", "resumes"


class Label(Part):
    name: str
    metadata: dict[str, str | int | float | bool | None] = {}


class Argument(Part):
    data: bytes
    significant: tuple[Count, Count] | None = None
    pointers: tuple[Count, ...] = ()


class Kernel(Part):
    name: str
    grid: Triple
    block: Triple
    shared_memory: Count = 0
    arguments: tuple[Argument, ...] = ()
    cluster: Triple | None = None
    cooperative: bool = False
    priority: Signed = 0
    attributes: dict[str, tuple[int | float, ...]] = {}  # from version 2.1


class Endpoint(Part):
    memory: Literal["host", "device", "array", "unified"]
    address: Count
    offset: Triple = (0, 0, 0)
    pitch: Count = 0
    height: Count = 0


class Copy(Part):
    source: Endpoint
    destination: Endpoint
    extent: Triple


class Fill(Part):
    address: Count
    value: Count
    element_size: Count
    width: Count
    height: Count
    pitch: Count


class Memory(Part):
    address: Count
    size: Count | None = None


class Port(Part):
    tid: Tid
    offset: Signed
    role: Literal["argument", "source", "destination"]
    inferred: bool
    argument: Count | None = None


class Node(Part):
    local_id: Count
    tools_id: ToolsId
    type: str
    kernel: Kernel | None = None
    copy: Copy | None = None
    fill: Fill | None = None
    memory: Memory | None = None
    condition: str | None = None
    children: tuple[Count, ...] = ()
    labels: tuple[Label, ...] = ()
    ports: tuple[Port, ...] = ()


class Edge(Part):
    source: Count
    target: Count
    from_port: Byte = 0
    to_port: Byte = 0
    type: Byte = 0


class GraphBody(Part):
    id: Count
    nodes: list[Node]
    edges: list[Edge]


class Executable(Part):
    id: Count
    node_numbers: list[list[Count | None]]
    first_launch: Count = 0
    launches: Count = 0
    logged_from: Count = 0
    closed: bool = False


class Tensor(Part, dict=True, gc=True):
    tid: Tid
    dtype: str
    itemsize: Annotated[int, Meta(ge=1, le=2**31)]
    shape: Annotated[tuple[Count, ...], Meta(max_length=MOST_DIMENSIONS)]
    strides: Annotated[tuple[Signed, ...], Meta(max_length=MOST_DIMENSIONS)]
    address: Count
    name: str | None = None
    uid: Uid | None = None
    uid_is_explicit: bool = False
    ragged_offset_tid: Tid | None = None
    block_scale_tid: Tid | None = None  # from version 2.2
    block_shape: tuple[Count, ...] = ()  # the elements that share one scale

    @property
    def ragged_offset(self) -> Tensor | None:
        """The tensor that `ragged_offset_tid` names. Tensors that share offsets share this object."""
        linked: Tensor | None = self.__dict__.get("linked_offset")
        return linked

    @property
    def block_scale(self) -> Tensor | None:
        """The tensor that `block_scale_tid` names, which holds one scale for each block of this one."""
        linked: Tensor | None = self.__dict__.get("linked_scale")
        return linked

    def span(self) -> tuple[int, int]:
        """Its lowest address, and one past its highest."""
        if 0 in self.shape:
            return self.address, self.address
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return (
            self.address + sum(reach for reach in reaches if reach < 0),
            self.address + sum(reach for reach in reaches if reach > 0) + self.itemsize,
        )
