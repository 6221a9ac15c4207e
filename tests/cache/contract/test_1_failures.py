"""Failures of the driver and of adapters.

Line 1 of the contract: A graphed call returns what the eager call would, bit for bit, and leaves the same
device memory and Python objects. Otherwise it runs eagerly, and says why.
"""

import warnings

import pytest
from kernels import Vector, add
from support import (
    bump,
    filled,
    first,
    settle,
)

import cuda_graphkit as gk
from cuda_graphkit.interop import core


def test_each_driver_call_fails_in_turn(fake, device, stream):
    def step(x, amount, stream):
        scratch = device.allocate(64, stream=stream)
        scratch.close(stream)
        add(x, amount, stream)

    x, skip, has_failed = Vector([0]), 0, True
    before = fake.live()
    while has_failed:
        x.write([0])
        cached, expected = gk.graphed(step, stream=stream, max_entries=1, audit=2), 0
        fake.fail(skip=skip)
        for amount in (1, 1, 1, 1, 10, 10, 10):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", gk.EagerFallbackWarning)
                try:
                    cached(x, amount)
                    expected += amount
                except Exception as error:
                    assert type(error).__module__.startswith("cuda.core"), (skip, error)
        del cached
        has_failed, skip = fake.stop_failing(), skip + 1
        settle()
        assert (x.read(), fake.live()) == ([expected], before), skip
    assert skip > 50


@pytest.mark.filterwarnings("ignore::cuda_graphkit.errors.EagerFallbackWarning")
@pytest.mark.parametrize("skip", range(3))
@pytest.mark.parametrize(
    "name", ["cuMemAlloc", "cuMemcpyAsync", "cuGraphExecKernelNodeSetParams", "cuGraphLaunch"]
)
def test_a_driver_failure_with_static_inputs(fake, stream, name, skip):
    cached, inputs = gk.graphed(bump, stream=stream), [filled(stream, value) for value in range(8)]
    fake.fail(name, skip=skip)
    for x in inputs:
        cached(x)
    fake.stop_failing()
    assert list(map(first, inputs)) == list(range(1, 9))


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (core.Adapter, "settings"),
        (core.Adapter, "scope"),
        (core.Adapter, "storage_of"),
        (core.Adapter, "blank"),
        (core.Adapter, "is_noteworthy"),
        (core.CoreScope, "redirect"),
        (core.CoreScope, "end"),
        (core.CoreScope, "regions"),
        (core.CoreScope, "secure"),
        (core.CoreScope, "preparation"),
    ],
)
def test_a_failure_in_an_adapter_becomes_a_warning(stream, monkeypatch, owner, method):
    def fail(*args):
        raise AttributeError("no longer there")

    monkeypatch.setattr(owner, method, fail)
    x = Vector([0])
    cached = gk.graphed(lambda: (add(x, 1, stream), filled(stream, 1)), stream=stream)
    with pytest.warns(gk.EagerFallbackWarning, match="AttributeError: no longer there"):
        for _ in range(6):
            cached()
    assert x.read() == [6]
