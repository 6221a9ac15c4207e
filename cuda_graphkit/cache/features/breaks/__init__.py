"""Graph breaks: calls of functions that are marked with `gk.eager`, which really run between two segments."""
