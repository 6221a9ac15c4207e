"""Audits, which find a false promise.

Line 9 of the contract: `ignore=` and a nonzero generation are your promises, and are not checked. `audit=`
tests them.
"""

import struct
import types

import pytest
from kernels import Vector, add, scale
from support import host_callback, replays, until_replayed, vectors

import cuda_graphkit as gk


def test_audit_names_the_node_and_argument_of_an_ignored_counter(stream):
    def step(x, deep, stream):
        add(x, 0, stream)
        add(x, deep.state["inner"][0].factor, stream)

    x, deep = Vector([0]), types.SimpleNamespace(state={"inner": [types.SimpleNamespace(factor=0)]})
    cached = gk.graphed(step, audit=2, stream=stream, ignore=[deep])
    for _ in range(8):
        cached(x, deep)
    assert (cached.stats.audits, replays(cached)) == (3, 6)
    deep.state["inner"][0].factor = 1
    cached(x, deep)
    with pytest.raises(
        gk.AuditError, match=rf"node 1 \(add\): argument 1 .* {struct.unpack('I', struct.pack('f', 1))[0]:#x}"
    ):
        cached(x, deep)
    cached(x, deep)
    assert x.read() == [1]


def test_audit_catches_a_false_generation(stream):
    cached, (out, x) = gk.graphed(scale, audit=1, stream=stream), vectors()
    for _ in range(4):
        cached(out, x, 2, generation=9)
    assert cached.stats.bypassed_replays == cached.stats.audits == 2
    with pytest.raises(gk.AuditError, match=r"(?s)argument 2.*factor changed from 2 to 3"):
        cached(out, x, 3, generation=9)


def test_audit_says_what_it_could_not_compare(stream):
    def step(x, stream):
        add(x, 1, stream)
        host_callback(stream)

    cached, x = gk.graphed(step, audit=1, stream=stream), Vector([0])
    until_replayed(cached, lambda: cached(x))
    assert "could not look inside nodes of type host" in cached.explain()
