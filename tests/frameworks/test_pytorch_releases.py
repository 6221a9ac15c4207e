"""Cases in which releases of PyTorch differ from each other."""

import types

import pytest

import cuda_graphkit as gk

torch = pytest.importorskip("torch")

from cuda_graphkit.interop.pytorch.clear_counter import ClearCounter  # noqa: E402


def test_a_stream_that_is_both_current_and_given_is_not_left_capturing():
    stream = torch.cuda.Stream()
    cached = gk.graphed(lambda x: x * 2, stream=stream)
    with torch.cuda.stream(stream):
        x = torch.zeros(4, device="cuda")
        for _ in range(4):
            cached(x)
        assert not torch.cuda.is_current_stream_capturing()
    assert cached.stats.checked_replays == 2, cached.explain()


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("has_break", [False, True])
def test_random_draws_replay_and_leave_the_generator_where_eager_does(is_own, has_break):
    x = torch.zeros(4, device="cuda")
    generator = torch.Generator("cuda") if is_own else torch.cuda.default_generators[0]
    options = {"generator": generator} if is_own else {}
    middle = gk.eager(lambda y: y * 2) if has_break else lambda y: y * 2

    def step(x):
        return middle(x + torch.rand(4, device="cuda", **options)) + torch.rand(4, device="cuda", **options)

    def offsets(function):
        generator.manual_seed(0)
        return [(function(x), generator.get_offset())[1] for _ in range(6)]

    cached = gk.graphed(step, strict=True)
    assert offsets(cached) == offsets(step)
    assert cached.stats.checked_replays >= 3, cached.explain()


def test_a_counted_function_still_takes_keywords():
    library = types.SimpleNamespace(resize=lambda size: size)
    counter = ClearCounter(library, "resize")
    is_unchanged = counter.unchanged_test()
    assert is_unchanged() and library.resize(size=3) == 3 and not is_unchanged()
