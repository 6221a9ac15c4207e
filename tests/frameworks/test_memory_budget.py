"""Programs that fit in a limited memory eagerly must also fit in it through the cache."""

import gc
import weakref

import pytest
from support import gpu_library, replays

import cuda_graphkit as gk

torch = gpu_library("torch")
from torch import nn  # noqa: E402
from training_support import randn  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::cuda_graphkit.errors.EagerFallbackWarning")


def start_afresh(limit=None):
    gc.collect()
    gk.GraphCache().clear()  # waits for the graphs of earlier tests to be freed
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1] if limit else 1.0)


@pytest.fixture(autouse=True)
def whole_device():
    start_afresh()
    yield
    start_afresh()


def layers():
    return nn.Sequential(*(each for _ in range(8) for each in (nn.Linear(512, 512), nn.GELU()))).cuda()


def train(model, rows):
    model.zero_grad()
    model(randn(rows, 512)).square().mean().backward()


def several_shapes(model):
    for rows in [16384, 12000, 8000] * 4:
        train(model, rows)


def rising_shapes(model):
    for rows in [500] * 3 + [1500] * 3 + [6000] * 3 + [16384] * 3:
        train(model, rows)


def a_large_tensor_between_steps(model):
    for _ in range(4):
        train(model, 8000)
    torch.empty(600 << 20, dtype=torch.uint8, device="cuda")


def inference_between_steps(model):
    for _ in range(4):
        with torch.no_grad():
            model(randn(60000, 512))
        train(model, 16384)


@pytest.mark.parametrize("room", [1.15, 1.5, 2.5])
@pytest.mark.parametrize(
    "program", [several_shapes, rising_shapes, a_large_tensor_between_steps, inference_between_steps]
)
def test_what_eager_can_do_does_not_run_out_of_memory(program, room):
    program(model := layers())
    start_afresh(limit := room * torch.cuda.max_memory_reserved())
    program(cached := gk.graphed(model))
    assert cached.stats.bytes <= limit / 8


def test_a_graph_over_the_budget_says_so_and_max_bytes_allows_it():
    start_afresh(torch.cuda.memory_reserved() + (1 << 30))
    x = randn(1)
    plain, allowed = (
        gk.graphed(lambda x: x.repeat(60 << 20).sum(), max_bytes=each) for each in (None, 1 << 29)
    )
    small = gk.graphed(lambda x: x * 2 + 1)
    for cached in (plain, allowed, small):
        for _ in range(4):
            cached(x)
    assert (replays(plain), replays(allowed), replays(small)) == (0, 2, 2)
    assert "can be spared" in plain.explain()


def test_warm_ups_and_captures_hold_no_argument_until_the_next_collection():
    cached = gk.graphed(layers())
    gc.disable()
    try:
        for _ in range(5):
            argument = weakref.ref(x := randn(4, 512))
            cached(x).sum().backward()
            del x
            assert argument() is None
    finally:
        gc.enable()
    assert replays(cached)
