"""The parts of logs, archives and plans. docs/formats.md describes them."""

from __future__ import annotations

import bisect
import hashlib
from collections.abc import Sequence
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from cuda_graphkit.document import Tid, Uid
from cuda_graphkit.document._document import Header, decode_id
from cuda_graphkit.document.model import Byte, Copy, Count, Fill, Kernel, Part
from cuda_graphkit.errors import ReproError

LOG, ARCHIVE, PLAN = "cuda_graphkit.log", "cuda_graphkit.repro", "cuda_graphkit.plan"
VERSIONS = {LOG: ("1.0", "1.1"), ARCHIVE: ("1.0", "1.1"), PLAN: ("1.0", "1.1", "1.2")}
START = "started"  # in a recording, the time at which the latest run began
CHUNK = 1 << 20
MOST_MEMORY = 256 << 30
HIGHEST_ADDRESS = 1 << 57

Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
T = TypeVar("T")


class Allocation(Part):
    """Contents are lists of chunks. They are None where the graph itself allocates or frees the memory."""

    address: Count
    size: Annotated[int, Meta(ge=1, le=MOST_MEMORY)]
    before: list[Digest] | None = None
    after: list[Digest] | None = None


class Variable(Allocation, kw_only=True):
    """A ``__constant__`` or ``__device__`` variable. In a rerun it lies wherever its image is loaded."""

    image: Digest
    name: str


class TensorDump(Part):
    """A tensor's contents before and after are those of `allocation`, from `offset` on."""

    tid: Tid
    uid: Uid | None
    allocation: Count
    offset: Count


class Dump(Part):
    architecture: str
    images: dict[int, Digest]  # by tools ID
    memory: list[Allocation]
    tensors: list[TensorDump]
    fault: str | None = None
    variables: tuple[Variable, ...] = ()  # from version 1.1


class Execution(Part):
    process: Count
    gid: Count
    number: Count
    time: Count
    document: Digest | None = None
    dump: Dump | None = None
    not_dumped: str | None = None


class Manifest(Part):
    format: str
    version: str
    executions: Annotated[list[Execution], Meta(min_length=1)]


class Step(Part):
    """A node, with only what it takes to run it. With no work, it just orders others."""

    after: list[Count]
    kernel: Kernel | None = None
    image: Digest | None = None
    copy: Copy | None = None
    fill: Fill | None = None
    special_edges: tuple[tuple[Count, Byte, Byte, Byte], ...] = ()  # one of `after`, and its edge's data


class Binding(Part):
    uid: Uid
    dtype: str
    itemsize: Count
    shape: tuple[Count, ...]
    strides: tuple[Count, ...]
    address: Count
    size: Count
    block_scale: Uid | None = None  # from version 1.2
    block_shape: tuple[Count, ...] = ()


class PlanFile(Part):
    format: str
    version: str
    architecture: str
    steps: list[Step]
    memory: list[Allocation]
    bindings: list[Binding]
    variables: tuple[Variable, ...] = ()  # from version 1.2


def digest_of(data: bytes | bytearray | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def encode(part: object) -> bytes:
    return msgspec.json.encode(part, enc_hook=int)


def decode(data: bytes, cls: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(data.decode("utf-8-sig"), type=cls, dec_hook=decode_id)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ReproError(f"{what} is damaged ({error}). Copy or make it again.") from error


def check_header(data: bytes, expected: str, what: str) -> None:
    header = decode(data, Header, what)
    if header.format != expected:
        raise ReproError(
            f"{what} is a {header.format!r:.40} file, not {expected!r}. "
            "`repro extract` makes archives, and `repro plan` makes plans."
        )
    if header.version not in VERSIONS[expected]:
        raise ReproError(
            f"{what} has version {header.version!r:.20}; this release reads up to {VERSIONS[expected][-1]}. "
            "Upgrade cuda_graphkit."
        )


class AddressMap:
    """Finds the allocation that holds an address. Making one checks that the list is sound."""

    def __init__(self, memory: Sequence[Allocation]) -> None:
        self._memory, self._starts = memory, [each.address for each in memory]
        if sum(each.size for each in memory) > MOST_MEMORY:
            raise ReproError(f"The execution uses over {MOST_MEMORY >> 30} GiB. Record a smaller one.")
        for each, limit in zip(memory, [*self._starts[1:], HIGHEST_ADDRESS], strict=False):
            chunks = -(-each.size // CHUNK)
            is_whole = all(side is None or len(side) == chunks for side in (each.before, each.after))
            if each.address + each.size > limit or not is_whole:
                raise ReproError(
                    f"The allocation at {each.address:#x} overlaps or lacks contents. Extract it again."
                )

    def find(self, first: int, end: int) -> int | None:
        index = bisect.bisect_right(self._starts, first) - 1
        return index if index >= 0 and end <= self._starts[index] + self._memory[index].size else None


def document_name(process: int, gid: int, digest: str) -> str:
    """A graph gets another document if it is changed, or gains tensors, between executions."""
    return f"graph-{process}-{gid}-{digest[:8]}.json"
