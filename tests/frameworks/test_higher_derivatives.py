"""Gradients of gradients, and Jacobians, of a graphed call."""

from functools import partial

import pytest
from support import gpu_library

import cuda_graphkit as gk

torch = gpu_library("torch")
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from training_support import STEPS, like_eager, loop, randn  # noqa: E402


def test_a_gradient_penalty():
    def program(wrap):
        critic = wrap(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).cuda())

        def loss_of(_):
            loss, between = (
                (critic(randn(4, 8)) - critic(randn(4, 8))).mean(),
                randn(4, 8, requires_grad=True),
            )
            (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
            return loss + slope.square().mean()

        yield from loop(critic, loss_of)

    (cached,), texts = like_eager(program, is_exact=False)
    assert cached.stats.checked_replays >= 10 and "create_graph=True" in texts[0]


@pytest.mark.filterwarnings("ignore:.*create_graph")
@pytest.mark.gpu("values")
def test_a_second_derivative_of_a_replay():
    cube, x = gk.graphed(lambda x: x**3), torch.full((2,), 2.0, device="cuda", requires_grad=True)
    for _ in range(4):
        cube(x).sum().backward()
    assert cube.stats.checked_replays > 0
    for _ in range(4):
        (slope,) = torch.autograd.grad(cube(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        assert [slope.tolist(), curvature.tolist()] == [[12, 12], [12, 12]]
        assert torch.autograd.grad(curvature.sum(), x)[0].tolist() == [6, 6]


@pytest.mark.gpu("values")
@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.other_kernels("the call runs again to give a graph of its backward pass")
def test_a_gradient_penalty_that_begins_after_replays(is_checkpointed):
    def program(wrap):
        layers = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 1)).cuda()
        critic = wrap(partial(checkpoint, layers, use_reentrant=False) if is_checkpointed else layers)

        def loss_of(step):
            x = randn(4, 8, requires_grad=True)
            score, other = critic(x).square().sum(), critic(randn(4, 8, requires_grad=True)).sum()
            slopes = torch.autograd.grad(score, x, create_graph=True) if step >= 5 else ()
            return score + other + sum(each.square().sum() for each in slopes)

        yield from loop(layers, loss_of, range(8))

    (cached,), _ = like_eager(program, is_exact=False)
    assert cached.stats.checked_replays >= 10


@pytest.mark.other_kernels("a replayed backward pass also computes gradients that nobody asked for")
def test_jacobians():
    def program(wrap):
        net = wrap(nn.Sequential(nn.Linear(8, 3), nn.Tanh()).cuda())
        for _ in STEPS:
            x = randn(8)
            yield [torch.autograd.functional.jacobian(net, x, vectorize=each) for each in (False, True)]
            yield torch.func.jacrev(net)(x), torch.func.hessian(lambda x: net(x).sum())(x)

    like_eager(program, is_exact=False)
