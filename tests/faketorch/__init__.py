"""Real PyTorch over the simulated driver, which `.ci/with-torch` sets up.

The allocator, streams, generators, autograd and capture are PyTorch's own. Copies and fills take place, but
kernels compute nothing, so a test compares lists of launches where on a GPU it would compare values.
"""

import os

VERSION = os.environ.get("FAKETORCH_VERSION")
IS_ACTIVE = VERSION is not None
