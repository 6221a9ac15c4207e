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
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES)
    return (
        f"{Device().name}, CUDA {version_text(load())} driver, Python {sys.version.split()[0]}, {versions}."
    )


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


def tables(rows: list[Row]) -> str:
    """A table that was measured in another setting than the first says so."""
    lines = [rows[0]["setting"]]
    for table in dict.fromkeys(row["table"] for row in rows):
        lines += ["", f"## {table}", ""]
        for other in {row["setting"] for row in rows if row["table"] == table} - {rows[0]["setting"]}:
            lines += [other, ""]
        own = [row for row in rows if row["table"] == table]
        if table == headline_page.TABLE:
            lines += headline_page.tables(own)
        else:
            lines += ["| Case | Median | Ratio | Target |", "|---|--:|---|---|"]
            lines += [f"| {' | '.join(cells(row))} |" for row in own]
    return "\n".join(lines) + "\n"


def write_page() -> None:
    rows = saved_rows(BENCHMARKS)
    PAGE.write_text(f"{PAGE.read_text().partition(MARKER)[0]}{MARKER}\n\n{tables(rows)}")
    headline = [row for row in rows if row["table"] == headline_page.TABLE]
    PAGE.with_name("headline.svg").write_text(headline_page.chart(headline))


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
