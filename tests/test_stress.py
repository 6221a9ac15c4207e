"""Long mixed runs, and processes that end badly. STRESS_CALLS=1000000 gives the full length."""

import copy
import os
import random
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import driver
from cuda.core import Device
from kernels import Vector, add, checked, enqueue
from support import replays, run_python, settle, window_on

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


@gk.eager
def checked_add(x, amount, stream):
    add(x, amount, stream)
    stream.sync()


def with_a_break(x, amount, stream):
    add(x, 1, stream)
    checked_add(x, amount, stream)
    add(x, -1, stream)


def through_a_new_buffer(x, amount, buffer, stream):
    enqueue("scale", stream, buffer, x.address, np.float32(1), np.int32(1))
    enqueue("add", stream, buffer, np.float32(amount), np.int32(1))
    enqueue("scale", stream, x.address, buffer, np.float32(1), np.int32(1))


class Training:
    """A graphed model and its eager twin, on a stream of their own. Without PyTorch and a GPU, nothing."""

    def __init__(self):
        self.torch = (
            None if "FAKECUDA_VERSION" in os.environ or not find_spec("torch") else import_module("torch")
        )
        if torch := self.torch:
            self.stream = torch.cuda.Stream()
            model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).cuda()
            self.models = copy.deepcopy(model), gk.graphed(model)
            self.batches = torch.randn(64, 4, 8, device="cuda")
            torch.cuda.synchronize()
            self.run(4)  # libraries set themselves up with waits that would break other threads' captures

    def run(self, steps):
        for model in self.models if self.torch else ():
            with self.torch.cuda.stream(self.stream):
                optimizer = self.torch.optim.SGD(model.parameters(), 0.01)
                for step in range(steps):
                    optimizer.zero_grad()
                    (model(self.batches[step % 64]) - 1).square().mean().backward()
                    optimizer.step()

    def check(self):
        if self.torch:
            self.stream.synchronize()
            assert all(map(self.torch.equal, *(each.parameters() for each in self.models)))
            assert replays(self.models[1])


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_mixed_calls_from_eight_threads(device):
    calls = int(os.environ.get("STRESS_CALLS", 40_000)) // THREADS // ROUNDS
    cache, used = gk.GraphCache(max_entries=12), []
    workers = [(Vector([0]), device.create_stream(), random.Random(seed)) for seed in range(THREADS)]

    def work(x, stream, chooser):
        Device().set_current()
        total, left, room = 0, calls, Device().allocate(2048, stream=stream)
        for _ in range(3):  # among the churn below, timing decides whether its capture is ever tried
            cache.run("fails", uncapturable, x, 0, stream=stream)
        while left:
            (function,) = chooser.choices(
                (add, with_scratch, through_a_new_buffer, with_a_break, uncapturable), (10, 10, 4, 2, 1)
            )
            amount, key = chooser.randrange(-3, 4), chooser.randrange(4)
            moves = function is through_a_new_buffer
            promise = 0 if moves else chooser.choice((0, hash((x.address, function, str(amount))) % 2**64))
            for _ in range(min(chooser.choice((3, 3, 400) if function is not uncapturable else (3,)), left)):
                new = [window_on(room, 4 * chooser.randrange(60))] if moves else []
                cache.run(key, function, x, amount, *new, generation=promise, stream=stream)
                total, left = total + amount, left - 1
        return total

    expected, training, start = [0] * THREADS, Training(), time.monotonic()
    with ThreadPoolExecutor(THREADS) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore", gk.EagerFallbackWarning)
        for _ in range(ROUNDS):
            totals = pool.map(work, *zip(*workers, strict=True))
            training.run(calls // 200)
            expected = [sum(pair) for pair in zip(expected, totals, strict=True)]
            training.check()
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
