"""Methods of a graphed module, and functions that cannot replay whole, replay the modules that they call."""

import collections
import copy
import inspect
import pickle
import time

import pytest
from support import gpu_library, replays

import cuda_graphkit as gk
from cuda_graphkit.cache.policy.time_budget import TimeBudget

torch = gpu_library("torch")
from torch import nn  # noqa: E402
from training_support import like_eager, loop, mlp, randn, trains_replayed  # noqa: E402


@pytest.fixture(autouse=True)
def every_part_pays(monkeypatch):
    """On a GPU that other processes use too, any call can be the slower one."""
    monkeypatch.setattr("cuda_graphkit.cache.features.submodules.MOST_SHARE_OF_EAGER_TIME", float("inf"))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.stacks = nn.ModuleDict({"encoder": mlp(), "decoder": mlp()})
        self.sentences = 0

    def forward(self, x):
        return self.stacks["decoder"](x).tanh()

    def translate(self, x, steps=3):
        """Count, encode once, and decode."""
        self.sentences += 1
        x = self.stacks["encoder"](x)
        for _ in range(steps):
            x = self(x)
        return x

    def encode(self, x):
        return self.forward(x)

    def count(self):
        return self.sentences


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(("name", "calls"), [("translate", 4), ("encode", 1), ("forward", 1)])
def test_a_method_replays_the_modules_that_it_calls(name, calls, trains):
    def program(wrap):
        model = wrap(plain := Translator().cuda())
        before = [set(vars(each)) for each in plain.modules()]
        for _ in range(16):
            with torch.set_grad_enabled(trains):
                out = getattr(model, name)(randn(4, 8))
            yield (out,)
        assert model.count() == 16 * (name == "translate")
        assert [set(vars(each)) for each in plain.modules()] == before

    (cached,), texts = like_eager(program)
    assert texts == [] and replays(cached) >= 9 * calls, cached.explain()


def test_a_module_that_adds_to_its_batch_replays_for_each_shape():
    class Encoder(Translator):
        def forward(self, batch):
            batch["encoded"] = self.stacks["encoder"](batch["input"])
            return batch

        def encode(self, batch):
            return self(batch)

    def program(wrap):
        model = wrap(Encoder().cuda().eval())
        for rows in [*range(2, 14)] * 5:
            with torch.no_grad():
                yield (model.encode(collections.UserDict(input=randn(rows, 8)))["encoded"],)

    (cached,), texts = like_eager(program)
    assert texts == [] and replays(cached) >= 24, cached.explain()


@torch.no_grad()
def test_a_submodule_that_waits_for_time_is_not_given_up(monkeypatch):
    class Encoder(Translator):
        def encode(self, x):
            return self.stacks["encoder"](x)

    model, batches = gk.graphed(Encoder().cuda()), [randn(rows, 8) for rows in range(2, 62)]
    with monkeypatch.context() as patch:
        patch.setattr(TimeBudget, "balance", lambda self: -1e9)
        for batch in batches * 5:
            model.encode(batch)
    before = replays(model)
    for batch in batches * 5:
        model.encode(batch)
    assert replays(model) - before >= 120, model.explain()


@torch.no_grad()
def test_once_a_model_has_a_graph_its_other_submodules_wait_for_time(monkeypatch):
    class Pair(Translator):
        def run(self, x, names):
            return [self.stacks[name](x) for name in names]

    model, x = gk.graphed(Pair().cuda()), randn(4, 8)
    with monkeypatch.context() as patch:
        patch.setattr(TimeBudget, "balance", lambda self: -1e9)
        for names in [["encoder"]] * 3 + [["encoder", "decoder"]] * 20:
            model.run(x, names)
        assert model.stats.captures == 1
    for _ in range(20):
        model.run(x, ["encoder", "decoder"])
    assert "`stacks.decoder` replays" in model.explain()


def test_a_method_goes_below_a_model_that_cannot_replay():
    class Sleepy(nn.Sequential):
        def forward(self, x):
            time.sleep(0)
            return super().forward(x)

        def predict(self, x):
            return self(x)

    @torch.no_grad()
    def program(wrap):
        model = wrap(Sleepy(Sleepy(mlp(), nn.Tanh())))
        for _ in range(20):
            yield (model.predict(randn(4, 8)),)

    (cached,), (warning,) = like_eager(program)
    assert "sleep" in warning and "`[0][0]` replays" in cached.explain()


def test_a_method_passes_for_the_modules_own():
    plain = Translator()
    method = (model := gk.graphed(plain)).translate
    assert (
        inspect.ismethod(method) and method.__self__ is plain and method == model.translate == plain.translate
    )
    assert list(inspect.signature(method).parameters) == ["x", "steps"] and method.__name__ == "translate"
    assert method.__doc__ == plain.translate.__doc__
    assert pickle.loads(pickle.dumps(model.count))() == copy.deepcopy(model.count)() == 0
    model.translate = method
    assert type(vars(plain)["translate"]) is type(plain.count)


def test_a_method_whose_modules_never_replay_says_why():
    class Slow(nn.Module):
        def forward(self, x):
            time.sleep(0)
            return x + 1

    plain = Translator()
    plain.stacks["decoder"] = Slow()
    model = gk.graphed(plain)
    with pytest.warns(gk.EagerFallbackWarning, match=r"`encode\(\)` calls no module .*sleep") as caught:
        for _ in range(8):
            model.encode(randn(4, 8))
    assert len(caught) == 1


@pytest.mark.parametrize("optimizer_class", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("prints", [False, True])
def test_a_training_step_that_cannot_replay_whole_replays_its_model(optimizer_class, prints):
    def program(wrap):
        model, scaler = mlp(), torch.amp.GradScaler(init_scale=64.0)
        optimizer = optimizer_class(model.parameters(), 1e-3)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

        @wrap
        def step(x):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = model(x).square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            if prints:
                print(loss.item())
            return loss.detach()

        for _ in range(30):
            yield step(randn(4, 8)), *model.parameters()
        assert not optimizer.defaults.get("capturable")

    (cached,), texts = like_eager(program)
    assert len(texts) == 1 and "copy_inputs" not in texts[0]
    assert "`model` replays" in cached.explain() and replays(cached) >= 2 * 12


def test_a_changing_learning_rate_is_not_blamed_on_an_argument():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    @gk.graphed
    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    with pytest.warns(
        gk.EagerFallbackWarning, match=r"\['lr'\] changed.*Keep changing numbers in device arrays"
    ):
        for _ in range(140):
            optimizer.param_groups[0]["lr"] *= 0.99
            step(randn(4, 8))
    assert "`model` replays" in step.explain()


@pytest.mark.parametrize("order", [1, 2])
def test_a_loss_that_takes_a_gradient_itself(order):
    def program(wrap):
        net = nn.Sequential(
            nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)
        ).cuda()

        @wrap
        def residual(x):
            slope = net(x)
            for _ in range(order):
                (slope,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
            return (slope.norm(dim=1) - 1).square().mean()

        yield from loop(net, lambda _: residual(randn(32, 2).requires_grad_()))

    trains_replayed(program)
