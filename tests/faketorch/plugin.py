"""Lets tests that were written for a GPU run on simulated PyTorch. tests/conftest.py loads it.

Comparisons of device tensors keep what can be compared here, the shapes and types. A test that says nothing
without values is marked `gpu("values")`, and is skipped.
"""

import functools
import math

import pytest
import torch

from cuda_graphkit.cache.features import submodules
from cuda_graphkit.cache.policy import check_cost
from faketorch import oracle
from faketorch.controls import reads

torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)


def without_values(value):
    """Put zeros on the host in place of every device tensor in `value`."""

    def zeros_like(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor.is_cuda else tensor

    return torch.utils._pytree.tree_map_only(torch.Tensor, zeros_like, value)


def ignoring_values(compare):
    @functools.wraps(compare)
    def compare_the_rest(found, wanted, *args, **options):
        return compare(without_values(found), without_values(wanted), *args, **options)

    return compare_the_rest


@pytest.fixture(autouse=True)
def without_a_gpu(request, fake):
    if "torch" not in vars(request.module):
        yield
        return
    fake.run_latest_first(True)  # so that the oracle sees a missing edge
    # Reads return zeros unless the test chooses otherwise, so that no outcome depends on earlier tests.
    with pytest.MonkeyPatch.context() as patch, reads(0):
        for owner, name in (torch, "equal"), (torch, "allclose"), (torch.testing, "assert_close"):
            patch.setattr(owner, name, ignoring_values(getattr(owner, name)))
        # Where kernels take no time, the noise of the host would decide what is worth replaying.
        patch.setattr(check_cost, "NEGLIGIBLE_SECONDS", math.inf)
        patch.setattr(submodules, "MOST_SHARE_OF_EAGER_TIME", math.inf)
        if request.node.get_closest_marker("other_kernels"):
            patch.setattr(oracle, "difference", lambda *_: None)
        yield
