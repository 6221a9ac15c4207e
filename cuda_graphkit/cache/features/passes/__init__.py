"""Rewrites a captured graph for ``fuse=True`` and ``overlap=True``, and keeps the result if it is faster.

Each option is a *pass* over a graph whose operators have been logged (logged_graph.py). The passes themselves
are in features/fusion and features/overlap. A rewritten graph can need more memory, and is not always faster,
so it has to win a trial:

1. The call is captured as usual. This *plain* graph shows which kernels eager launches, and their memory.
2. Its first replay captures the call again with a log of its operators, and applies the passes
   (logged_capture.py). If a pass has to wait for a compiler, a later replay does that again.
3. The following calls alternate between the two graphs, and are timed. Each call runs once (trial.py).
4. The rewritten graph replaces the plain one, or is dropped (state.py).
"""
