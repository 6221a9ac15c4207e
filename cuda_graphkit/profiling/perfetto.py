"""A trace for Perfetto: the records at their own timestamps, with labels as spans above them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from cuda_graphkit.document._names import short_kernel_name
from cuda_graphkit.profiling.timings import Timings


def _exact(nanoseconds: int) -> msgspec.Raw:
    """Microseconds as text, since a float cannot hold today's time to the nanosecond."""
    return msgspec.Raw(f"{nanoseconds // 1000}.{nanoseconds % 1000:03}")


class Tracks:
    """Slices on one track must nest, so one that overlaps its neighbour moves to a further track."""

    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = []
        self._tracks: dict[tuple[int, str], list[list[int]]] = {}
        self._count = 0

    def add(self, device: int, title: str, name: str, start: int, end: int, details: dict[str, str]) -> None:
        tracks = self._tracks.setdefault((device, title), [])
        track = next((each for each in tracks if each[1] <= start), None)
        if track is None:
            self._count += 1
            tracks.append(track := [self._count, 0])
            self.events += [
                {"ph": "M", "name": "process_name", "pid": device + 1, "args": {"name": f"GPU {device}"}},
                {
                    "ph": "M",
                    "name": "thread_name",
                    "pid": device + 1,
                    "tid": track[0],
                    "args": {"name": title},
                },
            ]
        track[1] = end
        place = {"pid": device + 1, "tid": track[0], "ts": _exact(start), "dur": _exact(end - start)}
        self.events.append({"ph": "X", "name": name, **place, "args": details})


def _spans(report: Timings) -> Iterator[tuple[int, int, int, tuple[str, ...]]]:
    records, (sites, outcomes, launches) = report._trace.records, report._joined
    for launch in launches:
        spans: dict[tuple[int, tuple[str, ...]], list[list[int]]] = {}
        previous: tuple[str, ...] = ()
        for index in launch:
            start, end, _, _, _, device, _, _ = records[index]
            path = sites.nodes[outcomes[index]].path if outcomes[index] >= 0 else ()
            for depth in range(1, len(path) + 1):
                stretches = spans.setdefault((device, path[:depth]), [])
                if stretches and (previous[:depth] == path[:depth] or start < stretches[-1][1]):
                    stretches[-1][1] = max(stretches[-1][1], end)
                else:
                    stretches.append([start, end])
            previous = path
        for (device, path), stretches in spans.items():
            yield from ((start, end, device, path) for start, end in stretches)


def as_perfetto(report: Timings) -> str:
    trace, (sites, outcomes, _) = report._trace, report._joined
    tracks = Tracks()
    for start, end, device, path in sorted(_spans(report)):
        tracks.add(device, f"labels, level {len(path)}", path[-1], start, end, {})
    for (start, end, name, _, _, device, stream, _), site in sorted(
        zip(trace.records, outcomes, strict=True)
    ):
        details = {}
        if site >= 0:
            details = {
                "tools_id": hex(sites.nodes[site].node.tools_id),
                "label": " > ".join(sites.nodes[site].path),
            }
        tracks.add(device, f"stream {stream}", short_kernel_name(trace.names[name]), start, end, details)
    return msgspec.json.encode({"displayTimeUnit": "ns", "traceEvents": tracks.events}).decode()
