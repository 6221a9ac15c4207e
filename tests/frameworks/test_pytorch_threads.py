"""What another thread can do beside an eager call, it can do beside a capture."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import cuda_graphkit as gk

torch = pytest.importorskip("torch")

from cuda_graphkit.interop.pytorch import release  # noqa: E402

ACTIONS = {
    "draw": lambda: torch.rand(4, device="cuda"),
    "synchronize": lambda: torch.cuda.synchronize(),
    "synchronize the accelerator": lambda: torch.accelerator.synchronize(),
    "allocate": lambda: torch.empty(40 << 20, device="cuda"),
    "empty the cache": lambda: torch.cuda.empty_cache(),
    "use the default stream": lambda: (torch.ones(4, device="cuda") + 1).cpu(),
}


def offset():
    return torch.cuda.default_generators[0].get_offset()


def during_capture(action, work):
    """Call `work` through the cache, and have a pool's thread begin `action` inside each capture."""
    x, futures = torch.ones(4, device="cuda"), []

    def interfere():
        if torch._C._cuda_isCurrentStreamCapturing():  # The public function gives eager's answer.
            futures.append(future := pool.submit(action))
            done = threading.Event()
            future.add_done_callback(lambda _: done.set())
            done.wait(0.2)  # a device-wide synchronisation ends only after the capture

    def step(x):
        y = work(x)
        interfere()
        return y + 1

    cached = gk.graphed(step, ignore=[interfere])
    with ThreadPoolExecutor(1) as pool, ThreadPoolExecutor(1) as requests, warnings.catch_warnings():
        warnings.simplefilter("ignore", gk.EagerFallbackWarning)
        pool.submit(ACTIONS["use the default stream"]).result()
        requests.submit(lambda: [cached(x) for _ in range(5)]).result()
        for each in futures:
            each.result()
    return cached, len(futures)


@pytest.mark.parametrize("action", ACTIONS)
def test_another_threads_work_during_a_capture(action):
    cached, count = during_capture(ACTIONS[action], lambda x: x * 2)
    assert count == 1 and cached.stats.checked_replays == 3, cached.explain()


def test_both_threads_draw_and_no_number_is_used_twice():
    torch.manual_seed(0)
    ACTIONS["draw"]()
    one_draw = offset()
    cached, count = during_capture(ACTIONS["draw"], torch.rand_like)
    assert offset() == one_draw * (1 + 5 + count)
    if release.GENERATOR_STATE_IS_PER_CAPTURE:
        assert count == 1 and cached.stats.checked_replays == 3, cached.explain()
    else:
        assert "would fail other threads' draws" in cached.explain()


@pytest.mark.parametrize("options", [{}, {"guard": True}])
def test_a_draw_replays_beside_a_thread_that_cannot_draw(options):
    is_over = threading.Event()
    # With guard=True the user answers for the threads, so it may be one of this module's.
    target = (lambda: is_over.wait()) if options else is_over.wait
    (thread := threading.Thread(target=target)).start()
    x, noise = torch.ones(4, device="cuda"), gk.graphed(lambda x: torch.rand_like(x), **options)
    torch.manual_seed(0)
    try:
        offsets = [(noise(x), offset())[1] for _ in range(5)]
    finally:
        is_over.set()
        thread.join()
    assert noise.stats.checked_replays == 3, noise.explain()
    assert offsets == [offsets[0] * count for count in range(1, 6)] and offsets[0]


def test_a_draw_in_the_main_thread_replays_beside_an_idle_pool():
    x, noise = torch.ones(4, device="cuda"), gk.graphed(lambda x: torch.rand_like(x))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        for _ in range(5):
            noise(x)
    assert noise.stats.checked_replays == 3, noise.explain()


def test_no_capture_begins_while_another_thread_could_benchmark_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    cached, count = during_capture(ACTIONS["allocate"], lambda x: x * 2)
    assert count == 0 and "convolution's algorithm" in cached.explain()


def test_the_functions_that_synchronise_are_put_back():
    before, x = torch._C._cuda_synchronize, torch.ones(4, device="cuda")
    cached = gk.graphed(lambda x: x * 2)
    for _ in range(3):
        cached(x)
    assert cached.stats.captures == 1 and torch._C._cuda_synchronize is before


@pytest.mark.parametrize("is_alone", [False, True])
@pytest.mark.filterwarnings("ignore::cuda_graphkit.EagerFallbackWarning")
def test_pinned_memory_still_works_after_a_capture_has_freed_some(is_alone):
    def step(x):
        return sum(torch.ones(size).pin_memory().cuda(non_blocking=True).sum() + x for size in (4, 4096))

    x, cached = torch.ones(4, device="cuda"), gk.graphed(step)
    with ThreadPoolExecutor(1) as pool:
        if not is_alone:
            pool.submit(int).result()
        for _ in range(5):
            torch.testing.assert_close(cached(x), step(x))


def test_a_pool_serves_a_call_that_draws_after_its_last_such_graph_has_gone():
    x, done = torch.ones(8, device="cuda"), threading.Event()
    first, plain, last = map(gk.graphed, (lambda: x.bernoulli(0.5), lambda: x * 2, lambda: x.bernoulli(0.2)))
    threading.Thread(target=done.wait).start()
    try:
        for cached in (first, plain) * 3:
            cached()
        first.clear()
        for _ in range(3):
            last()
    finally:
        done.set()
    assert (last.stats.captures, last.stats.checked_replays) == (1, 1)


@pytest.mark.parametrize("offloads", [False, True])
def test_beside_a_thread_only_a_call_that_fetches_the_default_stream_is_refused(offloads):
    """transformers' caches have such a branch."""

    def work(x):
        if offloads:
            torch.cuda.default_stream()
        return x * 2

    cached, _ = during_capture(lambda: None, work)
    assert (
        "mentions the default stream" in cached.explain() if offloads else cached.stats.checked_replays == 3
    )
