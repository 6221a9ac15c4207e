"""The benchmarks' rows as the tables of docs/performance.md, and the headline as a chart."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).resolve().parent.parent / "docs" / "performance.md"
Row = dict[str, Any]
MARKS = {"same bits": "", "other bits": " ≠", "eager varies": " ?"}
COLOURS = {
    "hand-written graph": "#9ca3af",
    "`reduce-overhead`": "#f59e0b",
    "`graphed`": "#60a5fa",
    "with `fuse` and `overlap`": "#1d4ed8",
}
LEFT, WIDTH, BAR, GAP, TOP = 190, 490, 13, 12, 66


def _table(header: list[str], lines: Iterable[list[str]]) -> list[str]:
    rule = "|---|" + "--:|" * (len(header) - 1)
    return [f"| {' | '.join(header)} |", rule, *(f"| {' | '.join(cells)} |" for cells in lines)]


def _grouped(rows: list[Row], field: str) -> dict[str, dict[str, Row]]:
    """Return the rows by name, and then by `field`."""
    found: dict[str, dict[str, Row]] = {}
    for row in rows:
        found.setdefault(row["name"], {})[row[field]] = row
    return found


def _gain(own: dict[str, Row], way: str) -> float:
    return own["eager"]["seconds"] / own[way]["seconds"]


def headline(rows: list[Row]) -> list[str]:
    def cells(name: str, own: dict[str, Row]) -> list[str]:
        gains = (f"{_gain(own, way):.1f}x{MARKS[own[way]['bits']]}" if way in own else "" for way in COLOURS)
        return [name, f"{own['eager']['seconds'] * 1e3:,.1f} ms", *gains]

    waits = ([row["start_up"] for row in rows if row["way"] == way] or [0] for way in COLOURS)
    ready = ["Seconds until it is in use", "", *(f"{min(each):.1f} to {max(each):.1f}" for each in waits)]
    return _table(
        ["Workload", "eager", *COLOURS], [*(cells(*each) for each in _grouped(rows, "way").items()), ready]
    )


def survey(rows: list[Row]) -> list[str]:
    def gain(row: Row, way: str) -> str:
        return f"{row['eager'] / row[way]:.1f}x{MARKS[row['bits'][way]]}"

    def cells(own: dict[str, Row]) -> Iterator[str]:
        yield " / ".join(dict.fromkeys(own[mode]["replays"] for mode in modes))
        yield from (gain(own[mode], way) for mode in modes for way in ways)

    modes, ways = ("inference", "training"), ("graphed", "rewritten")
    models = _grouped([row for row in rows if row["mode"] != "job"], "mode")
    means = (
        statistics.geometric_mean(own[mode]["eager"] / own[mode][way] for own in models.values())
        for mode in modes
        for way in ways
    )
    lines = [[name, *cells(own)] for name, own in sorted(models.items())]
    lines.append(["Geometric mean", "", *(f"{each:.1f}x" for each in means)])
    header = ["Model", "Replays", "Inference", "with both options", "Training", "with both options"]
    jobs = [[row["name"], row["replays"], gain(row, "graphed")] for row in rows if row["mode"] == "job"]
    return _table(header, lines) + (["", *_table(["Job", "Replays", "Speed-up"], jobs)] if jobs else [])


def overheads(rows: list[Row]) -> list[str]:
    return _table(["Case", "Cost"], ([row["name"], row["figure"]] for row in rows))


TABLES = {"headline": headline, "survey": survey, "overheads": overheads}


def chart(rows: list[Row]) -> str:
    """Draw a bar for each way, as long as its speed-up over eager."""
    workloads = _grouped(rows, "way")
    scale = WIDTH / max(_gain(own, way) for own in workloads.values() for way in own)
    parts, left, top = [], 10, TOP
    for way, colour in COLOURS.items():
        parts.append(f'<rect x="{left}" y="34" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{left + 16}" y="45">{way.replace("`", "")}</text>')
        left += 34 + 7 * len(way.replace("`", ""))
    for name, own in workloads.items():
        gains = {way: _gain(own, way) for way in COLOURS if way in own}
        middle = top + BAR * len(gains) // 2 + 4
        parts.append(f'<text x="{LEFT - 8}" y="{middle}" text-anchor="end">{name.replace("`", "")}</text>')
        for way, gain in gains.items():
            length, weight = scale * gain, "bold" if gain == max(gains.values()) else "normal"
            parts.append(
                f'<rect x="{LEFT}" y="{top}" width="{length:.0f}" height="{BAR - 2}" fill="{COLOURS[way]}"/>'
                f'<text x="{LEFT + length + 5:.0f}" y="{top + 10}" font-size="11" font-weight="{weight}">'
                f"{gain:.1f}x{MARKS[own[way]['bits']]}</text>"
            )
            top += BAR
        top += GAP
    title = "Times faster than eager (dashed). A ≠ marks results whose bits are not eager's."
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="770" height="{top}" font-family="sans-serif"',
            ' font-size="13"><rect width="100%" height="100%" fill="white"/>',
            f'<text x="10" y="21" font-weight="bold">{title}</text>',
            *parts,
            f'<path d="M{LEFT + scale:.0f} {TOP - 6}V{top - 6}" stroke="#111827" stroke-dasharray="3"/>',
            "</svg>\n",
        ]
    )


def write(name: str, rows: list[Row], setting: str) -> None:
    """Replace what stands between the benchmark's two markers on the page."""
    marker = f"<!-- {name} -->"
    before, _, after = PAGE.read_text(encoding="utf-8").split(marker)
    table = "\n".join([marker, *TABLES[name](rows), "", setting, marker])
    PAGE.write_text(before + table + after, encoding="utf-8")
    if name == "headline":
        PAGE.with_name("headline.svg").write_text(chart(rows), encoding="utf-8")
