"""Pads tensors to a bucket's shape, and cuts results back."""

from __future__ import annotations

from typing import Any

import torch

from cuda_graphkit.interop.padding import Padding, corner

WRITES_OF_PADDING = 1


class TensorPadding(Padding):
    """Autograd follows all of it, so a call that needs gradients gets the right ones."""

    def padded(self, array: Any, shape: tuple[int, ...], value: Any) -> Any:
        result = array.new_full(shape, value)
        result[corner(array.shape)] = array
        return result

    def copy_back(self, array: Any, padded: Any) -> None:
        if 0 not in array.stride():
            # Most calls write nothing, and autograd must not hear of a write that changes nothing.
            with torch.inference_mode():
                array.data.copy_(padded[corner(array.shape)])
        if not (padded.is_inference() or array.is_inference()) and padded._version > WRITES_OF_PADDING:
            torch._C._increment_version([array])

    def cut(self, array: Any, shape: tuple[int, ...]) -> Any:
        return array[corner(shape)].contiguous() if array.is_contiguous() else array[corner(shape)]

    def repeated(self, array: Any, shape: tuple[int, ...]) -> Any:
        for axis, size in enumerate(shape):
            array = array.index_select(axis, torch.arange(size, device=array.device) % array.shape[axis])
        return array

    def deviation(self, wanted: Any, found: Any) -> tuple[float, float]:
        if not (wanted.is_floating_point() or wanted.is_complex()):
            return float(not torch.equal(wanted, found)), 0.0
        epsilon, wide = (
            torch.finfo(wanted.dtype).eps,
            torch.complex128 if wanted.is_complex() else torch.float64,
        )
        wanted, found = wanted.detach().to(wide), found.detach().to(wide)
        are_alike = (wanted == found) | (wanted.isnan() & found.isnan())
        gap = (wanted - found).abs().masked_fill(are_alike, 0).max()
        scale = wanted.abs().masked_fill(~wanted.isfinite(), 0).max()
        return float(gap) / (float(scale) or 1.0), epsilon
