"""The commands' longest outputs against their plain ones, on made-up files. It needs no GPU."""

import json
import subprocess
import sys
import tempfile
import timeit
from typing import Any

from timing import Measured, report


def chain(count: int) -> dict[str, Any]:
    nodes = [
        {
            "local_id": index,
            "tools_id": index,
            "type": "kernel",
            "kernel": {"name": "kernel", "grid": [1, 1, 1], "block": [1, 1, 1]},
            "labels": [{"name": f"{index // size} of {size}"} for size in (count, 50, 10, 2)],
        }
        for index in range(count)
    ]
    edges = [{"source": index, "target": index + 1} for index in range(count - 1)]
    return {
        **{"format": "cuda_graphkit.graph", "version": "2.0", "process": 1, "gid": 1, "tensors": []},
        "graphs": [{"id": 1, "nodes": nodes, "edges": edges}],
        "executables": [{"id": 2, "node_numbers": [list(range(count))]}],
    }


def profile(nodes: int, launches: int) -> dict[str, Any]:
    records = [
        [10**18 + 1100 * at, 10**18 + 1100 * at + 1000, 0, 2 << 32 | at % nodes, 1 + at // nodes, 0, 7, 0]
        for at in range(nodes * launches)
    ]
    head = {"format": "cuda_graphkit.profile", "version": "1.0", "process": 1, "dropped": 0}
    return {**head, "names": ["kernel"], "records": records, "graphs": [chain(nodes)]}


def seconds(*args: str) -> Measured:
    command = [sys.executable, "-m", "cuda_graphkit", *args]
    return Measured(
        timeit.timeit(lambda: subprocess.check_call(command, stdout=subprocess.DEVNULL), number=1)
    )


for name, content, command, more in (
    ("`show --all`, 100,000 nodes", chain(100_000), "show", ["--all"]),
    ("Perfetto output, 1,000,000 records", profile(1000, 1000), "report", ["--format", "perfetto"]),
):
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(json.dumps(content))
        file.flush()
        plain = f"plain `{command}`", seconds(command, file.name)
        report("Commands", name, seconds(command, file.name, *more), "s", plain, "<= 3")
