"""The capture/replay cache. A cached call does what the eager call would have done.

A CUDA graph freezes one run of a function: its kernels, their arguments and the addresses of its arrays.
Replaying it for a later call is right only if that call would have launched the same work. Comparing the
arguments is not enough, because real code also reads attributes, globals and library settings, and assigns
to Python objects. So the cache finds out what a call reads, checks that before each replay, and repeats the
call's assignments afterwards. docs/cache.md has the contract.

These are the concepts, and the folders that hold them:

Trace (trace/)
    What one run showed: the code that ran, the names that it mentions, and whatever it did that a replay
    could not repeat. Such a finding is a *refusal*, and keeps the call eager.
Snapshot (state/)
    The objects that the traced code can reach, with the values that they held before the call.
Guards (guards/)
    A snapshot, compiled to a flat list of checks. They also collect the *operands*: the objects of the
    present call that the program needs.
Effects (trace/effects.py)
    The assignments that the call made, found by comparing the snapshot afterwards.
Static inputs (capture/)
    Fixed buffers that the graph reads in place of arrays whose addresses change. A replay copies into them.
Program (replay/)
    The steps of a replay: copy in, launch, copy out, build the result and store the effects. Each graph is a
    *segment*. Between two segments there is a *break*: a read to the host, or a marked function.
Entry (table/)
    One cached call: its guards, its program and its resources. A *key* names a function, and can have many.
Pool (memory/)
    The memory of graphs' temporaries. It is freed only after their last launch has finished.
Policy (policy/)
    When to warm up, capture, evict or give up. It affects speed and memory, and never a result.
Adapter (cuda_graphkit.interop)
    All that is known about one array library.

A call goes one of four ways. _dispatch.pyx has the first two, and miss.py the others.

1. Its generation is nonzero and matches the one that is bound to an entry. That entry replays unchecked.
2. An entry's guards hold, and it replays.
3. Nothing matches. The call runs eagerly under a trace, which is its *warm-up*. That leaves a *candidate*:
   guards for the state that it met, and perhaps a refusal.
4. A candidate's guards hold. The call is captured, its effects are undone, and the new entry replays.
   If the capture fails, the call runs eagerly on the state that it came with.

A replay can find at a break that the call goes another way than its entry. branch.py finishes such a call.

Whichever way it goes, a call has its effects exactly once. That file and everything in features/ can be
skipped on a first reading.
"""

from cuda_graphkit.cache._dispatch import Graphed
from cuda_graphkit.cache.api import CacheStats, GraphCache, graphed, next_generation
from cuda_graphkit.cache.marked import eager

__all__ = ["CacheStats", "GraphCache", "Graphed", "eager", "graphed", "next_generation"]
