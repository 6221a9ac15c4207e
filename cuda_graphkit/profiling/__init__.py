"""Joins profilers' records with graph nodes and labels. Only recording needs a GPU."""

from cuda_graphkit.profiling._blocks import Profile, profile, save_graphs

__all__ = ["Profile", "profile", "save_graphs"]
