"""A trace for Perfetto: the records at their own timestamps, with labels as spans above them."""

from __future__ import annotations

from collections.abc import Iterator

import msgspec

from cuda_graphkit._gc import collector_paused
from cuda_graphkit.document._names import short_kernel_name
from cuda_graphkit.profiling.timings import Timings

# Times are microseconds as text, since a float cannot hold today's time to the nanosecond.
SLICE = '{"ph":"X",%s,%s,"ts":%d.%03d,"dur":%d.%03d}'


def _members(**values: object) -> str:
    """The inside of a JSON object, to be encoded once and used for many events."""
    return msgspec.json.encode(values).decode()[1:-1]


class Track:
    """One line of slices."""

    def __init__(self, place: str) -> None:
        self.place, self.busy_until = place, 0


class Tracks:
    """Slices on one track must nest, so one that overlaps its neighbour moves to a further track."""

    def __init__(self) -> None:
        self.events: list[str] = []
        self._tracks: dict[tuple[int, str, int], list[Track]] = {}
        self._count = 0

    def add(self, group: tuple[int, str, int], members: str, start: int, end: int) -> None:
        """Add a slice. `group` has the device, and the words and the number of the track's title."""
        for track in self._tracks.get(group, ()):
            if track.busy_until <= start:
                break
        else:
            track = self._new_track(group)
        track.busy_until, length = end, end - start
        times = start // 1000, start % 1000, length // 1000, length % 1000
        self.events.append(SLICE % (members, track.place, *times))

    def _new_track(self, group: tuple[int, str, int]) -> Track:
        device, words, number = group
        self._count += 1
        track = Track(_members(pid=device + 1, tid=self._count))
        self._tracks.setdefault(group, []).append(track)
        for name, title in (("process_name", f"GPU {device}"), ("thread_name", f"{words} {number}")):
            self.events.append(f"{{{_members(ph='M', name=name, args={'name': title})},{track.place}}}")
        return track


def _spans(report: Timings) -> Iterator[tuple[int, int, int, int]]:
    """Yield the start, the end, the device and the label's number of each stretch under one label."""
    records, (sites, outcomes, launches) = report._trace.records, report._joined
    around = sites.labels[1]
    for launch in launches:
        latest: dict[int, list[int]] = {}
        previous: list[int] = []
        device = records[launch[0]][5]
        for index in launch:
            start, end = records[index][:2]
            labels = around[outcomes[index]] if outcomes[index] >= 0 else []
            for label in labels:
                span = latest.get(label)
                if span is None or not (label in previous or start < span[1]):
                    latest[label] = [start, end]
                    if span is not None:
                        yield span[0], span[1], device, label
                elif end > span[1]:
                    span[1] = end
            previous = labels
        yield from ((start, end, device, label) for label, (start, end) in latest.items())


def _add_labels(tracks: Tracks, report: Timings) -> None:
    paths = report._joined.sites.labels[0]
    labels = [(len(path), _members(name=path[-1], args=report.metadata.get(path, {}))) for path in paths]
    for start, end, device, label in sorted(_spans(report)):
        level, members = labels[label]
        tracks.add((device, "labels, level", level), members, start, end)


def _add_records(tracks: Tracks, report: Timings) -> None:
    trace, (sites, outcomes, _) = report._trace, report._joined
    known: dict[tuple[int, int], str] = {}
    starts = [record[0] for record in trace.records]
    for index in sorted(range(len(starts)), key=starts.__getitem__):
        (start, end, name, _, _, device, stream, _), site = trace.records[index], outcomes[index]
        if (members := known.get((name, site))) is None:
            each = sites.nodes[site] if site >= 0 else None
            details = {"tools_id": hex(each.node.tools_id), "label": " > ".join(each.path)} if each else {}
            members = known[name, site] = _members(name=short_kernel_name(trace.names[name]), args=details)
        tracks.add((device, "stream", stream), members, start, end)


def as_perfetto(report: Timings) -> str:
    tracks = Tracks()
    with collector_paused():
        _add_labels(tracks, report)
        _add_records(tracks, report)
    events = tracks.events or [""]
    events[0] = '{"displayTimeUnit":"ns","traceEvents":[' + events[0]
    events[-1] += "]}"
    return ",".join(events)
