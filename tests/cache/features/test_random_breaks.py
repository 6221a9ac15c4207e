"""Random programs with marked functions anywhere in them, against eager."""

import types
import warnings

import numpy as np
from cuda.core import Device
from hypothesis import given
from hypothesis import strategies as st
from kernels import enqueue
from support import filled, replays, values_of, window_on

import cuda_graphkit as gk

SLOT = st.integers(0, 3)
WORK = st.sampled_from(["bump", "negate", "view", "store", "load"])
MARKED = st.sampled_from(["read", "keep", "write", "replace", "echo", "peek", "fail", "skip", "count"])
PROGRAMS = st.lists(st.tuples(st.one_of(WORK, MARKED), SLOT, SLOT), min_size=1, max_size=8)
CALLS = 12
FALLIBLE = ["cuGraphLaunch", "cuStreamEndCapture", "cuGraphExecKernelNodeSetParams", "cuGraphUpload"]


class Stopped(Exception):
    pass


class World:
    """The marked methods keep their own state, in `log` and `countdown`. Only `count` changes other state."""

    def __init__(self, stream, countdown):
        self.stream, self.log, self.countdown = stream, [], countdown
        self.state = types.SimpleNamespace(stored=filled(stream, 7), count=0)

    def step(self, program, x, y):
        arrays, stream = [x, y, x, self.negated(y)], self.stream
        statements = iter(program)
        for name, target, source in statements:
            if name == "skip":
                for _ in range(self.choose(arrays[source])):
                    next(statements, None)
            elif name == "count":
                self.count(arrays[source])
                enqueue("add", stream, arrays[target], np.float32(self.state.count), np.int32(4))
            elif name == "bump":
                enqueue(
                    "add", stream, arrays[target], np.float32(source + 1), np.int32(arrays[target].size // 4)
                )
            elif name == "negate":
                arrays[target] = self.negated(arrays[source])
            elif name == "view":
                arrays[target] = window_on(arrays[source], 0, 8)
            elif name == "store":
                self.state.stored = self.negated(arrays[source])
            elif name == "load":
                arrays[target] = self.state.stored
            elif name in ("replace", "echo"):
                arrays[target] = self.makes(name, arrays[source])
            else:
                self.takes(name, arrays[source])
        return arrays

    def negated(self, x):
        out = Device().allocate(x.size, stream=self.stream)
        enqueue("negate", self.stream, out, x, np.int32(x.size // 4))
        return out

    @gk.eager
    def choose(self, x):
        self.log.append(values_of(x))
        return int(values_of(x)[0] + len(self.log)) % 7 // 3

    @gk.eager
    def count(self, x):
        self.state.count += values_of(x)[0] == 5

    @gk.eager
    def makes(self, name, x):
        return x if name == "echo" else filled(self.stream, values_of(x)[0] + len(self.log), x.size // 4)

    @gk.eager
    def takes(self, name, x):
        self.log.append(x if name == "keep" else values_of(self.state.stored if name == "peek" else x))
        if name == "write":
            enqueue("add", self.stream, x, np.float32(len(self.log)), np.int32(4))
        self.countdown -= name == "fail"
        if name == "fail" and not self.countdown:
            raise Stopped(len(self.log))


def observed(wrap, stream, program, moves, countdown):
    world, kept = World(stream, countdown), []
    step, inputs = wrap(world.step), [filled(stream, value) for value in range(CALLS + 1)]
    for index in range(CALLS):
        try:
            kept += step(program, inputs[index * moves], inputs[-1])
        except Stopped as error:
            kept.append(error.args)
        kept.append(world.state.stored)
    seen = [*kept, *inputs, *world.log]
    return [each if isinstance(each, list | tuple) else values_of(each) for each in seen], step


def test_random_programs(device):
    stream, replayed = device.create_stream(), []

    @given(PROGRAMS, st.booleans(), st.integers(1, 12), st.sampled_from([0, 3]))
    def check(program, moves, countdown, audit):
        args = stream, tuple(program), moves, countdown
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", gk.EagerFallbackWarning)
            found, cached = observed(gk.graphed(stream=stream, audit=audit), *args)
        assert found == observed(lambda function: function, *args)[0]
        replayed.append(replays(cached))

    check()
    assert sum(replayed) > 4 * len(replayed)


def test_a_driver_failure_leaves_every_call_whole(fake, device):
    stream = device.create_stream()

    @given(st.integers(1, 4), st.integers(0, 6), st.sampled_from(FALLIBLE), st.integers(0, 4))
    def check(stops, when, name, skip):
        calls, x = [], filled(stream, 0)
        count = gk.eager(lambda: calls.append(None))

        @gk.graphed(stream=stream)
        def step(x):
            for _ in range(stops):
                enqueue("add", stream, x, np.float32(1), np.int32(16))
                count()

        for index in range(8):
            before = len(calls)
            if index == when:
                fake.fail(name, skip=skip)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", gk.EagerFallbackWarning)
                step(x)
            assert len(calls) - before == stops
            fake.stop_failing()
            assert values_of(x)[0] == len(calls)

    check()
