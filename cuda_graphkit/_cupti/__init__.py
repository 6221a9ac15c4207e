"""CUPTI, loaded only on demand: once loaded, it can slow every later launch."""
