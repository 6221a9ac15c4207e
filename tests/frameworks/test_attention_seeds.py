"""What a tape does about attention's seeds. Tensors on the meta device stand in for a capture's."""

from contextlib import ExitStack

import pytest
from support import gpu_library

torch = gpu_library("torch")
from torch.utils.checkpoint import CheckpointError, checkpoint  # noqa: E402

from cuda_graphkit.interop.base import Uncacheable  # noqa: E402
from cuda_graphkit.interop.pytorch.autograd.saved import SavedTensors  # noqa: E402
from cuda_graphkit.interop.pytorch.autograd.seeds import UNUSED_SEEDS_CHANGE_DEVICE, AttentionSeeds  # noqa: E402


def query():
    return torch.empty(1, 2, 8, 8, device="meta", requires_grad=True)


def attend(x, dropout=0.5):
    return torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, None, True, dropout)[0]


def recorded(function):
    """Run `function` as a tape would, and mark the seeds of its last node. Returns its result and those."""
    saved, seeds = SavedTensors(), AttentionSeeds()
    with ExitStack() as stack:
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(saved.pack, saved.unpack))
        seeds.record(stack)
        result = function()
    seeds.mark([result.grad_fn], saved.in_order)
    return result, [each for each in saved.in_order if each.is_seed]


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_the_seed_and_offset_are_found_and_read_only_for_dropout(dropout):
    _, seeds = recorded(lambda: attend(query(), dropout))
    count = 2 if dropout or UNUSED_SEEDS_CHANGE_DEVICE else 0
    assert [(each.dtype, each.is_read_on_host) for each in seeds] == [(torch.int64, dropout > 0)] * count


def test_seeds_under_other_hooks_are_refused_if_they_would_be_read():
    def under_hooks(dropout):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: [tensor], lambda held: held[0]):
            return attend(query(), dropout)

    assert recorded(lambda: under_hooks(0.0))[1] == []
    with pytest.raises(Uncacheable, match="seed of an attention's dropout"):
        recorded(lambda: under_hooks(0.5))


class Keeps(torch.autograd.Function):
    @staticmethod
    def forward(context, x, saved, attribute):
        context.save_for_backward(*saved)
        context.attribute = attribute
        return x * 1

    @staticmethod
    def backward(context, gradient):
        assert context.saved_tensors
        return gradient, None, None


def pair(device, dtype=torch.int64):
    return [torch.zeros((), dtype=dtype, device=device) for _ in range(2)]


def mark_custom_function(to_save, attribute):
    recorded(lambda: Keeps.apply(query(), to_save, attribute))


def test_a_custom_function_with_seeds_on_the_device_is_refused():
    mark_custom_function(pair("cpu"), pair("meta", torch.float32))
    for to_save, attribute in (pair("meta"), None), ([], pair("meta")):
        with pytest.raises(Uncacheable):
            mark_custom_function(to_save, attribute)


def checkpointed(dtype, then=attend, **options):
    """Its first run saves two scalars on the device, and its second saves them on the host."""
    devices, x = ["cpu", "meta"], query()

    def body(x):
        return then(Keeps.apply(x, pair(devices.pop(), dtype), None))

    return recorded(lambda: checkpoint(body, x, use_reentrant=False, **options))[0], x


@pytest.mark.parametrize("options", [{}, {"determinism_check": "none"}, {"debug": True}])
def test_a_checkpoint_may_make_its_seeds_again_on_the_host(options):
    result, x = checkpointed(torch.int64, **options)
    result.sum().backward()
    assert x.grad.shape == x.shape


def test_so_may_one_whose_attention_is_in_a_custom_function():
    result, x = checkpointed(torch.int64, then=lambda x: x)
    result.sum().backward()
    assert x.grad.shape == x.shape


def test_a_checkpoint_still_checks_its_other_tensors():
    result, _ = checkpointed(torch.float32)
    with pytest.raises(CheckpointError):
        result.sum().backward()
