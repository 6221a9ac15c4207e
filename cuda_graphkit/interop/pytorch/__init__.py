"""The adapter for PyTorch."""

from cuda_graphkit.interop.pytorch.adapter import Adapter

__all__ = ["Adapter"]
