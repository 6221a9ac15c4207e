"""Tables for a terminal, in which users' text is never taken for markup."""

from __future__ import annotations

import shutil
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from cuda_graphkit.document._names import printable

MOST_ROWS = 30
NARROWEST = 100
MOST_FOLDED_ROWS = 500
WIDEST_PADDING = 60


def _unfolded(columns: Sequence[str], rows: Sequence[Sequence[object]], numbers: Sequence[str]) -> str:
    """Lay out a long table with one line a row. Folding its cells would take a millisecond a row."""
    laid_out = []
    for title, cells in zip(columns, zip(*rows, strict=True), strict=True):
        texts = [title, *("" if cell is None else printable(str(cell)) for cell in cells)]
        width, pad = min(max(map(len, texts)), WIDEST_PADDING), str.rjust if title in numbers else str.ljust
        laid_out.append([pad(text, width) for text in texts])
    return "\n".join(["", *(" " + "  ".join(line).rstrip() for line in zip(*laid_out, strict=True)), ""])


def table_text(
    columns: Sequence[str], rows: Sequence[Sequence[object]], whole: bool, numbers: Sequence[str] = ()
) -> str:
    if not rows:
        return ""
    if whole and len(rows) > MOST_FOLDED_ROWS:
        return _unfolded(columns, rows, numbers)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(
            column,
            overflow="fold",
            justify="right" if column in numbers else "left",
            no_wrap=column in numbers,
        )
    for row in rows if whole else rows[:MOST_ROWS]:
        table.add_row(*(Text("" if cell is None else printable(str(cell))) for cell in row))
    width = max(shutil.get_terminal_size((160, 0)).columns, NARROWEST)
    console = Console(width=width, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(table)
    lines = [line.rstrip() for line in captured.get().splitlines()]
    if not whole and len(rows) > MOST_ROWS:
        lines.append(f" … and {len(rows) - MOST_ROWS:,} more (--all lists them)")
    return "\n".join(["", *lines, ""])
