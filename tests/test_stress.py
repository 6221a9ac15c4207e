"""Long mixed runs, and processes that end badly. STRESS_CALLS=1000000 gives the full length."""

import os
import random
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import driver
from cuda.core import Device
from kernels import Vector, add, checked, enqueue
from support import replays, run_python, settle

import cuda_graphkit as gk

THREADS, ROUNDS = 8, 10
SET_UP = """
    import os, signal, cuda.core, cuda_graphkit as gk, kernels
    from cuda_graphkit.graph._stream import is_being_captured
    device = cuda.core.Device(); device.set_current()
    stream, x = device.create_stream(), kernels.Vector([0])
"""


def with_scratch(x, amount, stream):
    scratch = Device().allocate(1 << 16, stream=stream)
    enqueue("scale", stream, scratch, x.address, np.float32(1), np.int32(1))
    enqueue("add", stream, scratch, np.float32(amount), np.int32(1))
    enqueue("scale", stream, x.address, scratch, np.float32(1), np.int32(1))


def uncapturable(x, amount, stream):
    add(x, amount, stream)
    stream.sync()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_mixed_calls_from_eight_threads(device):
    calls = int(os.environ.get("STRESS_CALLS", 40_000)) // THREADS // ROUNDS
    cache, used = gk.GraphCache(max_entries=12), []
    workers = [(Vector([0]), device.create_stream(), random.Random(seed)) for seed in range(THREADS)]

    def work(x, stream, chooser):
        Device().set_current()
        total, left = 0, calls
        while left:
            (function,) = chooser.choices((add, with_scratch, uncapturable), (10, 10, 1))
            amount, key = chooser.randrange(-3, 4), chooser.randrange(4)
            promise = chooser.choice((0, hash((x.address, function, str(amount))) % 2**64))
            for _ in range(min(chooser.choice((3, 3, 400) if function is not uncapturable else (3,)), left)):
                cache.run(key, function, x, amount, generation=promise, stream=stream)
                total, left = total + amount, left - 1
        return total

    expected, start = [0] * THREADS, time.monotonic()
    with ThreadPoolExecutor(THREADS) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore", gk.EagerFallbackWarning)
        for _ in range(ROUNDS):
            expected = [
                sum(pair) for pair in zip(expected, pool.map(work, *zip(*workers, strict=True)), strict=True)
            ]
            assert [x.read() for x, _, _ in workers] == [[each] for each in expected]
            settle()
            used.append((resident_bytes(), cache.stats.bytes, checked(driver.cuMemGetInfo())[0]))
    print(cache.stats, used, time.monotonic() - start)
    assert replays(cache) > calls and cache.stats.evictions and cache.stats.failures
    assert used[-1][0] - used[ROUNDS // 2][0] < 16 << 20
    if "STRESS_CALLS" in os.environ:  # free memory says something only while nothing else uses the device
        assert used[ROUNDS // 2][2] - used[-1][2] <= 4 << 20


def test_ctrl_c_during_a_capture():
    code = """
    @gk.graphed(stream=stream)
    def step(stream):
        kernels.add(x, 1, stream)
        if is_being_captured(int(stream.handle)):
            os.kill(os.getpid(), signal.SIGINT)
            signal.pause()

    try:
        step(), step()
    finally:
        kernels.add(x, 10, stream)
        print(x.read())
    """
    done = run_python(code=SET_UP + code)
    assert done.stdout == "[11.0]\n" and done.stderr.endswith("KeyboardInterrupt\n")


@pytest.mark.parametrize(
    "use", ["step(x, 1, generation=1)", "step(x, 2)", "exe.launch(stream)", "gk.capture(stream).__enter__()"]
)
def test_a_forked_child_gets_a_clear_error(use):
    code = f"""
    step = gk.graphed(kernels.add, stream=stream)
    step(x, 1), step(x, 1, generation=1)
    with gk.capture(stream) as graph:
        pass
    exe = graph.instantiate()
    if os.fork() == 0:
        try:
            {use}
        except gk.CudaError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
    step(x, 1)
    print(x.read())
    """
    done = run_python(code=SET_UP + code)
    assert "forked child" in done.stdout and done.stdout.endswith("[3.0]\n"), done.stderr
