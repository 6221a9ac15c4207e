"""Random sequences of what a training script does, against eager."""

from hypothesis import given, settings
from hypothesis import strategies as st
from support import gpu_library

torch = gpu_library("torch")
from torch import nn  # noqa: E402
from training_support import like_eager, randn  # noqa: E402

FORWARD = st.tuples(st.just("forward"), st.sampled_from([3, 3, 3, 5]), st.booleans())
BACKWARD = st.tuples(
    st.just("backward"), st.integers(0, 3), st.sampled_from([(0,), (1,), (0, 1)]), st.booleans()
)
OTHER = st.tuples(st.sampled_from(["step", "zero", "mode", "evaluate", "evict", "drop", "freeze"]))
ROUNDS = st.lists(st.one_of(FORWARD, FORWARD, BACKWARD, BACKWARD, OTHER), min_size=3, max_size=10)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.25))
        self.heads = nn.ModuleList(nn.Linear(8, 2) for _ in range(2))

    def forward(self, x):
        hidden = self.trunk(x)
        return [head(hidden) for head in self.heads]


class Script:
    def __init__(self, wrap):
        self.model, self.pending = wrap(Net().cuda()), []
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9)

    def forward(self, rows, needs_gradient):
        x = randn(rows, 4, requires_grad=needs_gradient)
        self.pending.append((x, self.model(x)))
        return self.pending[-1][1]

    def backward(self, index, heads, retains):
        if not self.pending:
            self.forward(3, False)
        index %= len(self.pending)
        x, results = self.pending[index] if retains else self.pending.pop(index)
        sum(results[head].square().sum() for head in heads).backward(retain_graph=retains)
        return [x.grad]

    def step(self):
        self.pending.clear()
        self.optimizer.step()

    def zero(self):
        self.optimizer.zero_grad()

    def mode(self):
        # Batch norm saves its statistics in evaluation, and a training step would change them unseen.
        self.pending.clear()
        self.model.train(not self.model.training)

    def evaluate(self):
        with torch.no_grad():
            return self.model(randn(3, 4))

    def evict(self):
        getattr(self.model, "clear", list)()

    def drop(self):
        del self.pending[:1]

    def freeze(self):
        self.pending.clear()
        bias = self.model.heads[0].bias
        bias.requires_grad_(not bias.requires_grad)


def test_random_sequences():
    replayed = []

    @settings(max_examples=max(settings.default.max_examples // 5, 20))
    @given(ROUNDS, st.sampled_from([1, 2, 64]))
    def check(actions, max_entries):
        def program(wrap):
            script = Script(wrap)
            for name, *args in actions * 5:
                yield script.model, *(getattr(script, name)(*args) or ())

        (cached,), _ = like_eager(program, is_exact=False, max_entries=max_entries)
        replayed.append(cached.stats.checked_replays)

    check()
    assert sum(replayed) > 5 * len(replayed)
