"""Warm-ups and captures take a bounded share of the time, on a clock that only these tests move."""

import types

import pytest
from support import bump, filled, first, replays

import cuda_graphkit as gk
from cuda_graphkit.cache.policy import time_budget
from cuda_graphkit.cache.trace.tracer import Tracer

pytestmark = pytest.mark.filterwarnings("ignore::cuda_graphkit.errors.EagerFallbackWarning")
CALL_SECONDS, TRACING_SECONDS = 0.01, 0.3


@pytest.fixture
def clock(monkeypatch):
    clock, record_settings = types.SimpleNamespace(now=0.0, traced=0.0), Tracer.record_settings

    def take_time(tracer):
        clock.now, clock.traced = clock.now + TRACING_SECONDS, clock.traced + TRACING_SECONDS
        record_settings(tracer)

    monkeypatch.setattr(Tracer, "record_settings", take_time)
    monkeypatch.setattr(time_budget, "ALLOWANCE_SECONDS", 0.1)
    for module in ("miss", "policy.time_budget"):
        monkeypatch.setattr(f"cuda_graphkit.cache.{module}.perf_counter", lambda: clock.now)
    return clock


def run(clock, stream, amounts, **options):
    x = filled(stream, 0)
    cached = gk.graphed(lambda amount: bump(x, stream, amount), stream=stream, **options)
    for amount in amounts:
        cached(amount)
        clock.now += CALL_SECONDS
    assert first(x) == sum(amounts)
    return cached


@pytest.mark.parametrize("repeats", [1, 2, 3])
def test_calls_that_do_not_come_back_cost_a_tenth(clock, stream, repeats):
    run(clock, stream, [0] * 3 + [index // repeats for index in range(3000)])
    first_graph = overdraft = 2 * TRACING_SECONDS
    first_kinds = time_budget.MOST_KINDS * first_graph * (repeats > 1)  # They seem to have settled.
    assert clock.traced - first_graph - first_kinds <= 0.1 * 3000 * CALL_SECONDS + overdraft + 0.1


def test_calls_that_recur_all_get_their_graphs(clock, stream):
    cached = run(clock, stream, [index % 20 for index in range(16000)])
    assert cached.stats.captures == 20 and replays(cached) > 8000


def test_calls_that_have_settled_on_a_few_kinds_do_not_wait(clock, stream):
    assert run(clock, stream, [index % 12 for index in range(48)]).stats.captures == 12


def test_a_call_that_waits_says_why(clock, stream):
    cached = run(clock, stream, [0] * 3 + [*range(1, 20)] + [1] * 4 + [2] * 4)
    assert cached.stats.captures == 2 and "used up the time for capturing" in cached.explain()


def test_a_strict_cache_never_waits(clock, stream):
    assert run(clock, stream, [index // 3 for index in range(15)], strict=True).stats.captures == 5
