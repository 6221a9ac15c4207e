"""Decides when to warm up, capture and evict. Nothing here affects what a call returns."""
