"""What recording costs, how its times agree with Nsight Systems', and how the join grows."""

import shutil
import subprocess
import sys
import tempfile
import timeit
from dataclasses import replace
from pathlib import Path

import llama_decode
import torch
from timing import Measured, end_to_end, interleaved, report

import cuda_graphkit as gk
from cuda_graphkit.profiling.report import Report, report_of_files

TABLE = "Profiling the Llama decode step"
LAUNCHES = 62
model = llama_decode.make_model(layers=30)
step, (token,) = llama_decode.setup(model)
step = gk.graphed(step)
while not step.stats.captures:
    step(token)


def replay_time() -> Measured:
    return interleaved(
        {"replay": end_to_end(lambda: step(token, generation=1), 2)}, LAUNCHES // 2 - 1, warm_up=1
    )["replay"]


if len(sys.argv) > 1:
    with gk.save_graphs(sys.argv[1]):
        replay_time()
    sys.exit()

plain = replay_time()
with gk.profile() as prof:
    ours = replay_time()
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
    theirs = replay_time()
report(TABLE, "replay while recording", ours, "us", ("not recording", plain))
report(TABLE, "replay while recording", ours, "us", ("torch.profiler", theirs), "<= 1")

if shutil.which("nsys"):
    with tempfile.TemporaryDirectory() as folder:
        options = ["-t", "cuda", "--cuda-graph-trace=node", "-o", f"{folder}/run"]
        subprocess.run(
            ["nsys", "profile", *options, sys.executable, __file__, folder], check=True, capture_output=True
        )
        subprocess.run(
            ["nsys", "export", "-t", "sqlite", "-o", f"{folder}/run.db", f"{folder}/run.nsys-rep"],
            check=True,
            capture_output=True,
        )
        pairs = list(
            zip(
                prof.report().nodes,
                report_of_files(Path(folder, "run.db"), [Path(folder)], None).nodes,
                strict=True,
            )
        )
    apart = sum(abs(a.median - b.median) > max(0.1 * b.median, 500) for a, b in pairs)
    name = "medians over 10% and 0.5 us from Nsight's"
    report(TABLE, name, Measured(apart), "nodes", (f"{len(pairs):,} nodes", Measured(len(pairs))), "<= 0")


def joining(count: int) -> float:
    """The recorded launches over and over, each time later and with other correlation IDs."""
    trace = prof._trace
    period = max(record[1] for record in trace.records) - min(record[0] for record in trace.records) + 1
    records = [
        (start + turn * period, end + turn * period, name, node, correlation + (turn << 20), *rest)
        for turn in range(count // len(trace.records) + 1)
        for start, end, name, node, correlation, *rest in trace.records
    ]
    return timeit.timeit(lambda: Report(replace(trace, records=records[:count])), number=1) * 1e3


found = interleaved({"small": lambda: joining(100_000), "large": lambda: joining(1_000_000)}, 2, warm_up=0)
report(TABLE, "join 1,000,000 records", found["large"], "ms", ("100,000 records", found["small"]), "<= 12")
