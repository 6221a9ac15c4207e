"""Runs benchmarks, each in a process of its own, and prints their tables.

Each one's rows are kept in build/benchmarks. With --write, the latest rows of all of them replace the
tables and the chart of docs/performance.md.
"""

from __future__ import annotations

import argparse
import json
import operator
import os
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from cuda.core import Device

from cuda_graphkit._driver.api import load, version_text

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent / "docs" / "performance.md"
SAVED = HERE.parent / "build" / "benchmarks"
MARKER = "<!-- benchmarks/run.py writes all that follows. -->"
BENCHMARKS = (
    "launch",
    "compiled",
    "workloads",
    "decode",
    "ordinary",
    "training",
    "breaks",
    "churn",
    "eager",
    "scaling",
    "documents",
    "profiling",
)
PACKAGES = ("torch", "cupy-cuda13x", "cuda-core", "cuda-bindings", "numba-cuda", "transformers")
Row = dict[str, Any]


def setting() -> str:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES)
    return (
        f"{Device().name}, CUDA {version_text(load())} driver, Python {sys.version.split()[0]}, {versions}."
    )


def measure(name: str) -> None:
    paths = [str(HERE.parent / "examples"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    print(f"Running {name}", file=sys.stderr)
    output = subprocess.check_output([sys.executable, HERE / f"{name}.py"], env=env, text=True)
    rows = [
        {**json.loads(line), "setting": setting()} for line in output.splitlines() if line.startswith("{")
    ]
    SAVED.mkdir(parents=True, exist_ok=True)
    (SAVED / f"{name}.json").write_text(json.dumps(rows))


def saved_rows(names: Sequence[str]) -> list[Row]:
    return [row for name in names for row in json.loads((SAVED / f"{name}.json").read_text())]


def cells(row: Row) -> list[str]:
    spread = f" ± {row['spread'] / 2:,.2f}" if row["spread"] else ""
    ratio = f"{row['ratio']:.3f} of {row['against']}" if "ratio" in row else ""
    verdict = ""
    if row["target"]:
        (relation, bound), figure = row["target"].split(), row.get("ratio", row["median"])
        is_met = {"<": operator.lt, "<=": operator.le}[relation](figure, float(bound))
        verdict = f"{row['target']}: {'met' if is_met else '**missed**'}"
    return [row["name"], f"{row['median']:,.2f}{spread} {row['unit']}", ratio, verdict]


def tables(rows: list[Row]) -> str:
    """A table that was measured in another setting than the first says so."""
    lines = [rows[0]["setting"]]
    for table in dict.fromkeys(row["table"] for row in rows):
        lines += ["", f"## {table}", ""]
        for other in {row["setting"] for row in rows if row["table"] == table} - {rows[0]["setting"]}:
            lines += [other, ""]
        lines += ["| Case | Median | Ratio | Target |", "|---|--:|---|---|"]
        lines += [f"| {' | '.join(cells(row))} |" for row in rows if row["table"] == table]
    return "\n".join(lines) + "\n"


def chart(rows: list[Row]) -> str:
    """A bar for each row of the first table."""
    bars = [row for row in rows if row["table"] == rows[0]["table"]]
    scale, height = 380 / max(row["median"] for row in bars), 26 * len(bars) + 44
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}"',
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="22" font-weight="bold">Host microseconds per call (blue: cuda_graphkit)</text>',
    ]
    for index, row in enumerate(bars):
        top, width = 36 + 26 * index, row["median"] * scale
        colour = "#2563eb" if " hit" in row["name"] or "GraphExec" in row["name"] else "#9ca3af"
        parts.append(
            f'<text x="244" y="{top + 14}" text-anchor="end">{row["name"].replace("`", "")}</text>'
            f'<rect x="250" y="{top}" width="{width:.0f}" height="19" fill="{colour}"/>'
            f'<text x="{256 + width:.0f}" y="{top + 14}">{row["median"]:.2f}</text>'
        )
    return "\n".join([*parts, "</svg>\n"])


def write_page() -> None:
    rows = saved_rows(BENCHMARKS)
    PAGE.write_text(f"{PAGE.read_text().partition(MARKER)[0]}{MARKER}\n\n{tables(rows)}")
    PAGE.with_name("launch.svg").write_text(chart(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    for name in options.names or BENCHMARKS:
        measure(name)
    print(tables(saved_rows(options.names or BENCHMARKS)))
    if options.write:
        write_page()


if __name__ == "__main__":
    main()
