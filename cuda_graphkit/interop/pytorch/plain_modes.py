"""Shields the few operators that we run ourselves from the modes that the user's code has entered."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def plain_modes() -> Iterator[None]:
    """Turn off function overrides, gradients and autocast for the block."""
    with torch._C.DisableTorchFunction(), torch.no_grad(), torch.autocast("cuda", enabled=False):
        yield
