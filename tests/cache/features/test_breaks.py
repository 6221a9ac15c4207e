"""Marked functions, which really run between the segments of a graph."""

import functools
import pickle
import threading
import types
from http import HTTPStatus

import numpy as np
import pytest
from cuda.core import Device
from kernels import enqueue
from support import against_eager, filled, first, line_of, replays, until_replayed, window_on

import cuda_graphkit as gk

CALLS = range(7)


def bump(x, stream, amount=1):
    enqueue("add", stream, x, np.float32(amount), np.int32(x.size // 4))


def negated(x, stream):
    out = Device().allocate(x.size, stream=stream)
    enqueue("negate", stream, out, x, np.int32(x.size // 4))
    return out


def replays_like_eager(program, least=4, **options):
    cached, texts = against_eager(program, **options)
    assert texts == [] and replays(cached) >= least, cached.explain()
    return cached


@gk.eager
def doubled(x):
    """Twice."""
    return 2 * x


def test_outside_a_cached_call_it_is_the_plain_function():
    class Meter:
        @gk.eager
        def read(self, extra=0):
            return self, extra

    meter = Meter()
    assert doubled(2) == 4 and meter.read(extra=1) == (meter, 1) and doubled.__doc__ == "Twice."
    assert (
        pickle.loads(pickle.dumps(doubled)) is doubled and pickle.loads(pickle.dumps(gk.eager(abs)))(-1) == 1
    )
    with pytest.raises(TypeError, match="takes a function"):
        gk.eager(3)


@pytest.mark.parametrize("options", [{}, {"audit": 2}, {"strict": True}, {"outputs": "borrow"}])
@pytest.mark.parametrize("moves", [False, True])
def test_it_waits_counts_prints_and_keeps_what_it_is_given(stream, capsys, moves, options):
    def program(wrap):
        seen, kept, meter = [], [], types.SimpleNamespace(calls=0)

        @gk.eager
        def note(x, *, temporary):
            meter.calls += 1
            kept.append(temporary)
            print(seen.append((first(x), first(temporary), meter.calls)))

        def step(x):
            bump(x, stream)
            note(x, temporary=(y := negated(x, stream)))
            bump(x, stream, 10)
            bump(y, stream, 100)
            return negated(y, stream)

        cached, inputs = wrap(step, stream=stream), [filled(stream, value) for value in CALLS]
        results = [first(cached(inputs[index * moves])) for index in CALLS]
        return seen, results, list(map(first, kept + inputs)), capsys.readouterr().out

    cached = replays_like_eager(program, **options)
    assert len(cached.documents()) == 2


def test_arrays_flow_on_and_come_back_as_themselves(stream):
    def program(wrap):
        made = []

        @gk.eager
        def solve(y):
            bump(y, stream, first(y))
            made.append(filled(stream, first(y) + len(made)))
            return {"new": (made[-1], 3), "same": y, "part": window_on(y, 8, 8)}

        def step(x):
            found = solve(y := negated(x, stream))
            bump(found["new"][0], stream, found["new"][1])
            bump(found["part"], stream)
            again = solve(found["same"])["new"][0]
            return found["new"][0], y, found["same"], negated(again, stream), found["part"]

        cached, seen = wrap(step, stream=stream), []
        for value in range(8):
            results = cached(filled(stream, value))
            seen.append((list(map(first, results)), results[0] is made[-2], results[1] is results[2]))
        return seen, list(map(first, made))

    replays_like_eager(program)


@pytest.mark.parametrize("stores", [False, True])
@pytest.mark.parametrize("period", [1, 2, 100])
def test_a_memo_that_is_filled_before_a_mark(stream, period, stores):
    def program(wrap):
        seen, state = [], types.SimpleNamespace(last=None)
        amount, note = functools.cache(lambda key: key + 1), gk.eager(lambda x: seen.append(first(x)))

        def step(x, key):
            bump(x, stream, amount(key))
            note(x)
            if stores:
                state.last = negated(x, stream)

        cached, x = wrap(step, stream=stream), filled(stream, 0)
        for index in range(16):
            cached(x, index % period)
        return seen, stores and first(state.last), amount.cache_info().currsize

    if period < 100:
        replays_like_eager(program)
    else:
        against_eager(program)


def test_marks_that_are_made_during_the_call(stream):
    def program(wrap):
        class Meter:
            def __init__(self):
                self.values = []

            def take(self, x):
                self.values.append(first(x))

        def step(x, meter):
            y = negated(x, stream)
            gk.eager(meter.take)(y)
            bump(y, stream)
            gk.eager(lambda extra=5: meter.values.append(first(y) + extra))()
            return y

        cached, meters = wrap(step, stream=stream), [Meter(), Meter()]
        results = [first(cached(filled(stream, value), meters[value % 2])) for value in range(9)]
        return results, [each.values for each in meters]

    replays_like_eager(program)


def test_finding_an_enumerations_member_reads_no_other_state(stream):
    def program(wrap):
        meter = types.SimpleNamespace(values=[])
        take = gk.eager(lambda meter, x: meter.values.append(first(x)))
        cached = wrap(lambda x, meter: (bump(x, stream, HTTPStatus(200)), take(meter, x))[1], stream=stream)
        for value in range(9):
            cached(filled(stream, value), meter)
        return meter.values

    replays_like_eager(program)


def test_a_host_value_that_is_only_passed_on_may_change(stream):
    def program(wrap):
        is_large = gk.eager(lambda x: first(x) > 4)

        def step(x):
            bump(x, stream)
            done = is_large(x)
            bump(x, stream, 0.25)
            return x, done

        cached, x = wrap(step, stream=stream), filled(stream, 0)
        return [(first(cached(x)[0]), cached(x)[1]) for _ in CALLS]

    replays_like_eager(program)


def test_a_host_value_that_always_changes_makes_the_call_eager(stream):
    def program(wrap):
        read = gk.eager(first)
        cached, x = wrap(lambda x: bump(x, stream, read(x)), stream=stream), filled(stream, 1)
        return [(cached(x), first(x)) for _ in CALLS]

    cached, (text,) = against_eager(program)
    assert "`first` returns a host value or a shape that keeps changing" in text and not cached.stats.captures


@pytest.mark.parametrize("change", [{"amount": 3}, {"count": 8}, {"scale": 5}])
def test_another_result_or_a_change_to_the_state_is_a_branch(stream, change):
    own, settings = {"amount": 2, "count": 16, "scale": 1}, types.SimpleNamespace(scale=1)

    @gk.eager
    def choose():
        settings.scale = own["scale"]
        return own["amount"], filled(stream, 1, own["count"])

    @gk.graphed(stream=stream)
    def step(x):
        bump(x, stream, 100)
        amount, fresh = choose()
        bump(fresh, stream)
        bump(x, stream, amount * settings.scale)

    x = filled(stream, 0)
    until_replayed(step, lambda: step(x))
    before = first(x)
    own.update(change)
    for count in range(1, 7):
        step(x)
        assert first(x) == before + count * (100 + own["amount"] * own["scale"])
    assert settings.scale == own["scale"] and len(until_replayed(step, lambda: step(x))) == 1


def test_a_solver_returns_early_when_it_has_converged(stream):
    def program(wrap):
        calls = []
        is_done = gk.eager(lambda x: calls.append(None) or first(x) % 5 == 0)

        def step(x):
            bump(x, stream)
            out = negated(x, stream)
            if is_done(x):
                return out, True
            bump(out, stream, 0.5)
            return out, False

        cached, x = wrap(step, stream=stream), filled(stream, 0)
        return [(first(out), done) for out, done in (cached(x) for _ in range(22))], first(x), len(calls)

    assert replays_like_eager(program, 17).stats.entries == 2


def test_it_sees_the_effects_so_far_and_its_exception_leaves_them(stream):
    class Block:
        def __init__(self, state):
            self.state = state

        def __enter__(self):
            self.state.depth = 1

        def __exit__(self, *exception):
            self.state.depth = 0

    def program(wrap):
        state, seen = types.SimpleNamespace(last=filled(stream, 0), depth=0), []

        @gk.eager
        def look():
            seen.append((first(state.last), state.depth))
            if len(seen) in (2, 6):
                raise KeyError(len(seen))

        def step(x):
            with Block(state):
                state.last = negated(x, stream)
                look()
            bump(state.last, stream)

        cached, outcomes = wrap(step, stream=stream), []
        for value in range(10):
            try:
                cached(filled(stream, value))
            except KeyError as error:
                outcomes.append((error.args, error.__context__))
            outcomes.append((first(state.last), state.depth))
        return seen, outcomes

    replays_like_eager(program)


def counts_for_the_rest(state, x, stream):
    gk.eager(lambda: setattr(state, "calls", state.calls + 1))()
    bump(x, stream, state.calls)


def fills_a_new_list(state, x, stream):
    gk.eager(list.append)(found := [], 2)
    bump(x, stream, len(found))


def catches(state, x, stream):
    bump(x, stream)
    try:
        gk.eager(lambda: 1 / (first(x) - 5))()
    except ZeroDivisionError:
        bump(x, stream, 100)


def returns_what_the_rest_reaches(state, x, stream):
    bump(gk.eager(lambda: x)(), stream)
    bump(x, stream)


def returns_an_object(state, x, stream):
    bump(x, stream, gk.eager(types.SimpleNamespace)(amount=2).amount)


@pytest.mark.parametrize(
    ("step", "text"),
    [
        (counts_for_the_rest, "changes `state.calls`, which the rest"),
        (fills_a_new_list, "changes an object that the call has made"),
        (catches, "`except` or `finally`"),
        (returns_what_the_rest_reaches, "reaches in another way too"),
        (returns_an_object, "returns a SimpleNamespace"),
    ],
)
def test_what_no_replay_could_do_runs_eagerly(stream, step, text):
    def program(wrap):
        cached, state, x = wrap(step, stream=stream), types.SimpleNamespace(calls=0), filled(stream, 0)
        return [(cached(state, x, stream), first(x)) for _ in CALLS]

    cached, (warning,) = against_eager(program)
    assert text in warning and line_of(step, "gk.eager") in warning and not cached.stats.captures


def test_a_result_that_compiled_code_takes_is_not_dropped(stream):
    def program(wrap):
        def step(x):
            list(map(bump, map(fresh, [x]), [stream]))

        made = []
        fresh = gk.eager(lambda x: made.append(filled(stream, 1)) or made[-1])
        cached, x = wrap(step, stream=stream), filled(stream, 0)
        return [cached(x) for _ in CALLS], list(map(first, made))

    against_eager(program)


@pytest.mark.parametrize("is_threaded", [False, True])
def test_other_graphs_run_during_a_stop(stream, is_threaded):
    def program(wrap):
        def twice_negated(x):
            y = negated(x, stream)
            gk.eager(first)(x)
            return negated(y, stream)

        plain, broken = (
            wrap(each, stream=stream)
            for each in (lambda x: negated(negated(x, stream), stream), twice_negated)
        )
        other, seen = filled(stream, 50), []

        def work():
            Device().set_current()
            seen.append((first(plain(other)), first(broken(other))))

        @gk.eager
        def meanwhile():
            if is_threaded:
                (thread := threading.Thread(target=work)).start()
                thread.join()
            else:
                work()

        def step(x):
            y = negated(x, stream)
            meanwhile()
            return negated(y, stream)

        cached = wrap(step, stream=stream)
        return [first(cached(filled(stream, value))) for value in range(10)], seen

    replays_like_eager(program)


def test_generations_eviction_and_one_pool(stream):
    seen = []
    note = gk.eager(lambda y: seen.append(first(y)))

    def step(x, amount):
        note(y := negated(x, stream))
        bump(y, stream, amount)
        return y

    cache, x, sizes = gk.GraphCache(2), filled(stream, 1), set()
    for amount in (1, 2, 3):
        for _ in range(4):
            assert first(cache.run("step", step, x, amount, generation=amount, stream=stream)) == amount - 1
        sizes.add(cache.stats.bytes)
    assert seen == [-1] * 12 and (cache.stats.bypassed_replays, cache.stats.evictions) == (6, 1)
    assert len(sizes) == 1


def test_a_marked_function_may_clear_the_cache(stream):
    calls = []
    clears = gk.eager(lambda: calls.append(None) or len(calls) % 4 or cached.clear())

    def step(x):
        y = negated(x, stream)
        clears()
        return negated(y, stream)

    cached = gk.graphed(step, stream=stream)
    assert [first(cached(filled(stream, value))) for value in range(12)] == list(range(12))


def test_a_driver_failure_between_segments_leaves_the_rest_to_python(fake, stream):
    plan = []
    pause = gk.eager(lambda: plan and plan.pop()())

    @gk.graphed(stream=stream)
    def step(x):
        bump(x, stream)
        pause()
        bump(x, stream, 100)

    x = filled(stream, 0)
    count = len(until_replayed(step, lambda: step(x)))
    plan.append(lambda: fake.fail("cuGraphLaunch"))
    step(x)
    assert first(x) == 101 * (count + 1)
    until_replayed(step, lambda: step(x))


@pytest.mark.filterwarnings("ignore::cuda_graphkit.errors.EagerFallbackWarning")
@pytest.mark.parametrize(
    "name", ["cuStreamBeginCapture", "cuStreamEndCapture", "cuGraphInstantiateWithFlags"]
)
@pytest.mark.parametrize("skip", range(3))
def test_a_driver_failure_in_any_segments_capture_doubles_nothing(fake, stream, name, skip):
    calls = []
    count = gk.eager(lambda: calls.append(None))

    def step(x):
        for _ in range(2):
            bump(x, stream)
            count()

    cached, x = gk.graphed(step, stream=stream), filled(stream, 0)
    cached(x)
    fake.fail(name, skip=skip)
    cached(x)
    assert fake.stop_failing() and (len(calls), first(x)) == (4, 4)


def test_labels_and_the_time_between_segments(stream):
    pause = gk.eager(first)

    @gk.graphed(stream=stream)
    def step(x):
        with gk.label("whole"):
            bump(x, stream)
            pause(x)
            bump(x, stream)

    x = filled(stream, 0)
    with gk.profile() as prof:
        for _ in range(6):
            step(x)
    report = prof.report()
    (row,) = report.breaks
    assert (row.name, row.runs) == ("first", 5) and row.median > 0 and "Between segments" in str(report)
    assert [each.label for each in report.nodes if each.name == "add"] == [("whole",)] * 2
