"""``fuse=True``: replaces each run of element-wise kernels with one, whose results have eager's bits.

A kernel in a graph costs over a microsecond however little it does, and most of a model's kernels do little.
A compiler would fuse them too, but it rounds differently. Here each operator's result is rounded as eager
rounds it, even if it is never stored.

The call is captured with eager's own kernels and a log of its operators (features/passes). So all arrays have
eager's layouts and aliasing, and fusion only edits the graph:

1. Each formula is compared with the installed library, once (checks.py).
2. Each run of operators is cut into the longest groups that one kernel can compute (groups.py).
3. Each group gets the source of a kernel (source.py, with the arithmetic of indexing.py).
4. NVRTC compiles it in another thread, or it is found on disk (compiler.py).
5. One node of the group is given that kernel, and the others are removed (rewrite.py).
"""
