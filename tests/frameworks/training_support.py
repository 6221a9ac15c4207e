"""Holds a program that trains against its eager self."""

import contextlib
import warnings

import faketorch
import torch
from faketorch.controls import reads
from faketorch.oracle import launches_like_eager
from torch import nn
from torch.utils.checkpoint import set_checkpoint_early_stop

import cuda_graphkit as gk

STEPS = range(7)


def randn(*shape, **options):
    return torch.randn(*shape, device="cuda", **options)


def answering(*values):
    """Choose what reads return on simulated PyTorch. On a GPU, the inputs have to lead to these values."""
    return reads(*values) if faketorch.IS_ACTIVE else contextlib.nullcontext()


def mlp(dropout=0.2):
    layers = (
        nn.Linear(8, 16),
        nn.BatchNorm1d(16),
        nn.ReLU(inplace=True),
        nn.Dropout(dropout),
        nn.Linear(16, 8),
    )
    return nn.Sequential(*layers).cuda()


def loop(model, loss_of, steps=STEPS):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in steps:
        optimizer.zero_grad()
        loss = loss_of(step)
        loss.backward()
        yield loss, model
        optimizer.step()


def noted(*values):
    """Copies of tensors as they are now. A module stands for its gradients and buffers."""
    found = []
    for value in values:
        if isinstance(value, nn.Module):
            found += noted(*(each.grad for each in value.parameters()), *value.buffers())
        else:
            found.append(value.detach().clone() if isinstance(value, torch.Tensor) else value)
    return found


def like_eager(program, is_exact=True, **options):
    """`program(wrap)` yields what it sees. Returns the wrappers that it made, and the warnings."""
    if faketorch.IS_ACTIVE:
        # An eager checkpoint would leave out its last kernels when it runs again, and a graph cannot.
        with set_checkpoint_early_stop(False):
            return launches_like_eager(program, **options)
    made = []

    def wrap(function):
        made.append(gk.graphed(function, **options))
        return made[-1]

    def seen(wrap):
        torch.manual_seed(0)
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            return [noted(*each) for each in program(wrap)]

    wanted = seen(lambda function: function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gk.EagerFallbackWarning)
        found = seen(wrap)
    texts = [str(each.message) for each in caught if each.category is gk.EagerFallbackWarning]
    assert len(found) == len(wanted) > 0
    for step, (mine, eager) in enumerate(zip(found, wanted, strict=True)):
        assert [each is None for each in mine] == [each is None for each in eager], f"step {step}"
        tolerance = {"rtol": 0, "atol": 0} if is_exact else {"rtol": 1e-4, "atol": 1e-5}
        torch.testing.assert_close(
            mine, eager, **tolerance, msg=lambda text, step=step: f"step {step}: {text}"
        )
    return made, texts


def trains_replayed(program, at_least=2, **options):
    """Also checks that nothing fell back, and that forward and backward passes replayed."""
    made, texts = like_eager(program, **options)
    assert texts == []
    for cached in made:
        backward = sum(each.stats.checked_replays for each in cached.cache._misses.child_caches.caches)
        assert min(backward, cached.stats.checked_replays - backward) >= at_least, (
            cached.stats,
            cached.explain(),
        )
    return made[-1]
