"""The headline benchmark's rows as tables and as a chart."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

TABLE = "Headline"
Row = dict[str, Any]
# Ours are blue. The first way is eager, which the others are held against.
COLOURS = ("", "#9ca3af", "#f59e0b", "#60a5fa", "#2563eb", "#1e3a8a")
LEFT, WIDTH, BAR, GAP, TOP = 190, 520, 13, 12, 66


def _ways(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(row["way"] for row in rows))


def _by_name(rows: list[Row]) -> dict[str, dict[str, Row]]:
    found: dict[str, dict[str, Row]] = {}
    for row in rows:
        found.setdefault(row["name"], {})[row["way"]] = row
    return found


def tables(rows: list[Row]) -> list[str]:
    ways = _ways(rows)

    def table(title: str, cell: Callable[[Row], str]) -> list[str]:
        lines = [title, "", f"| Workload | {' | '.join(ways)} |", "|---|" + "--:|" * len(ways)]
        for name, own in _by_name(rows).items():
            lines.append(f"| {name} | {' | '.join(cell(own[way]) if way in own else '' for way in ways)} |")
        return lines

    return [
        *table("Milliseconds for a call:", lambda row: f"{row['median'] / 1e3:,.2f}"),
        "",
        *table(
            "Seconds of start-up, and MiB of device memory that are held beyond the model's:",
            lambda row: f"{row['start_up']:,.1f} s, {row['mebibytes']:,.0f}",
        ),
    ]


def chart(rows: list[Row]) -> str:
    """A bar for each way, as long as its speed-up over eager."""
    colours, scale = dict(zip(_ways(rows), COLOURS, strict=False)), WIDTH * min(row["ratio"] for row in rows)
    parts, left, top = [], 10, TOP
    for way, colour in list(colours.items())[1:]:
        parts.append(f'<rect x="{left}" y="34" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{left + 16}" y="45">{way.replace("`", "")}</text>')
        left += 34 + 7 * len(way.replace("`", ""))
    for name, own in _by_name(rows).items():
        bars = [row for row in own.values() if colours[row["way"]]]
        middle = top + BAR * len(bars) // 2 + 4
        parts.append(f'<text x="{LEFT - 8}" y="{middle}" text-anchor="end">{name.replace("`", "")}</text>')
        fastest = min(row["ratio"] for row in bars)
        for row in bars:
            length, weight = scale / row["ratio"], "bold" if row["ratio"] == fastest else "normal"
            colour = colours[row["way"]]
            parts.append(
                f'<rect x="{LEFT}" y="{top}" width="{length:.0f}" height="{BAR - 2}" fill="{colour}"/>'
                f'<text x="{LEFT + length + 5:.0f}" y="{top + 10}" font-size="11" font-weight="{weight}">'
                f"{1 / row['ratio']:.1f}x</text>"
            )
            top += BAR
        top += GAP
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="770" height="{top}" font-family="sans-serif"',
            ' font-size="13"><rect width="100%" height="100%" fill="white"/>',
            '<text x="10" y="21" font-weight="bold">Times faster than eager (dashed), end to end</text>',
            *parts,
            f'<path d="M{LEFT + scale:.0f} {TOP - 6}V{top - 6}" stroke="#111827" stroke-dasharray="3"/>',
            "</svg>\n",
        ]
    )
