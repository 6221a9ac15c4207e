"""The edges that `overlap=True` leaves, held against a comparison of every pair of nodes."""

import itertools

import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from cuda_graphkit.cache.features.overlap import dependencies
from cuda_graphkit.cache.features.overlap.dependencies import Access, depth_of, true_dependencies
from cuda_graphkit.cache.features.overlap.lanes import LANES, in_lanes

REGIONS = st.lists(
    st.builds(lambda first, size: (first, first + size), st.integers(0, 30), st.integers(0, 8)), max_size=2
)


@st.composite
def captures(draw):
    """Operators of a few nodes each, some of them barriers, on streams that wait for each other."""
    captured, accesses, tips = [], [], {}
    for _ in range(draw(st.integers(1, 12))):
        stream, start = draw(st.sampled_from([0, 0, 0, 1, 2])), len(captured)
        awaited = {stream, draw(st.sampled_from([stream, stream, 0, 1]))}
        for _ in range(draw(st.integers(1, 2))):
            captured.append(sorted({tips[each] for each in awaited if each in tips}))
            tips[stream], awaited = len(captured) - 1, {stream}
        if draw(st.integers(0, 7)):
            accesses.append(Access(range(start, len(captured)), draw(REGIONS), draw(REGIONS)))
    return captured, accesses


def ordered_pairs(predecessors):
    before = []
    for sources in predecessors:
        before.append({*sources, *(each for source in sources for each in before[source])})
    return {(source, target) for target, sources in enumerate(before) for source in sources}


def bytes_of(regions):
    return {address for region in regions for address in range(*region)}


def hazards(accesses, earlier, later):
    a, b = (next((each for each in accesses if node in each.nodes), None) for node in (earlier, later))
    if a is None or b is None or a is b:
        return {"barrier" if a is not b or a is None else "one operator"}
    kinds = {
        "read after write": (a.writes, b.reads),
        "write after read": (a.reads, b.writes),
        "write after write": (a.writes, b.writes),
    }
    return {kind for kind, (one, other) in kinds.items() if bytes_of(one) & bytes_of(other)}


def unordered_hazards(capture):
    captured, accesses = capture
    lost = ordered_pairs(captured) - ordered_pairs(true_dependencies(captured, accesses))
    return {kind for pair in lost for kind in hazards(accesses, *pair)}


@given(captures())
def test_every_conflicting_pair_keeps_its_order(capture):
    assert not unordered_hazards(capture)


@given(captures())
def test_every_edge_is_needed(capture):
    captured, accesses = capture
    found, in_capture = true_dependencies(captured, accesses), ordered_pairs(captured)
    pairs = ordered_pairs(found)
    for target, sources in enumerate(found):
        assert all(hazards(accesses, each, target) and (each, target) in in_capture for each in sources)
        assert pairs.isdisjoint(itertools.permutations(sources, 2))
    assert depth_of(found) <= depth_of(captured)


@pytest.mark.parametrize("kind", ["read after write", "write after read", "write after write"])
def test_dropping_one_kind_of_edge_is_caught(kind, monkeypatch):
    class Forgetful(dependencies.MemoryUse):
        def __init__(self, regions):
            self.earlier = []

        def add(self, access, nodes):
            self.earlier.append((access, nodes))
            return sum(
                others
                for other, others in self.earlier
                if hazards([other, access], other.nodes.start, access.nodes.start) - {kind}
            )

    monkeypatch.setattr(dependencies, "MemoryUse", Forgetful)
    unshrunk = settings(max_examples=2000, phases=[Phase.generate])
    assert kind in unordered_hazards(find(captures(), unordered_hazards, settings=unshrunk))


def test_the_branches_of_a_diamond_are_side_by_side():
    x, left, right = (0, 4), (4, 8), (8, 12)
    steps = [([], [x]), ([x], [left]), ([x], [right]), ([left, right], [x])]
    accesses = [Access(range(at, at + 1), *step) for at, step in enumerate(steps)]
    assert true_dependencies([[], [0], [1], [2]], accesses) == [[], [0], [0], [2, 1]]


@given(captures(), st.integers(1, 4))
def test_lanes_keep_all_needed_order_and_add_only_the_captures(capture, most):
    captured, accesses = capture
    needed = true_dependencies(captured, accesses)
    assert ordered_pairs(needed) <= ordered_pairs(in_lanes(captured, needed, most)) <= ordered_pairs(captured)


@given(captures(), st.integers(1, 3))
def test_no_more_nodes_of_one_stream_are_side_by_side_than_there_are_lanes(capture, most):
    nodes = range(len(capture[0]))
    chain = [[each - 1] if each else [] for each in nodes]
    pairs = ordered_pairs(in_lanes(chain, true_dependencies(chain, capture[1]), most))
    groups = itertools.combinations(nodes, most + 1)
    assert not any(pairs.isdisjoint(itertools.combinations(group, 2)) for group in groups)


def test_side_work_shares_a_lane_and_leaves_the_longest_path_alone():
    """As under autocast: each layer casts its weight, and a gradient hangs off it."""
    needed = []
    for layer in range(0, 60, 3):
        needed += [[], [layer, layer - 2] if layer else [layer], [layer + 1]]
    folded = in_lanes([[each - 1] if each else [] for each in range(60)], needed)
    assert depth_of(folded) == depth_of(needed) == 22
    assert needed.count([]) == 20 and folded.count([]) <= LANES
