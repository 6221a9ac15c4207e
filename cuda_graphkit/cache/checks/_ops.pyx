"""The kinds of guard, and in _ops.pxd their records, which the check and its shortcuts both read."""
