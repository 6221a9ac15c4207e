"""PyTorch code that reads to the host, uploads constants or draws on the host, replayed unedited.

On a GPU the inputs decide what a read returns. On simulated PyTorch, `answering` does.
"""

import contextlib
import types

import numpy as np
import pytest
from support import gpu_library, line_of, replays, settle

import cuda_graphkit as gk

torch = gpu_library("torch")
from torch import nn  # noqa: E402
from training_support import answering, like_eager, loop, mlp, randn, trains_replayed  # noqa: E402

SIGNS = [1] * 4 + [-1, 1, -1, -1, 1, 1, -1, 1, -1, -1, -1, 1]


def signed(sign):
    return randn(8).abs() * sign


def replays_like_eager(program, least, **options):
    (cached,), texts = like_eager(program, **options)
    assert texts == [] and replays(cached) >= least, (cached.stats, cached.explain())
    return cached


CONDITIONS = {
    "bool": lambda x: x.sum() > 0,
    "item": lambda x: x.sum().item() > 0,
    "float": lambda x: float(x.sum()) > 0,
    "tolist": lambda x: (x[:1] > 0).tolist()[0],
    "cpu": lambda x: (x > 0).all().cpu(),
    "numpy": lambda x: (x[::2] > 0).cpu().numpy().all(),
}


@pytest.mark.parametrize("options", [{}, {"audit": 3}, {"strict": True}, {"overlap": True}])
@pytest.mark.parametrize("name", CONDITIONS)
def test_a_branch_runs_no_kernel_twice(name, options):
    def program(wrap):
        state, is_positive = types.SimpleNamespace(total=torch.zeros(8, device="cuda")), CONDITIONS[name]

        @wrap
        def step(x):
            state.total += x
            noisy = x + torch.rand_like(x)
            if is_positive(x):
                return noisy.sin() + torch.rand_like(x), "up"
            state.total *= 0.5
            return noisy.cos(), "down"

        for sign in SIGNS:
            with answering(sign > 0):
                out, word = step(signed(sign))
            assert word == ("up" if sign > 0 else "down")
            yield out, state.total

    cached = replays_like_eager(program, 10, **options)
    assert "path 2, replayed" in cached.explain() and cached.stats.entries == 2
    assert "not used" not in cached.explain()


def test_a_loop_whose_trip_count_changes():
    counts = [3, 3, 3, 3, 1, 5, 1, 5, 0, 3, 5, 1, 0, 0, 5, 3, 1]

    def program(wrap):
        @wrap
        def shrink(x):
            trips = 0
            while x.max() > 1:
                x, trips = x / 2, trips + 1
            return x, trips

        start = torch.empty(8, device="cuda")
        for count in counts:
            with answering(*[True] * count, False):
                x, trips = shrink(start.fill_(0.75 * 2**count))
            assert trips == count
            yield (x,)

    replays_like_eager(program, 9)


def test_an_assertion_that_fails_leaves_what_eager_leaves():
    def program(wrap):
        total = torch.zeros(8, device="cuda")

        @wrap
        def step(x):
            total.add_(x)
            torch._assert((x > 0).all(), "negative")
            total.mul_(2)

        for sign in SIGNS[:8]:
            failure = (
                pytest.raises(AssertionError, match="negative") if sign < 0 else contextlib.nullcontext()
            )
            with answering(sign > 0), failure:
                step(signed(sign))
            yield (total,)

    replays_like_eager(program, 2)


def test_a_number_that_is_only_returned_may_change():
    def program(wrap):
        @wrap
        def step(x):
            return {"twice": x * 2, "sum": x.sum().item()}

        for value in range(8):
            with answering(8.0 * value):
                out = step(torch.full((8,), float(value), device="cuda"))
            assert out["sum"] == 8 * value and type(out["sum"]) is float
            yield (out["twice"],)

    assert replays_like_eager(program, 5).stats.captures == 1


def test_a_value_that_keeps_changing_is_named_once():
    def program(wrap):
        normalised = wrap(lambda x: x / x.max().item())
        for value in range(1, 40):
            with answering(float(value)):
                yield (normalised(torch.full((8,), float(value), device="cuda")),)

    (cached,), (text,) = like_eager(program)
    assert line_of(program, ".item()") + "it reads a value to the host that keeps changing" in text
    assert not cached.stats.captures


def test_a_value_that_begins_to_change_ends_in_eager_calls_with_bounded_memory():
    reserved = []

    def program(wrap):
        normalised = wrap(lambda x: x.exp() / x.max().item())
        for value in [1] * 6 + list(range(2, 60)):
            with answering(float(value)):
                yield (normalised(torch.full((8,), float(value), device="cuda")),)
            reserved.append(torch.cuda.memory_reserved())

    (cached,), (text,) = like_eager(program)
    settle()
    assert line_of(program, ".item()") in text and "keeps changing" in text
    assert (
        replays(cached) >= 2 and cached.stats.entries == 0 and max(reserved[64:]) <= reserved[70] + (8 << 20)
    )


CONSTANTS = {
    "a scalar": lambda x: torch.where(x > 0, x, torch.tensor(0.5, device=x.device)),
    "a list": lambda x: x * torch.tensor([1.0, 2.0] * 4, device=x.device),
    "an index": lambda x: x.view(2, 4)[:, [-2, 0]],
    "made on the host": lambda x: x + torch.arange(8).to(x.device),
    "from NumPy": lambda x: x + torch.from_numpy(np.linspace(0, 1, 8)).to(x),
    "changed in place": lambda x: torch.tensor([1.0] * 8, device=x.device).add_(x),
    "assigned": lambda x: x.clone().index_put_((torch.tensor([1, 3]),), torch.tensor(7.0)),
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_an_upload_is_a_constant(name):
    def program(wrap):
        step = wrap(CONSTANTS[name])
        for _ in range(6):
            yield (step(randn(8)),)

    replays_like_eager(program, 4)


@pytest.mark.gpu("values")
def test_a_constant_follows_the_state_that_it_is_made_from():
    def program(wrap):
        weights = [1.0] * 8
        step = wrap(lambda x: x * torch.tensor(weights, device=x.device))
        for weights[2] in [2.0] * 4 + [3.0] * 4 + [2.0]:
            yield (step(randn(8)),)

    replays_like_eager(program, 4)


@pytest.mark.gpu("values")
@pytest.mark.parametrize(
    "select", [lambda x: x[x > 0], lambda x: x.view(2, 4).gt(0).nonzero(), lambda x: torch.where(x > 0)[0]]
)
def test_the_size_of_a_selection_is_a_branch(select):
    def program(wrap):
        step = wrap(select)
        for count in [3] * 5 + [0, 5, 3, 0, 5] * 3:
            x = randn(8).abs()
            x[torch.randperm(8, device="cuda")[count:]] *= -1
            out = step(x)
            yield out, torch.tensor(out.stride() if out.numel() else ())

    replays_like_eager(program, 10)


@pytest.mark.gpu("values")
@pytest.mark.parametrize("operator", [torch.unique, torch.bincount, lambda x: x.repeat_interleave(x)])
def test_a_read_inside_an_operator(operator):
    def program(wrap):
        step = wrap(lambda x: operator(x + 1) * 2)
        for count in [3] * 5 + [2, 5, 3, 2, 5] * 2:
            yield (step(torch.arange(8, device="cuda") % count),)

    like_eager(program)


class LayerDrop(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([mlp(), mlp()])

    def forward(self, x):
        for layer in self.layers:
            if torch.rand([]) < 0.3:
                continue
            x = layer(x)
        return x.tanh()


def test_a_host_draw_is_made_on_every_call():
    def program(wrap):
        model = wrap(LayerDrop())
        for seen in loop(model, lambda _: model(randn(4, 8, requires_grad=True)).square().sum(), range(40)):
            yield seen
            draws.append(torch.rand([]).item())

    draws = []
    assert "draws a number that gives True" in trains_replayed(program, at_least=15).explain()
    assert draws[:40] == draws[40:]


def test_a_host_draw_that_reaches_the_device_keeps_the_call_eager():
    def program(wrap):
        step = wrap(lambda x: x * torch.rand([]))
        for _ in range(6):
            yield (step(randn(8)),)

    (cached,), (text,) = like_eager(program)
    assert "random numbers on the host" in text and not replays(cached)


def test_gradients_flow_through_either_branch():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.up, self.down = mlp(), mlp(), mlp(0.0)

        def forward(self, x):
            hidden = self.before(x)
            return self.up(hidden) if x.sum() > 0 else self.down(hidden) * hidden

    def program(wrap):
        model = wrap(Gated())

        def loss_of(sign):
            with answering(sign > 0):
                return model(randn(4, 8).abs() * sign).square().sum()

        yield from loop(model, loss_of, SIGNS + SIGNS)

    trains_replayed(program, at_least=16)


def test_a_whole_training_step_that_skips_its_update():
    def program(wrap):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            if x.sum() > 0:
                optimizer.step()
            return loss.detach()

        for sign in SIGNS:
            with answering(sign > 0):
                yield step(randn(4, 8).abs() * sign), model, *model.parameters()

    replays_like_eager(program, 6)


@pytest.mark.parametrize(("trains", "overlap"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("name", ["BertConfig", "LlamaConfig"])
def test_transformers_chooses_eagers_attention_for_each_mask(name, trains, overlap):
    transformers = gpu_library("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, name)(vocab_size=100, **sizes)

    def program(wrap):
        model = wrap(transformers.AutoModel.from_config(config, dtype=torch.bfloat16).cuda().train(trains))
        for sign in SIGNS:
            ids = torch.randint(100, (2, 32), device="cuda")
            mask = (torch.arange(32, device="cuda") < (32 if sign > 0 else 20)).long().repeat(2, 1)
            with answering(sign > 0), torch.set_grad_enabled(trains):
                out = model(input_ids=ids, attention_mask=mask).last_hidden_state
            yield (out,)

    assert "not used" not in replays_like_eager(program, 7, overlap=overlap).explain()


def test_code_that_goes_on_to_ask_about_other_devices():
    def is_capturing():
        try:
            if not torch.cuda.is_current_stream_capturing():
                raise RuntimeError("This build cannot tell whether an XPU is capturing.")
            return True
        except RuntimeError:
            return False

    def program(wrap):
        step = wrap(lambda x: x.sin() if is_capturing() else x.cos())
        for _ in range(6):
            yield (step(randn(8)),)

    replays_like_eager(program, 4)


def test_the_documents_and_the_explanation_of_a_program_with_reads():
    @gk.graphed
    def step(x):
        return x.sin() if x.sum() > 0 else x.cos()

    for sign in SIGNS:
        with answering(sign > 0):
            step(signed(sign))
    place = line_of(step.__wrapped__, "x.sum()").rstrip(": ")
    assert f"{place} reads True" in step.explain() and f"{place} reads False" in step.explain()
    names = [" ".join(str(node.params) for node in graph.nodes) for graph, _ in step.graphs()]
    assert len(step.documents()) == len(names) == 4
    assert "reduce" in names[0] and "sin" in names[1] and "cos" in names[3]


@pytest.mark.gpu("CUPTI")
def test_a_profile_shows_the_time_at_a_read():
    step, x = gk.graphed(lambda x: x.sin() if x.sum() > 0 else x.cos()), signed(1)
    with gk.profile() as profile:
        for _ in range(6):
            step(x)
    (row,) = profile.report().breaks
    assert row.name.startswith("the read at test_reads.py:") and row.runs == 5 and row.median > 0
