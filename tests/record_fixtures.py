"""Records the files of tests/data on a GPU: `PYTHONPATH=examples python tests/record_fixtures.py FOLDER`.

Those with a version in their name stand for files that users have stored: add to them, never replace them.
"""

import json
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import msgspec
from cuda.bindings import driver
from cuda.core import Device
from kernels import Vector, add, checked, compiled, negate, square, total
from nsight import nsight_export
from support import child_environment

import cuda_graphkit as gk
from cuda_graphkit.profiling.nsight import TABLES


def record_document(folder, stream):
    out, x, offsets = (Vector([1] * 16) for _ in range(3))
    child = stream.create_graph_builder().begin_building()
    add(out, 1, child)
    add(out, 2, child)
    child.end_building()
    builder = Device().create_graph_builder().begin_building()
    with gk.label("prepare", step=1):
        checked(driver.cuMemsetD32Async(offsets.address, 0, 16, builder.stream.handle))
        checked(driver.cuMemcpyAsync(out.address, x.address, 64, builder.stream.handle))
    left, right = builder.split(2)
    with gk.label("branches"):
        negate(out, x, left)
        square(offsets, x, right)
    builder = builder.join(left, right)
    builder.embed(child)
    body = builder.if_then(builder.create_condition(default_value=1)).begin_building()
    add(out, 3, body)
    body.end_building()
    graph = gk.wrap(builder.end_building())
    ragged = graph.tensor(offsets)
    graph.tensor(x, "x", uid=3, ragged_offset=ragged)
    graph.tensor(out, "x", ragged_offset=ragged)
    with graph.instantiate():
        graph.to_document().save(folder / "graph-2.0.json")


def traced_work(stream):
    """Return a function that launches one graph three times, between plain launches."""
    out, x, y = (Vector([1] * 4096) for _ in range(3))
    side = Device().create_stream()
    with gk.capture(stream) as graph:
        with gk.label("prepare"):
            checked(driver.cuMemsetD32Async(y.address, 0, 4096, stream.handle))
            checked(driver.cuMemcpyAsync(out.address, x.address, 64, stream.handle))
        for layer in range(2):
            with gk.label(f"layer {layer}"):
                side.wait(stream)
                with gk.label("slow"):
                    total(y, x, stream)
                with gk.label("quick"):
                    negate(out, x, side)
                stream.wait(side)
                add(out, 1, stream)
    exe = graph.instantiate()

    def run():
        for _ in range(3):
            exe.launch(stream)
            square(y, out, stream)
        stream.sync()
        return x

    return run


def record_profile(folder, stream):
    run = traced_work(stream)
    with gk.profile() as prof:
        run()
    prof.save(folder / "profile-1.0.json")


def record_pytorch(folder, stream):
    import torch

    run, path = traced_work(stream), folder / "pytorch" / "trace.json"
    with gk.save_graphs(path.parent), torch.profiler.profile() as prof:
        run()
    prof.export_chrome_trace(str(path))
    events = json.loads(path.read_text(), parse_float=Decimal)["traceEvents"]
    path.write_bytes(msgspec.json.Encoder(decimal_format="number").encode({"traceEvents": events}))


def record_nsight(folder, stream):
    """Keep only the tables and strings that describe our kernels. The rest describes the host."""
    with tempfile.TemporaryDirectory() as scratch:
        export = nsight_export(Path(scratch), __file__, folder, "traced")
        with closing(sqlite3.connect(export, isolation_level=None)) as database:
            for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
                if name not in (*TABLES, "StringIds"):
                    database.execute(f"DROP TABLE {name}")
            names = " UNION ".join(
                f"SELECT {kind}Name FROM CUPTI_ACTIVITY_KIND_KERNEL"
                for kind in ("mangled", "demangled", "short")
            )
            database.execute(f"DELETE FROM StringIds WHERE id NOT IN ({names})")
            database.execute("VACUUM INTO ?", [str(folder / "nsight" / "trace.sqlite")])


def record_repros(folder, stream):
    def repro(*args):
        subprocess.run(
            [sys.executable, "-m", "cuda_graphkit", "repro", *args], check=True, env=child_environment()
        )

    recording, script = folder / "recording-1.1", Path(__file__).parent / "repro" / "programs.py"
    repro("record", "-o", recording, "--keep-last", "1", "--", sys.executable, script, "indirect")
    repro("extract", recording, "-o", folder / "repro-1.1.zip")
    repro("plan", recording, "-o", folder / "plan-1.2.zip")


def traced(folder, stream):
    run = traced_work(stream)
    with gk.save_graphs(folder / "nsight"):
        run()


if __name__ == "__main__":
    Device().set_current()
    compiled()
    everything = record_document, record_repros, record_profile, record_nsight, record_pytorch
    for step in [traced] if "traced" in sys.argv else everything:
        step(Path(sys.argv[1]), Device().create_stream())
