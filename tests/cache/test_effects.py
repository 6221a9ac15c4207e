"""A call has its effects on the host exactly once: stored by a replay, or else made by an eager run."""

import collections
import ctypes
import dataclasses
import hashlib
import io
import itertools
import logging
import random
import threading
import time
import types
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest
from cuda.core import Device
from kernels import Vector, add, enqueue
from support import against_eager, filled, first, line_of, replays, until_replayed

import cuda_graphkit as gk

calls = 0


def plus_one(buffer, stream):
    out = Device().allocate(buffer.size, stream=stream)
    enqueue("scale", stream, out, buffer, np.float32(1), np.int32(16))
    enqueue("add", stream, out, np.float32(1), np.int32(16))
    return out


def counter():
    state = types.SimpleNamespace(count=0)

    def draw():
        state.count += 1
        return state.count

    return draw


def global_counter():
    globals()["calls"] = 0

    def draw():
        global calls
        calls += 1
        return calls

    return draw


def growing_list():
    history = []
    return lambda: history.append(None) or len(history)


def drawing(source, draw=next):
    return lambda: draw(source)


def seeded(module, draw):
    module.seed(0)
    return lambda: draw()


SOURCES = {
    "counter": counter,
    "global counter": global_counter,
    "growing list": growing_list,
    "count": lambda: drawing(itertools.count()),
    "cycle": lambda: drawing(itertools.cycle([1, 2, 3])),
    "list iterator": lambda: drawing(iter(list(range(99)))),
    "generator": lambda: drawing(each for each in range(99)),
    "zip": lambda: drawing(zip(range(99), range(99), strict=True), lambda each: next(each)[0]),
    "map": lambda: drawing(map(abs, range(99))),
    "deque": lambda: drawing(collections.deque(range(99)), collections.deque.popleft),
    "text buffer": lambda: drawing(io.StringIO("1234567890" * 9), lambda each: int(each.read(1))),
    "host array": lambda: drawing(np.zeros(1), lambda each: np.add(each, 1, out=each)[0]),
    "random": lambda: seeded(random, random.random),
    "own Random": lambda: drawing(random.Random(0), lambda each: each.randrange(99)),
    "numpy": lambda: seeded(np.random, np.random.rand),
    "numpy Generator": lambda: drawing(np.random.default_rng(0), lambda each: each.random()),
}


@pytest.mark.parametrize("check", ["arguments", "graph"])
@pytest.mark.parametrize("synchronises", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_state_that_moves_on(stream, source, synchronises, check):
    def program(wrap):
        draw, x = SOURCES[source](), Vector([0])

        @wrap
        def step():
            add(x, draw(), stream)
            if synchronises:
                stream.sync()

        return [step() or x.read() for _ in range(12)], draw()

    cached, warned = against_eager(program, stream=stream, check=check)
    assert replays(cached) == 0 and (warned or check == "graph")


@pytest.mark.parametrize("module", [random, np.random])
def test_reseeding_inside(stream, module):
    def program(wrap):
        x = Vector([0])
        step = wrap(lambda: (module.seed(3), add(x, 1, stream)))
        return [(step(), module.random()) for _ in range(8)], x.read()

    against_eager(program, stream=stream)


@pytest.mark.parametrize("is_kept", [False, True])
def test_an_object_of_the_standard_library_that_hides_its_state(stream, is_kept):
    def program(wrap):
        x, checksum = Vector([0]), hashlib.sha256()
        step = wrap(lambda: add(x, (checksum if is_kept else hashlib.sha256()).digest()[0], stream))
        for _ in range(2):
            for _ in range(4):
                step()
            checksum.update(b"more")
        return x.read()

    cached, _ = against_eager(program, stream=stream)
    assert bool(replays(cached)) != is_kept


def test_an_operator_that_a_class_gains(stream):
    def program(wrap):
        class Amounts(list):
            pass

        x, amounts = Vector([0]), Amounts([1])
        step = wrap(lambda: add(x, amounts[0], stream))
        for _ in range(2):
            for _ in range(4):
                step()
            Amounts.__getitem__ = lambda self, index: 100
        return x.read()

    cached, _ = against_eager(program, stream=stream)
    assert replays(cached) == 4


class Meter:
    def __init__(self):
        self.count, self.gain = 0, 1

    def update(self):
        self.count += 1
        self.time = time.time()


@pytest.mark.parametrize("whole", [False, True])
def test_ignored_state_does_not_stop_a_replay(stream, whole):
    meter, x = Meter(), Vector([0])

    def step():
        meter.update() if whole else setattr(meter, "count", meter.count + 1)
        add(x, meter.gain, stream)

    cached = gk.graphed(step, stream=stream, ignore=[meter if whole else (meter, "count")])
    for _ in range(6):
        cached()
    assert (x.read(), replays(cached)) == ([6], 4)
    meter.gain = 10
    cached()
    assert x.read() == [7 if whole else 16]


@pytest.mark.parametrize("bad", ["count", 3, [None]])
def test_ignore_refuses_what_cannot_be_state(bad):
    with pytest.raises(TypeError, match="ignore takes objects"):
        gk.GraphCache(ignore=bad)


@pytest.mark.parametrize("options", [{}, {"check": "graph"}, {"audit": 2}])
@pytest.mark.parametrize("synchronises", [False, True])
def test_a_stored_array_is_computed_once_and_never_overwritten(stream, options, synchronises):
    def program(wrap):
        state, kept = types.SimpleNamespace(u=filled(stream, 0)), []

        @wrap
        def step():
            state.u = plus_one(state.u, stream)
            if synchronises:
                stream.sync()

        for _ in range(8):
            step()
            kept.append(state.u)
        return [first(each) for each in kept]

    cached, _ = against_eager(program, stream=stream, **options)
    assert cached.stats.eager == (8 if synchronises else 1)


def test_a_strict_cache_raises_with_the_state_as_it_was(stream):
    state = types.SimpleNamespace(u=filled(stream, 0), names=[])

    @gk.graphed(stream=stream, strict=True)
    def step():
        state.names.append("step")
        state.u = plus_one(state.u, stream)
        stream.sync()
        state.names.pop()

    step()
    before = state.u
    with pytest.raises(gk.CaptureError):
        step()
    assert state.u is before and first(before) == 1 and state.names == []


def test_a_failed_capture_takes_back_ignored_changes_too(stream):
    meter, x = Meter(), Vector([0])
    cached = gk.graphed(
        lambda: (meter.update(), add(x, 1, stream), stream.sync()), stream=stream, ignore=[meter]
    )
    with pytest.warns(gk.EagerFallbackWarning):
        for _ in range(8):
            cached()
    assert (meter.count, x.read()) == (8, [8])


def test_swapped_buffers_replay(stream):
    def program(wrap):
        pair = [Vector([0]), Vector([100])]

        @wrap
        def step():
            add(pair[0], 1, stream)
            pair.reverse()

        return [step() or [each.read() for each in pair] for _ in range(12)]

    assert replays(against_eager(program, stream=stream)[0]) >= 6


def test_a_generation_does_not_skip_an_effect(stream):
    pair = [Vector([0]), Vector([100])]
    cached = gk.graphed(lambda: (add(pair[0], 1, stream), pair.reverse()), stream=stream)
    for _ in range(10):
        cached(generation=1)
    assert [each.read() for each in pair] == [[5], [105]]


def test_results_are_rebuilt_exactly_and_anew(stream):
    @dataclasses.dataclass(frozen=True)
    class Output:
        value: object

        def __post_init__(self):
            object.__setattr__(self, "next", plus_one(self.value, stream))

    def step(batch):
        shared = collections.defaultdict(list, value=[Output(plus_one(batch["x"], stream))])
        return batch, shared, shared

    cached, batch = gk.graphed(step, stream=stream), {"x": filled(stream, 1)}
    until_replayed(cached, lambda: cached(batch))
    cached(batch)[1]["value"].clear()
    same, shared, again = cached(batch)
    (output,) = shared["value"]
    assert same is batch and again is shared and shared.default_factory is list
    assert (type(output), first(output.value), first(output.next)) == (Output, 2, 3)


@pytest.mark.parametrize("options", [{}, {"strict": True}, {"check": "graph"}])
def test_a_users_error_that_mentions_cuda_is_the_users(stream, options):
    trigger, x = types.SimpleNamespace(is_set=False), Vector([0])

    @gk.graphed(stream=stream, ignore=[trigger], **options)
    def step():
        add(x, 1, stream)
        if trigger.is_set:
            raise RuntimeError("expected a cuda tensor")

    step()
    trigger.is_set = True
    with pytest.raises(RuntimeError, match=r"^expected a cuda tensor$"):
        step()
    assert (x.read(), step.stats.failures) == ([2], 0)


def test_a_function_that_cannot_be_captured_stops_being_tried(stream):
    x = Vector([0] * 1000)
    cached = gk.graphed(lambda part: (add(part, 1, stream), stream.sync()), stream=stream)
    with pytest.warns(gk.EagerFallbackWarning) as caught:
        for index in range(3000):
            cached(x[index // 3 : index // 3 + 1])
    assert len(caught) == 1 and cached.stats.failures < 30 and x.read() == [3] * 1000


def test_a_refusal_names_the_line_the_state_and_the_remedy(stream):
    class Trainer:
        steps = 0

        def step(self, x):
            add(x, 1, stream)
            self.steps += 1

    cached, x = gk.graphed(Trainer().step, stream=stream), Vector([0])
    with pytest.warns(gk.EagerFallbackWarning) as caught:
        for _ in range(1000):
            cached(x)
    (message,) = [str(each.message) for each in caught]
    assert line_of(Trainer.step, "+= 1") in message and "self.steps" in message and "`ignore=`" in message
    assert cached.explain().startswith(f"runs eagerly: {line_of(Trainer.step, '+= 1')}")


def test_explain_gives_the_path_that_a_user_would_write(stream):
    model = types.SimpleNamespace(layers=[{"options": types.SimpleNamespace(gain=2)}])
    x = Vector([0])
    cached = gk.graphed(lambda model: add(x, model.layers[0]["options"].gain, stream), stream=stream)
    until_replayed(cached, lambda: cached(model))
    model.layers[0]["options"].gain = 3
    cached(model)
    assert cached.explain() == "model.layers[0]['options'].gain changed from 2 to 3"


def a_pointer():
    pointer = ctypes.pointer(value := ctypes.c_float(1))
    return lambda: pointer[0], partial(setattr, value, "value", 5)


def an_element():
    element = ElementTree.fromstring("<amount>1</amount>")
    return lambda: int(element.text), partial(setattr, element, "text", "5")


def a_loggers_level():
    (parent := logging.getLogger("levels")).setLevel(logging.DEBUG)
    return parent.getChild("child").getEffectiveLevel, partial(parent.setLevel, logging.ERROR)


@pytest.mark.parametrize("state", [a_pointer, an_element, a_loggers_level])
def test_state_behind_the_standard_librarys_objects(stream, state):
    def program(wrap):
        x, (read, change) = Vector([0]), state()
        step = wrap(lambda: add(x, read(), stream))
        return [((change if call == 4 else step)(), x.read()) for call in range(9)]

    cached, _ = against_eager(program, stream=stream)
    assert replays(cached) == 4


def test_state_that_is_kept_by_thread(device, stream):
    x, amounts = Vector([0]), {threading.get_ident(): 1}
    step = gk.graphed(lambda: add(x, amounts.get(threading.get_ident(), 100), stream), stream=stream)

    def work():
        device.set_current()
        for _ in range(4):
            step()

    work()
    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert (x.read(), replays(step)) == ([404], 4)
    assert step.explain() == "another thread made the call"
