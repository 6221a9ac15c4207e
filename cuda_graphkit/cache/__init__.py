"""The capture/replay cache."""

from cuda_graphkit.cache._cache import GraphCache
from cuda_graphkit.cache._graphed import graphed, next_generation

__all__ = ["GraphCache", "graphed", "next_generation"]
