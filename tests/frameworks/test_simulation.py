"""The simulation of PyTorch itself, and that its oracle notices each kind of fault."""

import numpy as np
import pytest
from support import gpu_library

torch = gpu_library("torch")
from faketorch.controls import launches, reads  # noqa: E402
from faketorch.oracle import a_buffer_for_each_tensor, assert_same_steps, run_steps  # noqa: E402

pytestmark = pytest.mark.simulated


def steps_of(function):
    torch.manual_seed(0)
    with a_buffer_for_each_tensor():
        return run_steps(function(torch.ones(4, device="cuda")) for _ in range(2))


def test_a_graph_of_pytorchs_own_launches_what_was_captured():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with launches() as eager:
        x.sin().cos()
    with torch.cuda.graph(graph):
        x.sin().cos()
    with launches() as replayed:
        graph.replay()
    assert "sin_kernel" in eager[0].name and "cos_kernel" in eager[1].name
    assert [each[:2] for each in replayed] == [each[:2] for each in eager]


def test_reads_return_what_was_chosen():
    x = torch.tensor([1.0, 2.0]).cuda()
    with reads(1.5, True, np.int64([3, 4]), 7):
        assert (x.sum().item(), bool(x.all()), x.long().tolist()) == (1.5, True, [3, 4])
        assert x.long().tolist() == x.long().tolist() == [7, 7]
        with reads():
            assert x.tolist() == [1.0, 2.0]


@pytest.mark.parametrize(
    ("eager", "other", "complaint"),
    [
        (lambda x: x.sin().cos(), lambda x: x.sin(), "only eager launched:\n  1 x .*cos_kernel"),
        (lambda x: x.sin(), lambda x: x.sin().sin(), "program launched:\n  1 x .*sin_kernel"),
        (lambda x: x.new_empty(1 << 16).sin(), lambda x: x.sin(), "only eager launched:\n  1 x .*sin_kernel"),
        (lambda x: x.sin().cos(), lambda x: x.cos().sin(), "depends on:\n  1 x .*cos_kernel"),
        (lambda x: x.sin().clone().cos(), lambda x: x.cos().clone().sin(), "depends on:\n  1 x .*cos_kernel"),
        (lambda x: (x.sin(), x.cos_()), lambda x: (x.cos_(), x.sin()), "depends on:\n  1 x .*cos_kernel"),
        (torch.rand_like, lambda x: (torch.rand_like(x), torch.manual_seed(0)), "the generators are at"),
    ],
)
def test_the_oracle_notices(eager, other, complaint):
    with pytest.raises(AssertionError, match=complaint):
        assert_same_steps(steps_of(eager), steps_of(other))


def test_the_oracle_allows_independent_launches_in_any_order():
    def interleaved(x):
        first, second = x.sin(), x.sin()
        return second.exp(), first.cos()

    assert_same_steps(steps_of(lambda x: (x.sin().cos(), x.sin().exp())), steps_of(interleaved))
