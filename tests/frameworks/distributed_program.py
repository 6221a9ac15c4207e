"""Run by torchrun, with all ranks on one GPU."""

import contextlib
import functools
import sys

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from training_support import like_eager, randn, trains_replayed


def block():
    return nn.Sequential(
        nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.2), nn.Linear(16, 8)
    ).cuda()


def data_parallel(wrap, **options):
    model = nn.parallel.DistributedDataParallel(wrap(block()), **options)
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(distributed.get_rank())
    for step in range(16):
        with contextlib.nullcontext() if step % 2 else model.no_sync():
            model(randn(4, 8)).square().sum().backward()
        yield (model,)
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()


def sharded(wrap):
    model = nn.Sequential(*(wrap(block()) for _ in range(3)))
    for each in (*model, model):
        fully_shard(each)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(16):
        optimizer.zero_grad()
        (loss := model(randn(4, 8)).square().sum()).backward()
        yield loss, *(each.grad.full_tensor() for each in model.parameters())
        optimizer.step()


distributed.init_process_group(sys.argv[1])
torch.cuda.set_device(0)
for options in ({}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}):
    trains_replayed(functools.partial(data_parallel, **options), at_least=8)
if sys.argv[1] == "nccl":
    made, texts = like_eager(sharded)
    assert all(each.stats.checked_replays or "runs eagerly" in each.explain() for each in made)
    print(texts[:1])
print("equal to eager")
distributed.destroy_process_group()
