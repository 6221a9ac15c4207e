"""Chooses between the GPU and the simulated driver. As a script, it succeeds if there is a GPU."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
BUILT = ROOT / "build" / "fakecuda"
KINDS = ("graphs", "executables", "events", "allocations", "captures")


def has_gpu():
    probe = "import ctypes; raise SystemExit(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


class SimulatedDriver:
    """Loading it first makes every later dlopen of these two names find it, in child processes too."""

    def __init__(self):
        os.environ.setdefault("FAKECUDA_VERSION", "13030")
        os.environ["LD_LIBRARY_PATH"] = f"{BUILT}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
        # CUPTI is looked for in site-packages unless it is loaded already.
        os.environ["LD_PRELOAD"] = f"{os.environ.get('LD_PRELOAD', '')} {BUILT}/cupti/libcupti.so.13".strip()
        self.library = ctypes.CDLL(BUILT / "libcuda.so.1")
        self.cupti = ctypes.CDLL(BUILT / "cupti" / "libcupti.so.13")
        self.library.fake_fail.restype = self.library.fake_uses_priorities.restype = ctypes.c_bool

    def live(self):
        return {kind: self.library.fake_live(index) for index, kind in enumerate(KINDS)}

    def misuses(self):
        return self.library.fake_misuses()

    def fail(self, name="", *, skip=0, code=2):
        self.library.fake_fail(name.encode(), ctypes.c_long(skip), code)

    def stop_failing(self):
        """Return whether the failure has happened."""
        return not self.library.fake_fail(b"", ctypes.c_long(0), 0)

    def set_busy(self, busy):
        self.library.fake_set_busy(busy)

    def run_latest_first(self, is_on):
        self.library.fake_run_latest_first(is_on)

    def uses_priorities(self, executable):
        return self.library.fake_uses_priorities(ctypes.c_void_p(int(executable.handle)))

    def set_node_type(self, node, code):
        self.library.fake_set_node_type(ctypes.c_void_p(int(node.handle)), code)


if __name__ == "__main__":
    sys.exit(not has_gpu())
