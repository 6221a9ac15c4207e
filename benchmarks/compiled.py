"""A checked hit with one copied result, beside torch.compile's graph mode on the same function."""

import itertools

import torch
from timing import burst, interleaved, report

import cuda_graphkit as gk

TABLE = "Host time beside torch.compile"


def layer(x: torch.Tensor, up: torch.Tensor, down: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch.relu(x @ up + bias) @ down + x


torch.set_grad_enabled(False)
args = [torch.randn(64, 64, device="cuda") for _ in range(4)]
for tensor in args:  # spares torch.compile its copies of the inputs
    torch._dynamo.mark_static_address(tensor)
functions = {
    "cached": gk.graphed(layer),
    "borrowed": gk.graphed(layer, outputs="borrow"),
    "torch.compile": torch.compile(layer, mode="reduce-overhead"),
    "eager": layer,
}
found = interleaved({name: burst("f(*args)", {"f": f, "args": args}) for name, f in functions.items()}, 500)
assert torch.equal(functions["cached"](*args), layer(*args))
peer = '`torch.compile(mode="reduce-overhead")`', found["torch.compile"]
report(TABLE, "checked hit, one copied result", found["cached"], "us", peer, "<= 0.2")
report(TABLE, "checked hit, one borrowed result", found["borrowed"], "us", peer)


def same_layer(x: torch.Tensor, up: torch.Tensor, down: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Other code, or torch.compile would reuse what it made for static inputs, and record each address."""
    return x + torch.relu(bias + x @ up) @ down


# Made beforehand, so that neither side is charged for them. No call gets the addresses of the one before.
fresh = itertools.cycle([[torch.randn(64, 64, device="cuda") for _ in range(4)] for _ in range(1000)])
cached = gk.graphed(same_layer)
functions = {"cached": cached, "torch.compile": torch.compile(same_layer, mode="reduce-overhead")}
cases = {name: burst("f(*next(fresh))", {"f": f, "fresh": fresh}) for name, f in functions.items()}
found, args = interleaved(cases, 500), next(fresh)
assert torch.equal(cached(*args), same_layer(*args)) and cached.stats.checked_replays > 7000
assert found["torch.compile"].median < 4 * peer[1].median, "torch.compile is not replaying"
peer = peer[0], found["torch.compile"]
report(TABLE, "4 fresh tensors in, one new tensor out", found["cached"], "us", peer, "<= 0.15")
