"""Random PyTorch programs with reads, branches, loops, in-place writes and random numbers, against eager.

On simulated PyTorch, a script answers the reads in turn, so a repeated read would shift all later ones.
"""

import types

from hypothesis import given, settings
from hypothesis import strategies as st
from support import gpu_library, replays

import cuda_graphkit as gk

torch = gpu_library("torch")
from training_support import answering, like_eager, randn  # noqa: E402

SLOT = st.integers(0, 3)
WORK = st.sampled_from(["write", "mix", "noise", "constant", "reverse", "view", "store", "load"])
CONTROL = st.sampled_from(["if", "item", "marked", "drop", "while", "return"])
PROGRAMS = st.recursive(
    st.lists(st.tuples(WORK, SLOT, SLOT, st.just(())), min_size=1, max_size=3).map(tuple),
    lambda bodies: st.lists(
        st.tuples(st.one_of(CONTROL, WORK), SLOT, SLOT, bodies), min_size=1, max_size=3
    ).map(tuple),
    max_leaves=4,
)
CALLS, MOST_TRIPS = 20, 3


@gk.eager
def is_positive(x):
    return bool(x.sum() > 0)


def run(program, arrays, state):
    """Return whether the program has returned early."""
    for name, target, source, body in program:
        x, y = arrays[target], arrays[source]
        if name == "write":
            x.neg_()
        elif name == "mix":
            arrays[target] = x.sin() - y
        elif name == "noise":
            arrays[target] = y + torch.randn_like(y)
        elif name == "constant":
            arrays[target] = y * torch.tensor(-0.5, device="cuda")
        elif name == "reverse":
            arrays[target] = y[[3, 2, 1, 0]]
        elif name == "view":
            arrays[target] = y[:]
        elif name == "store":
            state.stored = y.cos()
        elif name == "load":
            arrays[target] = state.stored
        elif name == "while":
            for _ in range(MOST_TRIPS):
                if not arrays[source].sum() > 0:
                    break
                run(body, arrays, state)
                arrays[source] = arrays[source] - 0.25
        elif holds(name, y) and (name == "return" or run(body, arrays, state)):
            return True
    return False


def holds(name, x):
    if name == "item":
        return x.sum().item() > 0
    if name == "drop":
        return torch.rand([]) < 0.5
    return is_positive(x) if name == "marked" else x.sum() > 0


def test_random_programs():
    replayed = []

    @settings(max_examples=settings.default.max_examples // 2)
    @given(PROGRAMS, st.booleans(), st.randoms(use_true_random=True), st.sampled_from([0, 0, 3]))
    def check(statements, moves, random, audit):
        script = [random.random() < 0.3 for _ in range(40 * CALLS)]

        def program(wrap):
            state, fixed = types.SimpleNamespace(stored=randn(4)), randn(4)

            @wrap
            def step(x, y):
                arrays = [x, y, x * 2, y + 1]
                run(statements, arrays, state)
                return arrays

            with answering(*script):
                for _ in range(CALLS):
                    x = randn(4) if moves else fixed.normal_()
                    yield *step(x, randn(4)), x, state.stored
            ends.append(torch.rand([]).item())

        ends = []
        (cached,), _ = like_eager(program, audit=audit)
        assert ends[0] == ends[1]
        replayed.append(replays(cached))

    check()
    assert sum(replayed) > CALLS / 2 * len(replayed)
