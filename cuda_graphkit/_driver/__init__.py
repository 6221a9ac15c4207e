"""The CUDA driver: a function table for Cython, and checked calls for cold Python paths."""
