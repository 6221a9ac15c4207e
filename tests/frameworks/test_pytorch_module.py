"""A graphed module is a module."""

import copy
import io
import pickle

import pytest
from support import gpu_library, replays, until_replayed

import cuda_graphkit as gk

torch = gpu_library("torch")
nn = torch.nn
pytestmark = pytest.mark.usefixtures("device")


class Body(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.gain = 1

    def forward(self, x):
        return super().forward(x) * self.gain

    def width(self):
        return self[0].in_features


def parent_of(wrap):
    torch.manual_seed(0)
    return nn.Sequential(wrap(Body()), nn.Linear(4, 2)).cuda().eval().requires_grad_(False)


def agrees(parent, plain):
    x = torch.linspace(-1, 1, 8, device="cuda", dtype=plain[1].weight.dtype).reshape(2, 4)
    return all(torch.equal(each, plain(x)) for each in until_replayed(parent[0], lambda: parent(x)))


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_it_registers_under_the_same_keys():
    parent, plain = parent_of(gk.graphed), parent_of(lambda body: body)
    assert list(parent.state_dict()) == list(plain.state_dict())
    assert [name for name, _ in parent.named_modules()] == [name for name, _ in plain.named_modules()]
    assert agrees(parent, plain)
    state = {name: tensor + 1 for name, tensor in plain.state_dict().items()}
    for each in (parent, plain):
        each.load_state_dict(state, assign=True)
    assert agrees(parent, plain)


def test_attributes_and_methods_go_to_the_module():
    parent, plain = parent_of(gk.graphed), parent_of(lambda body: body)
    body = parent[0]
    assert agrees(parent, plain) and (body.width(), len(body), body.training) == (4, 2, False)
    body.gain = plain[0].gain = 3
    assert body.__wrapped__.gain == 3 and agrees(parent, plain)
    with pytest.raises(AttributeError, match="'Body' object has no attribute 'missing'"):
        _ = body.missing


def test_its_released_attributes():
    parent, plain = parent_of(gk.graphed), parent_of(lambda body: body)
    body = parent[0]
    assert agrees(parent, plain) and body.stats == body.cache.stats and len(body.documents()) == 1
    assert "warm-up" in body.explain()
    body.clear()
    assert body.stats.entries == 0


@pytest.mark.parametrize(
    "name", ["cache", "capture_buckets", "clear", "documents", "explain", "graphs", "stats"]
)
@pytest.mark.parametrize("own", [lambda: "text", nn.Identity, lambda: nn.Parameter(torch.ones(1))])
def test_the_modules_own_names_win(name, own):
    body, value = gk.graphed(Body()), own()
    setattr(body, name, value)
    assert getattr(body, name) is getattr(body.__wrapped__, name) is value
    assert body.__graphed__.stats.captures == 0 and "no call" in body.__graphed__.explain()


def test_a_module_that_clears_its_own_state():
    class Recurrent(nn.Module):
        def forward(self, x):
            return self.state.add_(x) * 1

        def clear(self):
            self.state = torch.zeros(2, device="cuda")

    model, x = gk.graphed(Recurrent()), torch.ones(2, device="cuda")
    model.clear()
    until_replayed(model, lambda: model(x))
    state = model.state
    model.clear()
    assert model.state is not state and model.stats.entries == 1
    model.__graphed__.clear()
    assert model.stats.entries == 0


def test_it_stays_graphed_through_to():
    parent, plain = parent_of(gk.graphed), parent_of(lambda body: body)
    assert agrees(parent, plain) and parent[0].to(torch.float64).eval() is parent[0]
    assert agrees(parent.double(), plain.double()) and agrees(parent.cpu().cuda(), plain)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)), saved_and_loaded]
)
def test_a_copy_has_its_own_weights_and_graphs(duplicate):
    parent, plain = parent_of(gk.graphed), parent_of(lambda body: body)
    assert agrees(parent, plain)
    twin = duplicate(parent)
    parent[0][0].weight.zero_()
    assert replays(twin[0]) == 0 and agrees(twin, plain)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_graphed_forward_follows_the_copy(duplicate):
    body, x = Body().cuda().eval().requires_grad_(False), torch.ones(2, 4, device="cuda")
    body.forward = gk.graphed(body.forward)
    wanted = until_replayed(body.forward, lambda: body(x))[-1]
    twin = duplicate(body)
    body.gain = 5
    assert all(torch.equal(each, wanted) for each in until_replayed(twin.forward, lambda: twin(x)))


def test_the_cache_is_reached_in_one_way_for_functions_methods_and_modules():
    class Cached(nn.Module):
        cache = stats = explain = None

        @gk.graphed
        def twice(self, x):
            return x * 2

        def forward(self, x):
            return x + 1

    x = torch.ones(2, device="cuda")
    for wrapper in (gk.graphed(torch.neg), Cached().twice, gk.graphed(Cached())):
        until_replayed(wrapper.__graphed__, lambda wrapper=wrapper: wrapper(x))
        assert wrapper.__graphed__.cache.stats.entries == 1
        wrapper.__graphed__.clear()
        assert wrapper.__graphed__.stats.entries == 0
    assert wrapper.cache is wrapper.stats is wrapper.explain is None


def test_a_modules_own_names_win_inside_another_graphed_call():
    class Scaled(nn.Module):
        cache = _cached = 1

        def forward(self, x):
            return x * 2

    inner, x = gk.graphed(Scaled()), torch.ones(2, device="cuda")
    outer = gk.graphed(lambda x: inner(x).repeat(inner.cache + inner._cached))
    assert until_replayed(outer, lambda: outer(x))[-1].shape == (4,)
    inner.cache = 2
    assert outer(x).shape == (6,)
    inner._cached = 2
    assert outer(x).shape == (8,)
