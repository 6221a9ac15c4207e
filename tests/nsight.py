"""Runs a program under Nsight Systems."""

import subprocess
import sys


def nsight_export(folder, *args, env=None):
    """Run Python with `args`, and return the SQLite export of its trace."""
    options = ["-t", "cuda", "--cuda-graph-trace=node", "-o", folder / "run"]
    subprocess.run(["nsys", "profile", *options, sys.executable, *args], env=env, check=True)
    export = folder / "run.sqlite"
    subprocess.run(["nsys", "export", "-t", "sqlite", "-o", export, folder / "run.nsys-rep"], check=True)
    return export
