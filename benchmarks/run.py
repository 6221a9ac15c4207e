"""Runs benchmarks, each in a process of its own, and prints their tables.

Each one's rows are kept in build/benchmarks. With --write, they replace their tables in docs/performance.md.
"""

from __future__ import annotations

import argparse
import json
import operator
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import headline_page
from cuda.core import Device

from cuda_graphkit._driver.api import load, version_text

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent / "docs" / "performance.md"
SAVED = HERE.parent / "build" / "benchmarks"
MARKER = "<!-- benchmarks/run.py writes all that follows. -->"
BENCHMARKS = (
    "headline",
    "overlap",
    "architectures",
    "launch",
    "compiled",
    "workloads",
    "decode",
    "ordinary",
    "training",
    "breaks",
    "reads",
    "survey",
    "jobs",
    "churn",
    "eager",
    "scaling",
    "documents",
    "profiling",
    "commands",
)
PACKAGES = ("torch", "cupy-cuda13x", "cuda-core", "cuda-bindings", "numba-cuda", "transformers")
Row = dict[str, Any]


def setting() -> str:
    return f"{Device().name}, CUDA {version_text(load())} driver."


def software() -> str:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES)
    return f"Python {sys.version.split()[0]}, {versions}."


def measure(name: str) -> None:
    paths = [str(HERE.parent / "examples"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    print(f"Running {name}", file=sys.stderr)
    output = subprocess.check_output([sys.executable, HERE / f"{name}.py"], env=env, text=True)
    keep(name, output, setting())


def keep(name: str, output: str, where: str) -> None:
    rows = [
        {**json.loads(line), "setting": where} for line in output.splitlines() if line.startswith('{"table"')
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


def settings_of(rows: list[Row]) -> str:
    """The one that most rows have, and then the exceptions."""
    usual = statistics.mode(row["setting"] for row in rows)
    others = {f'"{row["name"]}": {row["setting"]}': None for row in rows if row["setting"] != usual}
    return "\n".join([usual, *others])


def sections(rows: list[Row]) -> dict[str, str]:
    """Each table by its title, with the hardware that it was measured on."""
    found = {}
    for title in dict.fromkeys(row["table"] for row in rows):
        own = [row for row in rows if row["table"] == title]
        if title == headline_page.TABLE:
            lines = headline_page.tables(own)
        else:
            lines = ["| Case | Median | Ratio | Target |", "|---|--:|---|---|"]
            lines += [f"| {' | '.join(cells(row))} |" for row in own]
        found[title] = "\n".join([f"## {title}", "", settings_of(own), "", *lines, ""])
    return found


def write_page(rows: list[Row], versions: str) -> None:
    """Tables that were not measured again stay as they are."""
    prose, _, old = PAGE.read_text().partition(MARKER)
    kept = {match[1]: match[0].rstrip() + "\n" for match in re.finditer(r"## (.*)\n(?:(?!## ).*\n)*", old)}
    PAGE.write_text("\n".join([f"{prose}{MARKER}\n", f"{versions}\n", *(kept | sections(rows)).values()]))
    if headline := [row for row in rows if row["table"] == headline_page.TABLE]:
        PAGE.with_name("headline.svg").write_text(headline_page.chart(headline))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    for name in options.names or BENCHMARKS:
        measure(name)
    rows = saved_rows(options.names or BENCHMARKS)
    print(*sections(rows).values(), sep="\n")
    if options.write:
        write_page(rows, software())


if __name__ == "__main__":
    main()
