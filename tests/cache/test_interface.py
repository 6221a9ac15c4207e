"""The cache's options, methods and explanations."""

import copy
import pickle
import types

import pytest
from kernels import Vector, add, scale, total
from support import (
    replays,
    until_replayed,
    vectors,
)

import cuda_graphkit as gk


@pytest.mark.parametrize(
    "options",
    [
        {"max_entries": 0},
        {"max_entries": 1.5},
        {"check": "all"},
        {"outputs": "view"},
        {"audit": -1},
        {"copy_inputs": [0]},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        gk.GraphCache(**options)


def test_bad_calls(stream):
    cache = gk.GraphCache()
    for attempt in (
        lambda: cache.run("k"),
        lambda: cache.run("k", 5),
        lambda: cache.run([], print),
        lambda: cache.run("k", print, stream="default"),
        lambda: gk.graphed(5),
        lambda: gk.graphed(lambda generation: None),
        lambda: gk.graphed(lambda x: None, copy_inputs="y")(1),
    ):
        with pytest.raises(TypeError):
            attempt()


def test_explain(stream):
    cached, out, x = gk.graphed(total), Vector([0]), Vector([1] * 96)
    assert "no call" in cached.explain()
    until_replayed(cached, lambda: cached(out, x[:64], stream=stream))
    cached(out, x[:96], stream=stream)
    assert cached.explain() == "x.shape changed from (64,) to (96,)"


def test_invalidate_and_clear(stream):
    cache, (out, x) = gk.GraphCache(), vectors()
    for key in "aabb":
        cache.run(key, scale, out, x, 2, generation=1, stream=stream)
    cache.invalidate("a")
    cache.invalidate("never seen")
    cache.run("a", scale, out, x, 5, generation=1, stream=stream)
    assert (out.read(), cache.stats.entries) == ([15] * 16, 1)
    cache.clear()
    cache.run("b", scale, out, x, 6, generation=1, stream=stream)
    assert (out.read(), cache.stats.entries) == ([18] * 16, 0)


def test_a_forgotten_key_is_cached_again(stream):
    cached, x = gk.graphed(add, stream=stream), Vector([0])
    for _ in range(2):
        assert len(until_replayed(cached, lambda: cached(x, 1))) == 3
        cached.clear()
    assert x.read() == [6]


def test_the_environment_switch(stream, monkeypatch):
    monkeypatch.setenv("CUDA_GRAPHKIT_DISABLE", "1")
    cached, x = gk.graphed(add, stream=stream), Vector([0])
    for _ in range(4):
        cached(x, 1, generation=1)
    assert (x.read(), cached.stats.eager, cached.stats.captures) == ([4], 4, 0)
    assert "CUDA_GRAPHKIT_DISABLE" in cached.explain()


def test_a_decorated_method(stream):
    class Counter:
        def __init__(self, amount):
            self.x, self.amount = Vector([0]), amount

        @gk.graphed(stream=stream)
        def step(self, stream):
            """Count."""
            add(self.x, self.amount, stream)

    one, ten = Counter(1), Counter(10)
    for _ in range(3):
        one.step()
        ten.step()
    one.amount = 100
    one.step()
    assert (one.x.read(), ten.x.read(), replays(Counter.step)) == ([103], [30], 2)
    assert one.step.__doc__ == "Count."


def test_the_guards_can_be_listed_with_their_sources(stream):
    class Model:
        def __init__(self):
            self.x, self.options, self.unused = Vector([0]), {"gains": [2.5]}, 1

        def step(self, times):
            add(self.x, self.options["gains"][0] * times, stream)

    cached = gk.graphed(Model().step, stream=stream)
    until_replayed(cached, lambda: cached(3))
    (guards,) = cached.guards()
    lines = [str(each) for each in guards]
    assert {"ARGUMENTS times: 3", "SEQUENCE_ITEMS self.options['gains'][0]: 2.5"} <= set(lines)
    assert ("ARRAY_MATCH", "self.x") in [each[:2] for each in guards]
    assert not any("unused" in each for each in lines)


def test_explain_gives_the_path_that_a_user_would_write(stream):
    model = types.SimpleNamespace(layers=[{"options": types.SimpleNamespace(gain=2)}])
    x = Vector([0])
    cached = gk.graphed(lambda model: add(x, model.layers[0]["options"].gain, stream), stream=stream)
    until_replayed(cached, lambda: cached(model))
    model.layers[0]["options"].gain = 3
    cached(model)
    assert cached.explain() == "model.layers[0]['options'].gain changed from 2 to 3"


@gk.graphed(max_entries=3)
def decorated(x, stream):
    add(x, 1, stream)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)
@pytest.mark.parametrize("make", [lambda: decorated, lambda: gk.graphed(plain)])
def test_a_graphed_function_can_be_copied_and_pickled(stream, make, duplicate):
    x, twin = Vector([0]), duplicate(make())
    calls = len(until_replayed(twin, lambda: twin(x, stream=stream)))
    assert x.read() == [calls]
    twin.clear()


def plain(x, stream):
    add(x, 1, stream)
