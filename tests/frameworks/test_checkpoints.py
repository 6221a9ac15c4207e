"""What a graphed call saves for its backward pass, under checkpoints and other saved-tensor hooks."""

import threading
from contextlib import nullcontext
from functools import partial

import pytest
from support import gpu_library

torch = gpu_library("torch")
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts  # noqa: E402
from training_support import like_eager, loop, mlp, randn, trains_replayed  # noqa: E402

from cuda_graphkit.interop.pytorch.autograd import tape  # noqa: E402


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("where", ["inside", "around"])
def test_checkpoints(where, is_reentrant, dropout):
    def program(wrap):
        parts = nn.Sequential(mlp(dropout), mlp(dropout), nn.Linear(8, 8).cuda())
        first, second = (wrap(each) if where == "around" else each for each in parts[:2])

        def net(x):
            x = checkpoint(first, nn.functional.dropout(x, dropout), use_reentrant=is_reentrant)
            return parts[2](checkpoint(lambda x: second(x).tanh(), x, use_reentrant=is_reentrant))

        net = wrap(net) if where == "inside" else net
        yield from loop(parts, lambda _: sum(net(randn(4, 8, requires_grad=True)).sum() for _ in range(2)))
        yield (randn(2),)

    trains_replayed(program, is_exact=False)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("measures_offsets", [False, True])
def test_checkpoints_draw_their_masks_again(monkeypatch, measures_offsets, is_reentrant, is_nested):
    """With `measures_offsets`, every release uses the mechanism for 2.8 and 2.9."""
    if measures_offsets:
        monkeypatch.setattr(tape, "CAPTURES_RNG_STATE", False)

    def program(wrap):
        blocks = nn.ModuleList(mlp(0.3) for _ in range(3))
        inner = partial(checkpoint, use_reentrant=is_reentrant) if is_nested else lambda block, x: block(x)

        @wrap
        def net(x):
            for block in blocks:
                x = checkpoint(inner, block, nn.functional.dropout(x, 0.2), use_reentrant=is_reentrant)
            return nn.functional.dropout(x, 0.2)

        def loss_of(step):
            return (net(randn(4, 8, requires_grad=True)) * randn(8)).sum()

        yield from loop(blocks, loss_of)

    if is_nested and not tape.CAPTURES_RNG_STATE:
        assert "checkpoint inside another" in like_eager(program)[1][0]
    else:
        trains_replayed(program)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_that_has_a_parameter_in_its_closure(is_reentrant):
    def program(wrap):
        linear = nn.Linear(8, 8).cuda()

        @wrap
        def net(x, weight):
            bias = linear.bias
            return checkpoint(lambda x: (x @ weight + bias).tanh(), x, use_reentrant=is_reentrant)

        yield from loop(linear, lambda _: net(randn(4, 8, requires_grad=True), linear.weight).sum())

    trains_replayed(program)


def test_activations_that_are_kept_on_the_host():
    def program(wrap):
        model = wrap(mlp())

        def loss_of(step):
            with torch.autograd.graph.save_on_cpu():
                return model(randn(4, 8)).sum() + model(randn(4, 8)).square().sum()

        yield from loop(model, loss_of)

    trains_replayed(program)


def attention(dropout):
    """In float32 this is the memory-efficient kind, which saves its seed on the device only if captured."""
    return nn.TransformerEncoderLayer(16, 2, 32, dropout, batch_first=True).cuda()


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("saving", [nullcontext, torch.autograd.graph.save_on_cpu])
def test_attention_in_full_precision(saving, dropout):
    def program(wrap):
        model = wrap(attention(dropout))

        def loss_of(step):
            with saving():
                return sum((model(randn(2, 5, 16)) * randn(16)).sum() for _ in range(2))

        yield from loop(model, loss_of)

    trains_replayed(program, is_exact=False)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("where", ["inside", "around"])
def test_attention_in_a_checkpoint(where, is_reentrant, dropout):
    def program(wrap):
        layer = attention(dropout)
        inner = wrap(layer) if where == "around" else layer

        def net(x):
            return checkpoint(inner, x, use_reentrant=is_reentrant)

        net = wrap(net) if where == "inside" else net
        yield from loop(layer, lambda _: (net(randn(2, 5, 16, requires_grad=True)) * randn(16)).sum())

    trains_replayed(program, is_exact=False)


def test_a_selective_checkpoint_stays_eager():
    def program(wrap):
        model = mlp(0.0)
        contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        net = wrap(lambda x: checkpoint(model[0], x, use_reentrant=False, context_fn=contexts).tanh())
        yield from loop(model, lambda _: net(randn(4, 8)).sum())

    _, warnings = like_eager(program)
    assert any("selective checkpoint" in each for each in warnings)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_checkpointed_layers_of_a_model_that_has_fallen_back(dropout):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(attention(dropout) for _ in range(2))

        def forward(self, x):
            with threading.Lock():
                for layer in self.layers:
                    x = checkpoint(layer, x, use_reentrant=False)
            return x

    def program(wrap):
        model = wrap(Model())
        yield from loop(model, lambda _: (model(randn(2, 5, 16)) * randn(16)).sum(), range(12))

    (cached,), (warning,) = like_eager(program, is_exact=False)
    assert "uses a lock" in warning and cached.stats.checked_replays >= 4
