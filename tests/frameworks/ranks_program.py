"""One of two ranks that share a GPU and see different shapes: `python ranks_program.py RANK FILE`."""

import os
import sys
import warnings
from datetime import timedelta

import torch
from cuda.bindings import driver
from torch import distributed, nn

import cuda_graphkit as gk

rank = int(sys.argv[1])
LENGTHS = [(8,) * 12, (8, 8, 5, 5, 5, 5, 8, 8, 3, 5, 3, 8)][rank]
HAS_VALUES = "FAKECUDA_VERSION" not in os.environ
warnings.simplefilter("ignore", gk.EagerFallbackWarning)


def if_distributed(x):
    return x * 2 if distributed.is_initialized() else x + 1


early, ones = gk.graphed(if_distributed), torch.ones(4, device="cuda")
for _ in range(3):
    early(ones)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
distributed.init_process_group("gloo", f"file://{sys.argv[2]}", timedelta(seconds=60), 2, rank)
group = distributed.group.WORLD
early(ones)
assert early.stats.checked_replays == 1, "a graph from before the ranks were joined has been replayed"


def through_the_function(total):
    distributed.all_reduce(total)


def through_the_group(total):
    group.allreduce([total]).wait()


def run(function):
    """Each call must take part in exactly one collective, and in the same one as its peer."""
    for step, length in enumerate(LENGTHS):
        x, before = torch.zeros(length, 4, device="cuda"), group._get_sequence_number_for_group()
        x[0] = step + rank
        result = function(x)
        assert group._get_sequence_number_for_group() == before + 1
        assert not HAS_VALUES or result.tolist() == [2 * step + 2] * 4
    return function


def summing(reduce):
    def step(x):
        total = x.sum(0)
        reduce(total)
        return total + 1

    return step


for reduce in (through_the_function, through_the_group):
    for options in ({}, {"buckets": {"axes": "n", "n": [8, 16]}}, {"check": "graph"}):
        cached = run(gk.graphed(summing(reduce), **options))
        assert cached.stats.captures == 0 and "other ranks" in cached.explain(), (options, cached.explain())

marked = gk.eager(through_the_function)
cached = run(gk.graphed(summing(marked)))
assert cached.stats.checked_replays >= 3, cached.explain()
run(gk.graphed(summing(marked), buckets={"axes": "n", "n": [8, 16]}))

asks = gk.graphed(lambda x: x * distributed.get_world_size() + distributed.get_rank())
for _ in range(4):
    asks(ones)
assert asks.stats.checked_replays == 2, asks.explain()


def use_the_default_stream():
    """Gloo's threads do this whenever they free a buffer, and end the process if it fails."""
    assert not driver.cuStreamIsCapturing(0)[0]


beside_gloo = gk.graphed(
    lambda x: (x * 2, use_the_default_stream()), ignore=[use_the_default_stream], strict=True
)
for _ in range(3):
    beside_gloo(ones)
assert beside_gloo.stats.checked_replays == 1

# DistributedDataParallel stays outside the graphs, and the modules inside it replay.
layers = [each for _ in range(4) for each in (nn.Linear(4, 4), nn.Tanh())]
model = gk.graphed(nn.parallel.DistributedDataParallel(nn.Sequential(*layers).cuda()))
counts = []
for length in LENGTHS * 2:
    before = group._get_sequence_number_for_group()
    model(torch.ones(length, 4, device="cuda")).sum().backward()
    counts.append(group._get_sequence_number_for_group() - before)
assert set(counts[2:]) == {1} and model.stats.checked_replays, (counts, model.explain())

distributed.destroy_process_group()
print("in step")
