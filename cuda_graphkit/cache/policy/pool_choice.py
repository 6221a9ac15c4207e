"""Chooses the memory pool for a capture, and closes a pool that the capture has made unfit to share."""

from __future__ import annotations

import itertools
import logging

from cuda_graphkit.cache.capture.capture import Capture
from cuda_graphkit.cache.memory.pools import Pool, shared_pool
from cuda_graphkit.cache.options import Options
from cuda_graphkit.cache.replay._stream_lock import StreamLock
from cuda_graphkit.cache.table.history import History
from cuda_graphkit.cache.trace.trace import Trace

log = logging.getLogger("cuda_graphkit")

# Arrays that outlive one capture may be a library's set-up. After this many, the key gets pools of its own.
MOST_SURVIVALS = 2


def choose_pool(lock: StreamLock, options: Options, history: History, trace: Trace) -> Pool:
    if options.outputs == "borrow" or history.survivals >= MOST_SURVIVALS:
        return Pool()
    if trace.taped is not None:  # Other functions run between its forward and its backward pass.
        return shared_pool((lock, "autograd", history.serial))
    # A cache with a bound of its own must not be charged for another's large blocks.
    owner = None if options.max_bytes is None else id(options)
    if not trace.has_marked_calls:
        return shared_pool((lock, owner))
    # Other graphs may run during an eager step, and those with such steps of their own need yet another pool.
    pools = (shared_pool((lock, owner, "breaks", depth)) for depth in itertools.count())
    return next(pool for pool in pools if not pool.replay_lock.locked())


def review_pool(capture: Capture, history: History) -> None:
    """Close the pool if the capture left arrays in it or made it wasteful. The capture is then unusable."""
    resources, pool = capture.resources, capture.resources.pool
    try:
        has_survivors = capture.has_survivors()
    except Exception:  # The call has had its effect, so it must not fail.
        log.warning("could not tell whether a capture's arrays live on", exc_info=True)
        has_survivors = True
    if has_survivors:  # A temporary lives on, in ignored state or as the result of a graph that ran once.
        history.survivals += 1
        pool.close("its graph was evicted, because an array outlived a capture in the same pool", resources)
    if reserves := pool.wanted_reserves(resources):
        history.reserves = reserves
        pool.close("its graph was evicted, so that its pool could start again with one large block")
