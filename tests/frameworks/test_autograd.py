"""A graphed call whose backward pass runs outside it."""

import gc
import math
import weakref

import pytest
from support import gpu_library

import cuda_graphkit as gk

torch = gpu_library("torch")
from torch import nn  # noqa: E402
from training_support import STEPS, like_eager, loop, mlp, randn, trains_replayed  # noqa: E402

from cuda_graphkit.interop.pytorch import tensors  # noqa: E402


def test_the_usual_loop_with_several_shapes_and_evaluation():
    def program(wrap):
        model = wrap(mlp())
        for seen in loop(model, lambda step: model(randn(4 + step % 2, 8)).square().mean(), range(14)):
            yield seen
            with torch.no_grad():
                yield (model.eval()(randn(4, 8)),)
            model.train()

    trains_replayed(program)


def test_autocast_with_a_scaler():
    def program(wrap):
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).cuda()
        before, model = nn.Linear(16, 16).cuda(), wrap(layer)
        optimizer, scaler = (
            torch.optim.Adam([*before.parameters(), *layer.parameters()]),
            torch.amp.GradScaler(),
        )
        for _ in STEPS:
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = model(before(randn(2, 5, 16)).float()).square().mean()
            scaler.scale(loss).backward()
            yield loss, layer, before
            scaler.step(optimizer)
            scaler.update()

    trains_replayed(program)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.main, self.spare, self.frozen = (nn.Linear(8, 8) for _ in range(4))
        self.frozen.requires_grad_(False)
        self.main.weight = self.trunk.weight

    def forward(self, x, *, scale=1.0):
        hidden = self.frozen(self.trunk(x)).tanh()
        return {"main": (self.main(hidden) * scale,), "spare": self.spare(hidden), "best": hidden.argmax(1)}


def test_an_unused_result_leaves_its_parameters_and_their_hooks_alone():
    def program(wrap):
        model, fired = wrap(Heads().cuda()), []
        for index, parameter in enumerate(each for each in model.parameters() if each.requires_grad):
            parameter.register_hook(lambda gradient, index=index: fired.append(index) or gradient * 2)
            parameter.register_post_accumulate_grad_hook(lambda _, index=index: fired.append(10 + index))
        for step in range(12):
            model.zero_grad()
            x = randn(4, 8, requires_grad=True)
            out = model(x, scale=2.0)
            (out["main"][0].sum() + (out["spare"].sum() if step % 3 == 2 else 0)).backward()
            yield model, x.grad, out["best"], sorted(fired)
            fired.clear()

    trains_replayed(program)


@pytest.mark.other_kernels("a replayed backward pass also computes gradients that nobody asked for")
def test_a_result_gets_the_gradients_of_those_that_were_computed_from_it():
    def program(wrap):
        first, second = nn.Linear(8, 8).cuda(), nn.Linear(8, 8).cuda()

        @wrap
        def net(x):
            skip = first(x)
            hidden = skip.tanh()
            logits = second(hidden) + skip @ first.weight
            return logits.square().mean(), logits, hidden

        for _ in STEPS:
            loss, logits, hidden = net(randn(4, 8))
            logits.retain_grad()
            hidden.register_hook(lambda gradient: gradient * 3)
            found = torch.autograd.grad(loss, [hidden, second.bias], retain_graph=True)
            loss.backward()
            yield *found, logits.grad, first, second

    trains_replayed(program)


def test_gradients_accumulate_and_those_that_are_held_stay():
    def program(wrap):
        model, held = wrap(mlp()), []
        for step in range(12):
            model(randn(4, 8)).square().sum().backward()
            if step % 3 == 2:
                held.append(model[0].weight.grad)
                model.zero_grad()
        yield held

    trains_replayed(program)


@pytest.mark.parametrize("count", [2, 9])
def test_several_forwards_before_one_backward(count):
    def program(wrap):
        model = wrap(mlp())
        yield from loop(model, lambda _: sum(model(randn(4 + n % 2, 8)).square().sum() for n in range(count)))

    trains_replayed(program)


@pytest.mark.parametrize("is_stored", [False, True])
def test_an_unrolled_cell(is_stored):
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.h = nn.GRUCell(8, 8), None

        def forward(self, x, h):
            h = self.cell(x, self.h if is_stored else h)
            self.h = h if is_stored else None
            return h

    def program(wrap):
        cell = wrap(Cell().cuda())

        def loss_of(_):
            h = cell.h = torch.zeros(4, 8, device="cuda")
            for _ in range(20):
                h = cell(randn(4, 8), h)
            return h.sum()

        yield from loop(cell, loss_of, range(4))

    cached = trains_replayed(program, at_least=40, is_exact=False)
    assert cached.stats.captures <= 8


@pytest.mark.gpu("cuDNN")
def test_a_recurrent_layer():
    def program(wrap):
        lstm = wrap(nn.LSTM(8, 8, 2).cuda())
        yield from loop(lstm, lambda _: (lambda out: out[0].sum() + out[1][1].sum())(lstm(randn(5, 3, 8))))

    trains_replayed(program, is_exact=False)


@pytest.mark.other_kernels("a replayed backward pass also computes gradients that nobody asked for")
def test_retained_graphs_partial_gradients_and_forwards_without_a_backward():
    def program(wrap):
        model, abandoned = wrap(mlp()), []
        for _ in STEPS:
            x = randn(4, 8, requires_grad=True)
            out = model(x)
            abandoned.append(model(randn(4, 8, requires_grad=True)))
            yield *torch.autograd.grad(out.sum(), x, retain_graph=True), model
            model(randn(4, 8, requires_grad=True))
            out.square().sum().backward()
            yield x.grad, model
            with pytest.raises(RuntimeError, match="a second time"):
                out.sum().backward()
            model.zero_grad()

    trains_replayed(program)
    # Autograd's thread may still hold the pass that failed, and its graphs. It lets go before the next one.
    randn(1, requires_grad=True).sum().backward()


def test_small_weights_that_move_need_no_more_captures():
    def program(wrap):
        model, earlier = wrap(mlp()), []
        for _ in STEPS:
            yield from loop(model, lambda _: model(randn(4, 8)).square().sum(), range(4))
            earlier += move_weights(model)

    assert trains_replayed(program, at_least=16).stats.captures <= 4


@pytest.mark.parametrize(("batch", "width"), [(4, 1 << 14), (32, 128), (1 << 14, 8)])
@pytest.mark.other_kernels("a product on the tape's stream makes its workspace again")
def test_clearing_the_workspaces_again_needs_no_more_captures(batch, width):
    """cuBLAS uses one for long sums, which these shapes put into the forward or the backward pass."""

    def program(wrap):
        model, others = wrap(nn.Sequential(nn.Linear(width, 128), nn.Linear(128, 128)).cuda()), []
        for _ in range(7):
            yield from loop(model, lambda _: model(randn(batch, width)).square().sum(), range(5))
            assert all(torch.equal(each, torch.full_like(each, 7)) for each in others)
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
            others = [
                torch.full((size,), 7, dtype=torch.uint8, device="cuda") for size in (1 << 20, 32 << 20)
            ]

    assert trains_replayed(program, at_least=12).stats.captures <= 6


@pytest.mark.other_kernels("the backward pass that failed runs again")
def test_gradients_that_find_no_room_after_the_launch(monkeypatch):
    allocate, room = tensors.EMPTY_STRIDED, [math.inf]

    def allocate_while_there_is_room(*args):
        room[0] -= 1
        if room[0] == 0:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return allocate(*args)

    def program(wrap):
        model = wrap(nn.Sequential(mlp(), mlp()))

        def loss_of(step):
            loss = model(randn(4, 8)).square().sum()
            room[0] = 5 if step == 6 else math.inf
            return loss

        yield from loop(model, loss_of, range(9))

    monkeypatch.setattr(tensors, "EMPTY_STRIDED", allocate_while_there_is_room)
    (text,) = like_eager(program)[1]
    assert "the backward pass" in text and "out of memory" in text


def move_weights(model):
    earlier = [each.data for each in model.parameters()]
    for each in model.parameters():
        each.data = each.data.clone()
    return earlier


@pytest.mark.parametrize("moves", [False, True])
def test_a_weight_that_changes_before_the_backward_pass(moves):
    def program(wrap):
        model, earlier = wrap(mlp()), []
        for _ in STEPS:
            earlier += move_weights(model) if moves else []
            for changed in (model[4].bias, model[4].weight):
                loss = model(randn(4, 8)).sum()
                with torch.no_grad():
                    changed.mul_(0.5)
                try:
                    loss.backward()
                except RuntimeError as error:
                    yield ("modified by an inplace operation" in str(error),)
                else:
                    yield (model,)
                model.zero_grad()

    trains_replayed(program)


@pytest.mark.other_kernels("the result is no view, so changing it needs no copies in the backward pass")
def test_a_result_can_be_changed_in_place():
    def program(wrap):
        linear = nn.Linear(8, 8).cuda()
        net = wrap(lambda x: linear(x).view(2, 16).t())
        yield from loop(linear, lambda _: net(randn(4, 8)).mul_(3).relu_().sum())

    trains_replayed(program)


def test_a_result_that_the_backward_pass_needs_cannot_be_changed_in_place():
    def program(wrap):
        linear = nn.Linear(8, 8).cuda()
        net = wrap(lambda x: linear(x).sigmoid())
        yield from loop(linear, lambda _: net(randn(4, 8)).sum())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            net(randn(4, 8)).mul_(2).sum().backward()

    trains_replayed(program)


def test_results_that_share_memory_cannot_be_changed_in_place():
    linear = nn.Linear(8, 8).cuda()
    net = gk.graphed(lambda x: (lambda y: (y, y[0]))(linear(x)))
    for _ in range(3):
        whole, row = net(randn(4, 8))
    assert row.data_ptr() == whole.data_ptr()
    with pytest.raises(RuntimeError, match="cloning"):
        whole.mul_(2)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x, settings):
        context.settings, context.mask = settings, x > 0
        return x * 1

    @staticmethod
    def backward(context, gradient):
        mask, context.mask = context.mask, None
        return gradient * mask * -context.settings["strength"], None


def test_a_custom_function_reads_its_state_when_the_backward_pass_runs():
    def program(wrap):
        linear, settings = nn.Linear(8, 8).cuda(), {"strength": 1.0}
        net = wrap(lambda x: Reversal.apply(linear(x), settings))
        for step in range(12):
            settings["strength"] = 1.0
            loss = net(randn(4, 8)).sum() + net(randn(4, 8)).square().sum()
            settings["strength"] = 2.0 if step < 8 else 5.0
            loss.backward()
            yield (linear,)

    trains_replayed(program)


@pytest.mark.parametrize("is_fresh", [False, True])
def test_a_hook_inside_writes_to_this_calls_object(is_fresh):
    def program(wrap):
        linear, log = nn.Linear(8, 8).cuda(), {}

        @wrap
        def net(x, log):
            hidden = linear(x)
            hidden.register_hook(lambda gradient: log.update(gradient=gradient))
            return hidden.tanh()

        for _ in STEPS:
            log = {} if is_fresh else log
            net(randn(4, 8), log).sum().backward()
            yield log.pop("gradient"), linear

    like_eager(program) if is_fresh else trains_replayed(program)


def test_a_backward_pass_that_reads_to_the_host_runs_eagerly():
    def program(wrap):
        model, norms = mlp(), []
        model[4].register_full_backward_hook(lambda _, given, __: norms.append(given[0].norm().item()))
        net = wrap(model)
        yield from loop(model, lambda _: net(randn(4, 8)).square().sum())
        yield norms

    (cached,), texts = like_eager(program)
    assert cached.stats.checked_replays >= 4 and "the backward pass" in texts[0]
    assert "the backward pass runs eagerly" in cached.explain()


@pytest.mark.gpu("values")
@pytest.mark.parametrize("name", ["GPT2", "Llama"])
def test_a_language_model_that_returns_its_cache_has_eagers_gradients(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 500, "hidden_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}

    def program(wrap):
        config = getattr(transformers, f"{name}Config")(**sizes, intermediate_size=256)
        model = wrap(
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cuda().train()
        )
        mask = (torch.arange(64) < torch.tensor([[64], [50], [33]])).long().cuda()
        for _ in range(5):
            tokens = torch.randint(5, 500, (3, 64), device="cuda") * mask
            model.zero_grad()
            model(tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100)).loss.backward()
            yield (model,)

    trains_replayed(program)


def test_a_generator_of_ones_own():
    def program(wrap):
        linear, generator = nn.Linear(8, 8).cuda(), torch.Generator("cuda").manual_seed(5)
        net = wrap(lambda x: linear(x) * torch.rand(8, device="cuda", generator=generator))
        for step, seen in enumerate(loop(linear, lambda _: net(randn(4, 8)).sum())):
            yield *seen, torch.rand(2, device="cuda", generator=generator)
            if step == 4:
                generator.manual_seed(9)

    trains_replayed(program)


@pytest.mark.parametrize(
    ("net", "text"),
    [
        (lambda x, w: x.relu_() * w, "in place"),
        (lambda x, w: x * {w: w}[w] * (id(w) > 0), "id()"),
        (lambda x, w: (x.register_hook(lambda gradient: gradient * 2), x * w)[1], "hooks of `x`"),
    ],
)
def test_what_a_proxy_cannot_stand_for(net, text):
    def program(wrap):
        cached, weight = wrap(net), nn.Parameter(randn(8))
        for _ in STEPS:
            source = randn(8, requires_grad=True)
            x = source * 1
            (cached(x, weight) + x).sum().backward()
            yield source.grad, weight.grad

    assert text in like_eager(program)[1][0]


def test_a_pass_outlives_its_graph_and_then_frees_it():
    def program(wrap):
        model = wrap(mlp())
        for _ in range(3):
            losses = [model(randn(4, 8)).square().sum() for _ in range(4)]
            getattr(model, "clear", gc.collect)()
            for loss in losses:
                loss.backward()
                yield (model,)

    like_eager(program)


def test_no_graph_holds_a_model_that_has_gone():
    net, model = gk.graphed(lambda model, x: model(x)), mlp()
    for _ in range(5):
        net(model, randn(4, 8)).sum().backward()
    assert net.stats.entries == 2
    storage = weakref.ref(model[0].weight.untyped_storage())
    del model
    gc.collect()
    assert storage() is None and net.stats.entries == 0


@pytest.mark.parametrize("is_named", [False, True])
def test_on_a_stream_of_ones_own(is_named):
    def program(wrap):
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            model = mlp()
            net = wrap(lambda x, named: model(x))
            yield from loop(model, lambda _: net(randn(4, 8), stream if is_named else None).sum())
            stream.synchronize()

    trains_replayed(program)


def test_audits_pass():
    def program(wrap):
        model = wrap(mlp())
        yield from loop(model, lambda _: model(randn(4, 8)).square().sum(), range(10))

    assert like_eager(program, audit=4)[0][0].stats.audits >= 2


@pytest.mark.parametrize("is_inside", [False, True])
def test_backward_kernels_have_their_modules_labels(is_inside):
    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Tanh(), nn.Linear(8, 8))).cuda()
    cached = gk.graphed((lambda x: model(x).sum().backward()) if is_inside else model)
    with gk.label_modules(model):
        for _ in range(5):
            model.zero_grad()
            result = cached(randn(4, 8))
            is_inside or result.sum().backward()
    paths = {tuple(each.name for each in node.labels) for graph in cached.documents() for node in graph.nodes}
    assert {
        ("Sequential", "1", "1.0"),
        ("Sequential backward", "1 backward", "1.0 backward"),
        ("Sequential backward", "0 backward"),
    } <= paths
