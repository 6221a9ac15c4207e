"""When to watch, capture and evict. Nothing here decides what a call returns."""
