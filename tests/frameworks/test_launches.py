"""On simulated PyTorch, replays launch eager's kernels and leave the generators where eager does."""

import pytest
from support import gpu_library, replays

torch = gpu_library("torch")
from faketorch.oracle import launches_like_eager  # noqa: E402
from torch import nn  # noqa: E402
from training_support import mlp, randn  # noqa: E402

pytestmark = pytest.mark.simulated
STEPS = range(8)


def replays_like_eager(program, **options):
    made, texts = launches_like_eager(program, **options)
    assert texts == []
    assert all(replays(each) >= 4 for each in made), [(each.stats, each.explain()) for each in made]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(mode):
    def program(wrap):
        model = wrap(mlp().eval())
        for _ in STEPS:
            with mode():
                model(randn(4, 8))
            yield

    replays_like_eager(program)


def test_the_readmes_model():
    def program(wrap):
        model = wrap(nn.TransformerEncoderLayer(256, 4, batch_first=True).cuda())
        for _ in STEPS:
            yield model(randn(8, 32, 256)).sum().backward()

    replays_like_eager(program)


@pytest.mark.parametrize("is_default", [True, False])
def test_random_numbers(is_default):
    def program(wrap):
        generator = torch.cuda.default_generators[0] if is_default else torch.Generator("cuda").manual_seed(3)
        noisy = wrap(lambda x: x + torch.rand(4, device="cuda", generator=generator))
        for _ in STEPS:
            yield noisy(randn(4)), generator

    replays_like_eager(program)


@pytest.mark.parametrize("autocasts", [False, True])
def test_a_whole_training_step(autocasts):
    def program(wrap):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)

        @wrap
        def step(x):
            optimizer.zero_grad()
            with torch.autocast("cuda", enabled=autocasts):
                loss = model(x).sum()
            loss.backward()
            optimizer.step()

        for _ in STEPS:
            yield step(randn(4, 8))

    replays_like_eager(program)


def test_overlapped_kernels_keep_their_dependencies(fake):
    def branches(x):
        left, right = x.sin().exp(), x.cos().abs()
        return left.add_(right).tanh(), right.neg(), x.sigmoid()

    def program(wrap):
        cached, x = wrap(branches), randn(64)
        for _ in range(24):
            yield cached(x)

    fake.run_latest_first(True)
    replays_like_eager(program, overlap=True)
