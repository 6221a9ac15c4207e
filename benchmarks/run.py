"""Runs benchmarks, each in a process of its own, and prints their tables."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import page
from cuda.bindings import driver
from cuda.core import Device

import cuda_graphkit as gk

HERE = Path(__file__).resolve().parent


def setting() -> str:
    gpu, (major, minor) = Device().name, divmod(driver.cuDriverGetVersion()[1] // 10, 100)
    versions = (f"{name} {metadata.version(name)}" for name in ("torch", "transformers", "cupy-cuda13x"))
    python = "Python {}.{}".format(*sys.version_info)
    return ", ".join([gpu, f"CUDA {major}.{minor}", python, *versions, f"cuda_graphkit {gk.__version__}."])


def rows_in(output: str) -> list[page.Row]:
    return [json.loads(line)["row"] for line in output.splitlines() if line.startswith('{"row"')]


def measure(name: str) -> list[page.Row]:
    paths = [str(HERE.parent / "examples"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    return rows_in(subprocess.check_output([sys.executable, HERE / f"{name}.py"], env=env, text=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="headline", choices=[*page.TABLES, "all"])
    parser.add_argument("--write", action="store_true", help="put the tables into docs/performance.md")
    options = parser.parse_args()
    for name in page.TABLES if options.name == "all" else [options.name]:
        rows = measure(name)
        print(*page.TABLES[name](rows), sep="\n")
        if options.write:
            page.write(name, rows, setting())


if __name__ == "__main__":
    main()
