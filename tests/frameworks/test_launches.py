"""On simulated PyTorch, replays launch eager's kernels and leave the generators where eager does."""

import re

import faketorch
import pytest
from support import ROOT, gpu_library, replays, run_python

from cuda_graphkit.interop import versions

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


def test_overlapped_kernels_keep_their_dependencies():
    def branches(x):
        left, right = x.sin().exp(), x.cos().abs()
        return left.add_(right).tanh(), right.neg(), x.sigmoid()

    def program(wrap):
        cached, x = wrap(branches), randn(64)
        for _ in range(24):
            yield cached(x)

    replays_like_eager(program, overlap=True)


@pytest.mark.parametrize(("page", "at_least"), [("README.md", 30), ("docs/guide.md", 12)])
def test_the_first_example_as_it_is_written(page, at_least):
    example = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)[0]
    if "transformers" in example:
        pytest.importorskip("transformers")
    if faketorch.IS_ACTIVE:  # Without values, only a read can end the loop of generate().
        answers = "(answers := controls.reads(*[False] * 150, True)).__enter__()"
        example = f"import torch; from faketorch import controls; {answers}\n{example}"
    done = run_python(code=f"{example}\nprint(model.stats.failures, model.stats.checked_replays)")
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    failures, replayed = map(int, done.stdout.split()[-2:])
    assert failures == 0 and replayed >= at_least, done.stdout


def test_the_release_has_every_name_that_the_adapter_needs():
    assert list(versions.missing_names(versions.PYTORCH, imports=True)) == []
