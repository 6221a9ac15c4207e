"""Reruns one execution of a graph without the program that made it."""

from cuda_graphkit.repro._recorder import record
from cuda_graphkit.repro.plan import Plan

__all__ = ["Plan", "record"]
