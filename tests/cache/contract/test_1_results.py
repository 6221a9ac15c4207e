"""The results of replays.

Line 1 of the contract: A graphed call returns what the eager call would, bit for bit, and leaves the same
device memory and Python objects. Otherwise it runs eagerly, and says why.
"""

import collections
import dataclasses

import numpy as np
import pytest
from cuda.bindings import driver
from kernels import Vector, add, checked, enqueue
from support import (
    filled,
    first,
    negated_square,
    plus_one,
    replays,
    until_replayed,
    vectors,
)

import cuda_graphkit as gk

Pair = collections.namedtuple("Pair", "first second")


def test_eager_then_capture_then_replay_each_exactly_once(stream):
    x, cached = Vector([0]), gk.graphed(add)
    for count, expected in enumerate([(1, 0, 0), (1, 1, 0), (1, 1, 1), (1, 1, 2)], 1):
        cached(x, 1, stream=stream)
        assert x.read() == [count]
        assert (cached.stats.eager, cached.stats.captures, cached.stats.checked_replays) == expected


def test_results_are_rebuilt_exactly_and_anew(stream):
    @dataclasses.dataclass(frozen=True)
    class Output:
        value: object

        def __post_init__(self):
            object.__setattr__(self, "next", plus_one(self.value, stream))

    def step(batch):
        shared = collections.defaultdict(list, value=[Output(plus_one(batch["x"], stream))])
        return batch, shared, shared, Pair(shared["value"][0].value, batch["x"]), [3, None, "text"]

    cached, batch = gk.graphed(step, stream=stream), {"x": filled(stream, 1)}
    until_replayed(cached, lambda: cached(batch))
    cached(batch)[1]["value"].clear()
    cached(batch)[4].clear()
    same, shared, again, pair, constants = cached(batch)
    (output,) = shared["value"]
    assert same is batch and again is shared and shared.default_factory is list
    assert (type(output), first(output.value), first(output.next)) == (Output, 2, 3)
    assert pair.first is output.value and pair.second is batch["x"] and constants == [3, None, "text"]


@pytest.mark.parametrize(
    ("outputs", "expected"), [("copy", [-1, -4, -9, -16]), ("borrow", [-1, -16, -16, -16])]
)
def test_results_after_later_calls(stream, outputs, expected):
    cached, x, results = gk.graphed(negated_square, stream=stream, outputs=outputs), filled(stream, 0), []
    for value in (1, 2, 3, 4):
        x.fill(np.float32(value).tobytes(), stream=stream)
        results.append(cached(x))
    assert replays(cached) == 2
    cached.clear()
    assert [first(each) for each in results] == expected


def test_a_result_that_cannot_be_rebuilt(stream):
    cached, x = gk.graphed(lambda x, stream: add(x, 1, stream) or iter([1]), stream=stream), Vector([0])
    with pytest.warns(gk.EagerFallbackWarning, match="returns a list_iterator"):
        assert [next(cached(x)) for _ in range(4)] == [1] * 4


def test_graph_memory_nodes(stream):
    def step(out, x, stream):
        scratch = int(checked(driver.cuMemAllocAsync(64, stream.handle)))
        enqueue("square", stream, scratch, x.address, np.int32(16))
        enqueue("negate", stream, out.address, scratch, np.int32(16))
        checked(driver.cuMemFreeAsync(scratch, stream.handle))

    cached, (out, x) = gk.graphed(step, stream=stream, audit=2), vectors()
    for value in range(8):
        x.write([value] * 16)
        cached(out, x)
        assert out.read()[0] == -value * value
    assert replays(cached) == 6
