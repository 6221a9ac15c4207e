"""The adapter for CuPy."""

from cuda_graphkit.interop.cupy.adapter import Adapter

__all__ = ["Adapter"]
