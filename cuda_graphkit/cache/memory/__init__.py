"""Owns the memory and other resources of cached graphs, and frees them after their last launch."""
