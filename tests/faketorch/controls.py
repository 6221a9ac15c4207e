"""What a test can observe and choose on simulated PyTorch: the launches, and the results of reads."""

import contextlib
import ctypes
import tempfile
from typing import NamedTuple

import numpy as np

RUNTIME = ctypes.CDLL(None)  # which .ci/with-torch has preloaded
_chosen_reads = [()]


class Launch(NamedTuple):
    """One of PyTorch's kernels under its mangled name, or a "memcpy" or a "memset"."""

    name: str
    shape: tuple[int, ...]  # the grid and the block; for a copy or a fill, its bytes and then ones
    buffers: tuple[int, ...]  # the driver's IDs of the allocations that the arguments point into, in order


@contextlib.contextmanager
def launches():
    """Yield a list that, after the block, holds all that ran in it, whether directly or in a graph."""
    found = []
    with tempfile.NamedTemporaryFile("r") as log:
        RUNTIME.fake_log_to(log.name.encode())
        try:
            yield found
        finally:
            RUNTIME.fake_log_to(None)
        for name, *fields in map(str.split, log):
            numbers = tuple(map(int, fields))
            found.append(Launch(name, numbers[:6], numbers[6:]))


def _choose(values):
    RUNTIME.fake_clear_answers()
    for value in values:
        data = np.asarray(value, np.float32 if type(value) is float else None).tobytes()
        RUNTIME.fake_add_answer(data, ctypes.c_size_t(len(data)))


@contextlib.contextmanager
def reads(*values):
    """Make each copy from the device to the host return the next of `values`, and the last from then on.

    A value is a NumPy array or scalar, or else a bool, an int (int64) or a float (float32). It is repeated to
    fill the copy. With no values, a read returns what the memory holds, which is garbage after a kernel.
    """
    _chosen_reads.append(values)
    _choose(values)
    try:
        yield
    finally:
        _chosen_reads.pop()
        _choose(_chosen_reads[-1])
