"""``overlap=True``: lets a graph's independent kernels run side by side, if that proves to be faster.

A capture of one stream gives a serial graph, in which each node waits for the one before it. Removing the
edges that no memory access calls for gives an overlapped graph. That one costs more to launch and needs more
memory, so it has to win a trial:

1. The call is captured as usual. The serial graph shows which kernels eager launches, and their memory.
2. Its first replay captures the call again with a log of its operators, and rewrites the edges (rewrite.py,
   with the graph algorithms in dependencies.py and lanes.py).
3. The following calls alternate between the two graphs, and are timed. Each call runs once (trial.py).
4. The overlapped graph replaces the serial one, or is dropped (state.py).
"""
