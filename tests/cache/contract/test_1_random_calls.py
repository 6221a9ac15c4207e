"""Random sequences of calls, with driver failures between them, against eager execution.

Line 1 of the contract: A graphed call returns what the eager call would, bit for bit, and leaves the same
device memory and Python objects. Otherwise it runs eagerly, and says why.
"""

import warnings

import numpy as np
from conftest import SIMULATED
from cuda.core import Device
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from kernels import Vector, add, negate, scale
from support import replays

import cuda_graphkit as gk


def shifted(out, x, stream):
    negate(out, x, stream)
    add(out, 1, stream)


OPERATIONS = {
    negate: lambda x: -x,
    shifted: lambda x: 1 - x,
    (lambda out, x, stream: scale(out, x, 0.5, stream)): lambda x: x / 2,
}
FALLIBLE = (
    "cuStreamBeginCapture",
    "cuStreamEndCapture",
    "cuGraphInstantiateWithFlags",
    "cuGraphExecUpdate",
    "cuGraphLaunch",
    "cuGraphUpload",
    "cuEventCreate",
    "cuGraphGetNodes",
)
WORK = st.tuples(
    st.sampled_from(list(OPERATIONS)), st.integers(0, 1), st.integers(0, 1), st.sampled_from([2, 4])
)


class CacheAgainstEager(RuleBasedStateMachine):
    replays = 0

    @initialize(
        entries=st.integers(1, 3),
        check=st.sampled_from(["arguments", "graph"]),
        audit=st.sampled_from([0, 3]),
    )
    def start(self, entries, check, audit):
        self.cache, self.stream = gk.GraphCache(entries, check=check, audit=audit), Device().create_stream()
        self.expected = [np.arange(4, dtype=np.float32) + start for start in (1, 5)]
        self.buffers = [Vector(values) for values in self.expected]
        self.promises, self.epoch = {}, 0

    @rule(key=st.sampled_from("ab"), work=WORK, promise=st.integers(0, 2), times=st.integers(1, 4))
    def call(self, key, work, promise, times):
        promise = promise and promise + self.epoch
        # An honest caller: one generation always stands for the same work under its key.
        operation, target, source, size = self.promises.setdefault((key, promise), work) if promise else work
        for _ in range(times):
            out, x = self.buffers[target][:size], self.buffers[source][:size]
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", gk.EagerFallbackWarning)
                self.cache.run(key, operation, out, x, generation=promise, stream=self.stream)
            self.expected[target][:size] = OPERATIONS[operation](self.expected[source][:size])
            assert [each.read() for each in self.buffers] == [each.tolist() for each in self.expected]

    @rule(index=st.integers(0, 1), value=st.integers(1, 9))
    def replace_a_buffer(self, index, value):
        self.expected[index][:] = value
        self.buffers[index] = Vector(self.expected[index])
        self.epoch += 2

    @rule(key=st.sampled_from("ab"))
    def invalidate(self, key):
        self.cache.invalidate(key)

    @precondition(lambda self: SIMULATED)
    @rule(name=st.sampled_from(FALLIBLE), skip=st.integers(0, 2))
    def fail(self, name, skip):
        SIMULATED.fail(name, skip=skip)

    def teardown(self):
        if SIMULATED:
            SIMULATED.stop_failing()
        CacheAgainstEager.replays += replays(self.cache) if hasattr(self, "cache") else 0


def test_the_cache_against_eager_execution(device):
    run_state_machine_as_test(CacheAgainstEager)
    assert CacheAgainstEager.replays > 500
