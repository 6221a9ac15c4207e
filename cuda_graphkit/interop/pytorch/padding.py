"""Pads tensors to a bucket's shape, cuts results back, and compares them and their gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cuda_graphkit.interop.padding import Padding, corner

VERSION_AFTER_PADDING = 1


def _widened(tensor: Any) -> Any:
    """Return the values in at least single precision, for which every operator exists."""
    return tensor.detach() if tensor.element_size() >= 4 else tensor.detach().float()


class TensorPadding(Padding):
    """Pads, cuts and compares tensors. Gradients flow through the padding and the cutting."""

    def padded(self, array: Any, shape: tuple[int, ...], value: Any) -> Any:
        result = array.new_full(shape, value)
        result[corner(array.shape)] = array
        return result

    def copy_back(self, array: Any, padded: Any) -> None:
        if 0 not in array.stride():
            # Most calls write nothing, so this copy bypasses autograd's version counter.
            with torch.inference_mode():
                array.data.copy_(padded[corner(array.shape)])
        if not (padded.is_inference() or array.is_inference()) and padded._version > VERSION_AFTER_PADDING:
            torch._C._increment_version([array])

    def cut(self, array: Any, shape: tuple[int, ...]) -> Any:
        return array[corner(shape)].contiguous() if array.is_contiguous() else array[corner(shape)]

    def repeated(self, array: Any, shape: tuple[int, ...]) -> Any:
        for axis, size in enumerate(shape):
            array = array.index_select(axis, torch.arange(size, device=array.device) % array.shape[axis])
        return array

    def copy(self, array: Any) -> Any:
        return array.detach().clone()

    def deviation(self, wanted: Any, found: Any) -> tuple[float, float]:
        found = found.to(wanted.device)
        if not (wanted.is_floating_point() or wanted.is_complex()):
            return float(not torch.equal(wanted, found)), 0.0
        epsilon, wanted, found = torch.finfo(wanted.dtype).eps, _widened(wanted), _widened(found)
        are_alike = (wanted == found) | (wanted.isnan() & found.isnan())
        return float((wanted - found).abs().masked_fill(are_alike, 0).max()), epsilon

    def largest(self, array: Any) -> float:
        return float(_widened(array).abs().nan_to_num(0, 0).max()) if array.numel() else 0.0

    def needs_backward(self, array: Any) -> bool:
        return array.grad_fn is not None

    def gradients(self, results: Sequence[Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
        inputs = {path: each for path, each in inputs.items() if torch.is_tensor(each) and each.requires_grad}
        retained = [(each, each.grad) for each in inputs.values() if each.retains_grad]
        # Uneven weights, since the gradient of a plain sum vanishes behind a normalisation.
        weights = [
            torch.arange(each.numel(), device=each.device).cos().to(each.dtype).view(each.shape)
            for each in results
        ]
        try:
            found = torch.autograd.grad(results, [*inputs.values()], weights, True, allow_unused=True)
        except RuntimeError as error:
            if "second time" not in str(error):
                raise
            return {}  # the function has run the backward pass itself, and `.grad` is among its effects
        finally:
            for each, gradient in retained:
                each.grad = gradient
        return {path: each.to_dense() for path, each in zip(inputs, found, strict=True) if each is not None}
