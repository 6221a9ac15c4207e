"""Models that cannot replay whole, and marked functions among PyTorch's modes."""

import copy
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import gpu_library, replays

import cuda_graphkit as gk

torch = gpu_library("torch")
from torch import nn  # noqa: E402
from training_support import like_eager, randn  # noqa: E402


def tower(depth=12):
    return nn.Sequential(
        *(each for _ in range(depth) for each in (nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.1)))
    )


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.calls = tower(), 0

    def forward(self, x):
        self.calls += 1
        return self.inner(x) * self.calls


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks = tower(), nn.ModuleList([Counting(), Counting()])
        self.during = list

    def forward(self, x):
        x = self.first(x)
        with threading.Lock():
            self.during()
        for block in self.blocks:
            x = x + block(x) / 100
        return x / x.abs().max()


@pytest.mark.parametrize("what", ["module", "method", "function"])
@pytest.mark.parametrize("trains", [False, True])
def test_the_largest_parts_that_can_replay_do(monkeypatch, trains, what):
    # On a GPU that other processes use too, any call can be the slower one.
    monkeypatch.setattr("cuda_graphkit.cache.features.submodules.MOST_SHARE_OF_EAGER_TIME", float("inf"))
    models = []

    def program(wrap):
        models.append(model := Model().cuda().train(trains))
        cached = wrap({"module": model, "method": model.forward, "function": Model.forward}[what])
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(50):
            with torch.set_grad_enabled(trains):
                out = cached(*[model] * (what == "function"), randn(4, 8))
            if trains:
                optimizer.zero_grad()
                out.square().sum().backward()
                optimizer.step()
            yield out, model, model.blocks[1].calls

    (cached,), (warning,) = like_eager(program)
    text = cached.explain()
    assert "uses a lock" in warning and replays(cached) >= 3 * 20 and cached.stats.entries == 3 * (1 + trains)
    assert "`first` replays" in text and "`blocks[*].inner`, 2 times, replays" in text
    assert "`blocks[*]`, 2 times, runs eagerly: test_parts.py:" in text and "self.calls" in text
    assert len(cached.documents()) == cached.stats.entries
    cached.clear()
    assert cached.stats.entries == 0


@pytest.mark.filterwarnings("ignore::cuda_graphkit.errors.EagerFallbackWarning")
@torch.no_grad()
def test_the_model_is_left_as_it_was():
    model, x, copies = Model().cuda().eval(), randn(4, 8), []
    cached, before = gk.graphed(model), [dict(vars(each)).keys() for each in model.modules()]
    for _ in range(40):
        cached(x)

    def meanwhile():
        model.during, count = list, replays(cached)
        copies.extend([pickle.loads(pickle.dumps(model)), copy.deepcopy(model)])
        (thread := threading.Thread(target=lambda: copies.append(model.first(x)))).start()
        thread.join()
        copies.append(replays(cached) - count)

    model.during = meanwhile
    cached(x)
    count = replays(cached)
    assert copies[3] == 0 and torch.equal(copies[2], model.first(x)) and replays(cached) == count > 0
    for each in (model, *copies[:2]):
        assert [vars(part).keys() for part in each.modules()] == before


@pytest.mark.filterwarnings("ignore::cuda_graphkit.errors.EagerFallbackWarning")
@torch.no_grad()
@pytest.mark.gpu("the time that a large kernel takes")
def test_a_part_that_does_not_pay_is_dropped():
    class Heavy(nn.Module):
        def forward(self, x):
            return x.sin()

    model = nn.Sequential(Heavy())
    model.register_forward_hook(lambda module, args, out: time.sleep(0))
    cached, x = gk.graphed(model), randn(1 << 26)
    for _ in range(40):
        cached(x)
    assert "is no faster" in cached.explain() and cached.stats.entries == 0


@pytest.mark.filterwarnings("ignore::cuda_graphkit.errors.EagerFallbackWarning")
def test_request_threads_share_a_model_that_has_fallen_back():
    class Sleeps(nn.Module):
        def __init__(self, *children):
            super().__init__()
            self.inner = nn.Sequential(*children)

        def forward(self, x):
            time.sleep(0)
            return self.inner(x + 1)

    model = Sleeps(tower(4), Sleeps(tower(4), tower(4))).cuda().eval()
    cached, before = gk.graphed(model), [set(vars(each)) for each in model.modules()]

    @torch.no_grad()
    def handle(rows):
        x = torch.ones(rows, 8, device="cuda") / rows
        return torch.equal(cached(x), model(x))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(handle, [3, 4, 5] * 100))
    assert replays(cached) > 0 and "`inner[1].inner" in cached.explain()
    assert [set(vars(each)) for each in model.modules()] == before


@pytest.mark.gpu("values")
def test_a_training_step_that_logs_and_steps_its_scheduler():
    def program(wrap):
        model, losses = tower(3).cuda(), []
        optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.01, device="cuda"), capturable=True)
        advance = gk.eager(torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)).step)

        @gk.eager
        def log(loss):
            losses.append(
                (loss.item(), loss.requires_grad, torch.rand(1, device="cuda").item(), torch.rand(1).item())
            )

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            log(loss)
            (loss + model(x).mean()).backward()
            optimizer.step()
            advance()
            return loss.detach()

        for _ in range(10):
            yield step(randn(4, 8)), model, losses[-1], optimizer.param_groups[0]["lr"]

    (cached,), texts = like_eager(program)
    assert texts == [] and replays(cached) >= 5


@pytest.mark.other_kernels("autocast converts the weights again after the marked function")
def test_a_marked_function_runs_in_the_modes_around_it():
    def program(wrap):
        linear, modes = nn.Linear(8, 8).cuda(), []

        @gk.eager
        def middle(x):
            modes.append(
                (torch.is_grad_enabled(), torch.is_autocast_enabled(), torch.is_inference_mode_enabled())
            )
            return linear(x)[:, 1::2] * x.max().item()

        @wrap
        @torch.inference_mode()
        def step(x):
            with torch.autocast("cuda"):
                return middle(linear(x)).t().float() + x[0, 0]

        for _ in range(8):
            yield step(randn(4, 8)), modes[-1]

    (cached,), texts = like_eager(program)
    assert texts == [] and replays(cached) >= 4


@pytest.mark.parametrize("size", [8, 1 << 18])
def test_many_marked_functions_in_a_module(size):
    class Layer(nn.Module):
        @gk.eager
        def attend(self, q, k):
            k.mul_(0.5)
            return (q * k).tanh() / max(q.abs().max().item(), 1)

        def forward(self, x):
            q, k = (x * 2).chunk(2)
            return x + self.attend(q, k).repeat(2) + k.repeat(2)

    def program(wrap):
        model = wrap(nn.Sequential(*(Layer() for _ in range(6))))
        for _ in range(9):
            yield (model(randn(size)),)

    (cached,), texts = like_eager(program)
    assert texts == [] and replays(cached) >= 4 and len(cached.documents()) == 7


def test_a_marked_function_under_autograd_leaves_the_parts_to_replay():
    class Logged(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.after = tower(), tower()

        def forward(self, x):
            return self.after(gk.eager(lambda x: x / x.abs().max().item())(self.before(x)))

    def program(wrap):
        model = wrap(Logged().cuda())
        for _ in range(30):
            model(randn(4, 8)).sum().backward()
            yield (model,)

    (cached,), (warning,) = like_eager(program)
    assert "marked function" in warning and "`after` replays" in cached.explain()
