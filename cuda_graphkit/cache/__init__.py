"""The capture/replay cache. A cached call does what the eager call would have done.

A *variant* is a memoised call. Its *guards* list all the state that the call could have read, and its
*program* launches the graph, builds the result and stores the call's *effects* on Python objects. Given
equal guards, the work and the effects are the same each time.

1. A nonzero generation that is bound to a variant runs its program, and nothing is inspected.
2. Otherwise a variant whose guards hold runs its program.
3. A call that nothing matches runs eagerly while it is watched. This *warm-up* leaves a *candidate*: the
   guards on the state that it met, and a *refusal* if a replay could not stand in for it.
4. A call that matches a candidate is captured. The capture's changes on the host are undone, and the new
   program makes them again, so the first launch is like any other. If the capture fails, the call runs
   eagerly on the state that it came with.

Whichever way it goes, a call has its effects exactly once. Hashes and policy choose what to try, and no
result rests on them. docs/architecture.md lists the layers.
"""

from cuda_graphkit.cache._dispatch import Graphed
from cuda_graphkit.cache.api import CacheStats, GraphCache, graphed, next_generation
from cuda_graphkit.cache.marked import eager

__all__ = ["CacheStats", "GraphCache", "Graphed", "eager", "graphed", "next_generation"]
