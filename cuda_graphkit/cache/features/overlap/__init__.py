"""``overlap=True``: lets a graph's independent kernels run side by side.

A capture of one stream gives a serial graph, in which each node waits for the one before it. This pass (see
features/passes) removes the edges that no memory access calls for. rewrite.py does that, with the graph
algorithms in dependencies.py and lanes.py.
"""
