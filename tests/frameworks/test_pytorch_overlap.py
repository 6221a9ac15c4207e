"""Overlapped graphs of PyTorch's operators. Here they always win their trials, so that they get tested."""

import random

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from rerunning import recorded, succeeds
from support import ROOT, gpu_library

import cuda_graphkit as gk
from cuda_graphkit.cache.features.overlap import dependencies, rewrite
from cuda_graphkit.cache.features.passes import state as rules

torch = gpu_library("torch")
from training_support import like_eager, randn  # noqa: E402

nn = torch.nn
pytestmark = pytest.mark.usefixtures("device")
CALLS = 12


@pytest.fixture(autouse=True)
def overlap_wins(monkeypatch):
    for name, value in {"LEAST_GAIN": 0, "SAMPLES": 1, "MOST_DEPTH": 1, "MOST_MEMORY": 100}.items():
        monkeypatch.setattr(rules, name, value)


def is_overlapped(cached):
    return "overlap: in use" in cached.explain()


@pytest.fixture
def delays(monkeypatch, stream):
    """Holds up random nodes of each overlapped graph, by a kernel that only they wait for."""
    import numpy as np
    from cuda.bindings import driver
    from kernels import checked, enqueue

    rewire, chance = rewrite._rewire, random.Random(0)
    with gk.capture(stream) as slow:
        enqueue("spin", stream, np.int64(200_000))

    def rewire_with_delays(logged):
        rewire(logged)
        graph, without_delays = logged.graph, logged.predecessors()
        logged.predecessors = lambda: without_delays
        for node in (each for each in logged.nodes if chance.random() < 0.3):
            sources = [each.handle for each in node.predecessors]
            delay = checked(driver.cuGraphAddChildGraphNode(graph.handle, sources, len(sources), slow.handle))
            graph._change_edges([], [(int(delay), int(node.handle), 0, 0, 0)])

    monkeypatch.setattr(rewrite, "_rewire", rewire_with_delays)


# Each takes two 8 x 8 tensors, and gives another or changes the first.
OPERATIONS = {
    "add": lambda a, b: a + b,
    "sine": lambda a, b: a.sin(),
    "product": lambda a, b: (a @ b).tanh(),
    "transposed": lambda a, b: a.t(),
    "reduction": lambda a, b: b - a.mean(0),
    "softmax": lambda a, b: a.softmax(1),
    "sort": lambda a, b: a.sort(0).values,
    "halves": lambda a, b: torch.cat([a[:4], b[4:]]),
    "noise": lambda a, b: torch.rand_like(a),
    "scale in place": lambda a, b: a.mul_(0.75),
    "a row in place": lambda a, b: (a[2].add_(b.sum(1).cos()), a)[1],
    "copy": lambda a, b: a.copy_(b.flip(0)),
    "out": lambda a, b: torch.cos(b.clone(), out=a),
    "foreach": lambda a, b: (torch._foreach_mul_([a], 0.5), a)[1],
    "statistics": lambda a, b: nn.functional.batch_norm(
        b.clone(), a.view_as(a)[0].contiguous(), b.new_ones(8), training=True
    ),
}
SLOTS = st.integers(0, 5)
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(sorted(OPERATIONS)), SLOTS, SLOTS, SLOTS), min_size=4, max_size=16
)


def equals_eager(steps):
    def step(x, state):
        values = [x, state[:8], state[4:12], state[12:], x * 2, x.cos()]
        for name, out, a, b in steps:
            values[out] = OPERATIONS[name](values[a], values[b])
        return [each + 0 for each in values]

    def seen(function):
        torch.manual_seed(0)
        state = randn(20, 8)
        return torch.stack([torch.cat([*function(randn(8, 8), state), state]) for _ in range(CALLS)])

    cached = gk.graphed(step, overlap=True)
    found = seen(cached)
    assert "overlap: in use" in cached.explain() or "being tried" in cached.explain()
    return torch.equal(found, seen(step))


@settings(max_examples=30, phases=[Phase.generate])
@given(steps=PROGRAMS)
def test_random_programs_equal_eager_with_delays_in_random_nodes(steps, delays):
    assert equals_eager(steps)


@pytest.mark.gpu("values")
def test_without_the_edges_from_reads_to_writes_that_test_fails(delays, monkeypatch):
    class Forgetful(dependencies.MemoryUse):
        def add(self, access, nodes):
            self._users = list(self._writers)
            return super().add(access, nodes)

    monkeypatch.setattr(dependencies, "MemoryUse", Forgetful)
    chance = random.Random(0)
    programs = (
        [(chance.choice(sorted(OPERATIONS)), *chance.choices(range(6), k=3)) for _ in range(16)]
        for _ in range(40)
    )
    assert not all(map(equals_eager, programs))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.1)) for _ in range(3)
        )

    def forward(self, x):
        return sum(part(x) for part in self.parts)


def synchronised(*values):
    torch.cuda.synchronize()
    return values


@pytest.mark.parametrize("audit", [0, 4])
def test_a_whole_training_step(audit, request):
    if not audit:
        request.getfixturevalue("delays")

    def program(wrap):
        model = Branches().cuda()
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)

        @wrap
        def step(x):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            return loss.detach()

        for _ in range(2 * CALLS):
            yield synchronised(step(randn(8, 32)), model, *model.parameters())

    (cached,), texts = like_eager(program, overlap=True, audit=audit)
    assert is_overlapped(cached) and not texts, cached.explain()


def test_a_model_under_autograd(delays):
    def program(wrap):
        model = Branches().cuda()
        wrapped = wrap(model)
        for _ in range(2 * CALLS):
            (out := wrapped(randn(8, 32))).square().mean().backward()
            yield synchronised(out, model)

    (cached,), texts = like_eager(program, overlap=True)
    assert is_overlapped(cached) and "overlap in the backward pass: in use" in cached.explain() and not texts


def test_the_users_own_streams_and_a_marked_function(delays):
    def program(wrap):
        side, seen = torch.cuda.Stream(), []
        note = gk.eager(lambda y: seen.append(y.sum().item()))

        @wrap
        def step(x):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                left = x.sin().exp()
            right = x.cos() + x.tanh()
            torch.cuda.current_stream().wait_stream(side)
            note(total := left + right)
            return total.sin() * total.cos()

        for _ in range(CALLS):
            yield step(randn(64)), len(seen), seen[-1]

    (cached,), texts = like_eager(program, overlap=True)
    assert is_overlapped(cached) and not texts, cached.explain()


def test_a_custom_operator_and_another_librarys_kernel_are_barriers(delays):
    cupy = pytest.importorskip("cupy")
    hidden = torch.zeros(64, device="cuda")

    @torch.library.custom_op("overlap_test::count", mutates_args=())
    def count(x: torch.Tensor) -> torch.Tensor:
        return x + hidden.add_(1)

    def program(wrap):
        hidden.zero_()
        view = cupy.from_dlpack(hidden)

        @wrap
        def step(x):
            before, counted, after = hidden.sin(), count(x), hidden.cos()
            cupy.multiply(view, 0.5, out=view)
            return before + counted + after + hidden

        for _ in range(CALLS):
            yield synchronised(step(randn(64)))

    (cached,), _ = like_eager(program, overlap=True)
    assert is_overlapped(cached) and "overlap_test::count (1)" in cached.explain(), cached.explain()
    assert "cupy_multiply" in cached.explain()


@pytest.mark.gpu("cuBLAS, whose small products use no workspace")
def test_labels_documents_and_profiles_follow_the_overlapped_graph():
    model, x = Branches().cuda().eval().requires_grad_(False), randn(8, 32)
    cached = gk.graphed(model, overlap=True)
    with gk.label_modules(model):
        for _ in range(CALLS):
            synchronised(cached(x))
        assert is_overlapped(cached), cached.explain()
        (document,) = cached.documents()
        with gk.profile() as prof:  # without the labels' hooks, it would be another call
            synchronised([cached(x) for _ in range(5)])
    assert len(document.nodes) - len({edge.target for edge in document.edges}) >= 3
    report = prof.report()
    assert report.counts.unresolved == 0 and {row.runs for row in report.nodes} == {5}
    activations = {
        node.labels[-1].name for node in document.nodes if node.kernel and "Gelu" in node.kernel.name
    }
    assert activations == {f"parts.{index}.2" for index in range(3)}
    assert activations <= {row.label[-1] for row in report.nodes if row.label}


@pytest.mark.gpu("CUPTI")
def test_an_overlapped_graph_reruns_as_a_repro(tmp_path):
    recording = recorded(tmp_path, "wide_graph", script=ROOT / "tests/frameworks/framework_programs.py")
    assert "bit for bit" in succeeds("run", recording, "--execution", 2)
