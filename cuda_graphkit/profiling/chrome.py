"""Reads a Chrome trace from torch.profiler: its `traceEvents`, or a bare array of events."""

from __future__ import annotations

from decimal import Decimal

import msgspec

from cuda_graphkit.document.model import Count
from cuda_graphkit.errors import TraceError
from cuda_graphkit.profiling._progress import progress
from cuda_graphkit.profiling.trace import COPY, FILL, NodeId, Record, Trace

DEVICE_EVENTS = {"kernel": None, "gpu_memcpy": COPY, "gpu_memset": FILL, "memcpy": COPY, "memset": FILL}
HOST_CALLS = ("cuda_runtime", "cuda_driver", "runtime")
LATEST_MICROSECOND = 2**63 // 2000


class Category(msgspec.Struct):
    cat: str = ""


class Details(msgspec.Struct):
    correlation: Count = 0
    device: Count = 0
    stream: Count = 0
    grid: tuple[int, ...] = ()
    graph: Count = msgspec.field(default=0, name="graph id")
    node: NodeId | None = msgspec.field(default=None, name="graph node id")


class Event(msgspec.Struct):
    name: str
    ts: Decimal  # a float would round the nanoseconds
    args: Details = msgspec.field(default_factory=Details)
    dur: Decimal = Decimal(0)
    pid: int | str = 0


def _nanoseconds(microseconds: Decimal) -> int:
    if not (microseconds.is_finite() and 0 <= microseconds < LATEST_MICROSECOND):
        raise TraceError(f"an event has the time {microseconds!s:.30}. Record the trace again")
    return int(microseconds * 1000)


def read_chrome(events: list[msgspec.Raw]) -> Trace:
    categories, decoder = msgspec.json.Decoder(Category), msgspec.json.Decoder(Event)
    names: dict[str, int] = {}
    records: list[Record] = []
    grids, processes, has_node_ids = [], set(), False
    launches: dict[bool, set[int]] = {False: set(), True: set()}
    with progress() as bar:
        for raw in bar.track(events, description="Reading events"):
            category = categories.decode(raw).cat.lower()  # older releases wrote "Kernel"
            if category in HOST_CALLS:
                event = decoder.decode(raw)
                processes.add(event.pid)
                launches["GraphLaunch" in event.name].add(event.args.correlation)
            elif category in DEVICE_EVENTS:
                event = decoder.decode(raw)
                details, start = event.args, _nanoseconds(event.ts)
                name = names.setdefault(DEVICE_EVENTS[category] or event.name, len(names))
                node = details.node or 0
                if node < 2**32:  # a bare number goes with the graph's ID
                    node |= details.graph << 32
                end = start + _nanoseconds(event.dur)
                records.append(
                    (start, end, name, node, details.correlation, details.device, details.stream, 0)
                )
                grids.append(details.grid)
                has_node_ids |= details.node is not None
    if not records:
        raise TraceError(
            "it has no GPU events. Record with activities=[ProfilerActivity.CUDA], while graphs run"
        )
    if len(processes) > 1:
        raise TraceError(
            "it merges several processes, whose GPU events cannot be told apart. Use one rank's trace"
        )
    process = processes.pop() if processes else None
    trace = Trace(process if isinstance(process, int) else None, list(names), records)
    if not has_node_ids:
        trace.grids = grids
        trace.plain_launches, trace.graph_launches = frozenset(launches[False]), frozenset(launches[True])
    return trace
