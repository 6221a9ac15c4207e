"""Random functions that read and write random object graphs, which also change between calls.

Line 1 of the contract: A graphed call returns what the eager call would, bit for bit, and leaves the same
device memory and Python objects. Otherwise it runs eagerly, and says why.
"""

import collections
import dataclasses
import itertools
import threading
import types
import warnings

from cuda.core import Buffer
from hypothesis import given
from hypothesis import strategies as st
from support import bump, filled, negated, replays, values_of, window_on

import cuda_graphkit as gk

FIELDS = ("a", "b")


class Plain:
    pass


class Slotted:
    __slots__ = FIELDS


class TaggedList(list):
    pass


@dataclasses.dataclass
class Data:
    a: object = None  # and `b` is no field


ATTRIBUTE, KEY, INDEX = (".a", ".b"), ("['a']", "['b']"), ("[0]", "[1]")
KINDS = {
    "plain": (Plain, ATTRIBUTE),
    "slotted": (Slotted, ATTRIBUTE),
    "data": (Data, ATTRIBUTE),
    "tagged": (TaggedList, ATTRIBUTE),
    "class": (lambda: type("Holder", (), {}), ATTRIBUTE),
    "module": (lambda: types.ModuleType("holder"), ATTRIBUTE),
    "local": (threading.local, ATTRIBUTE),
    "dict": (dict, KEY),
    "ordered": (collections.OrderedDict, KEY),
    "list": (lambda: [None, None], INDEX),
    "deque": (lambda: collections.deque([None, None]), INDEX),
}
NODES = 4
OFFSETS = (0, 16, 32, 4, 1, 48, 20, 16, 17)  # apart, overlapping, equal and misaligned
NUMBERS = st.integers(0, 3)
# A holder's two places each have a number, an array, or a holder. That may be itself, or shared.
LEAF = st.tuples(st.sampled_from(["number", "array", "array", "node"]), st.integers(0, NODES - 1))
NODE = st.tuples(st.sampled_from(list(KINDS)), LEAF, LEAF)
PICK = st.integers(0, 20)
STATEMENTS = {
    "add": "bump({x}, stream, {n})",
    "add a constant": "bump({x}, stream, 1)",
    "add if": "bump({x}, stream, 2 if {n} > {m} else 1)",
    "add if same": "bump({x}, stream, 2 if {x} is {y} else 1)",
    "rebind": "{x} = negated({y}, stream)",
    "swap": "{x}, {y} = {y}, {x}",
    "alias": "{x} = {y}",
    "copy a number": "{n} = {m}",
    "toggle": "{n} = 1 - {n}",
    "count": "{n} += 1",
    "collect": "results.append([negated({x}, stream), {y}, {n}])",
    "synchronise": "stream.sync()",
    "fail": "if {n} == 3: raise KeyError",
}
CHANGES = {
    "none": "pass",
    "number": "{n} = {value}",
    "new array": "{x} = filled(stream, {value})",
    "contents": "bump({x}, stream, {value})",
    "swap": "{x}, {y} = {y}, {x}",
    "alias": "{x} = {y}",
    "hold": "held.append({x})",
    "move": "held.append({x}); {x} = filled(stream, {value})",
    "view": "{x} = window({value})",
    "slide": "{x} = window(next(offsets))",
    "slide both": "{x}, {y} = window(next(offsets)), window(next(offsets))",
}


NEVER_REPLAYED = ("count", "synchronise")


def lines_from(table):
    names = [*table, *(3 * [name for name in table if name not in NEVER_REPLAYED])]
    return st.tuples(st.sampled_from(names), PICK, PICK, NUMBERS)


class World:
    """The objects of one plan, and the code that runs on them."""

    def __init__(self, plan, stream):
        self.plan, self.stream = plan, stream
        nodes = [KINDS[kind][0]() for kind, *_ in plan]
        arrays = [filled(stream, index) for index in range(NODES)]
        self.names = {
            "stream": stream,
            "filled": filled,
            "bump": bump,
            "negated": negated,
            "__name__": "world",
        }
        self.names |= {"held": [], "root": nodes[0], "number": 0, "array": filled(stream, 9)}
        self.shared = filled(stream, 5, count=64)
        self.names |= {
            "window": lambda offset: window_on(self.shared, offset),
            "offsets": itertools.cycle(OFFSETS),
        }
        for node, (kind, *leaves) in zip(nodes, plan, strict=True):
            for accessor, (sort, index) in zip(KINDS[kind][1], leaves, strict=True):
                value = {"number": index, "array": arrays[index], "node": nodes[index]}[sort]
                exec(f"node{accessor} = value", {"node": node, "value": value})
        self.places = {"number": ["number"], "array": ["array"]}
        self._find_places("root", 0, depth=3)

    def _find_places(self, path, node, depth):
        kind, *leaves = self.plan[node]
        for accessor, (sort, index) in zip(KINDS[kind][1], leaves, strict=True):
            if sort != "node":
                self.places[sort].insert(0, path + accessor)
            elif depth:
                self._find_places(path + accessor, index, depth - 1)

    def source(self, table, name, one, other, value):
        (x, y), (n, m) = (
            [each[one % len(each)], each[other % len(each)]]
            for each in map(self.places.get, ("array", "number"))
        )
        return table[name].format(x=x, y=y, n=n, m=m, value=value)

    def function(self, statements, takes_root):
        body = [
            "global number, array",
            "results = []",
            *(self.source(STATEMENTS, *each) for each in statements),
        ]
        exec(f"def step({'root' * takes_root}):\n    " + "\n    ".join([*body, "return results"]), self.names)
        return self.names["step"]

    def call(self, function, takes_root):
        try:
            self.names["held"].append(function(*[self.names["root"]] * takes_root))
        except KeyError:
            self.names["held"].append("raised")

    def state(self):
        """Each array as its value and the first place that has it, so that aliasing counts."""
        seen = {}

        def describe(value):
            if isinstance(value, list):
                return list(map(describe, value))
            return (
                (seen.setdefault(id(value), len(seen)), values_of(value))
                if isinstance(value, Buffer)
                else value
            )

        return describe(
            [eval(path, self.names) for path in (*self.places["array"], *self.places["number"], "held")]
            + [self.shared]
        )


def test_results_and_state_are_eagers(stream):
    """One plan builds two worlds. One is called through the cache, and they must stay alike."""
    counts = collections.Counter()

    @given(
        plan=st.lists(NODE, min_size=NODES, max_size=NODES),
        statements=st.lists(lines_from(STATEMENTS), min_size=1, max_size=4),
        rounds=st.lists(
            st.tuples(lines_from(CHANGES), st.sampled_from([5, 8, 3, 1]), st.booleans()),
            min_size=2,
            max_size=4,
        ),
        takes_root=st.booleans(),
        options=st.sampled_from([{}, {}, {}, {"check": "graph"}, {"audit": 3}, {"max_entries": 1}]),
    )
    def compare(plan, statements, rounds, takes_root, options):
        worlds = World(plan, stream), World(plan, stream)
        plain, other = (world.function(statements, takes_root) for world in worlds)
        cached = gk.graphed(other, stream=stream, **options)
        for change, calls, is_repeated in rounds:
            for index in range(calls):
                for world, function in zip(worlds, (plain, cached), strict=True):
                    if is_repeated or index == 0:
                        exec(world.source(CHANGES, *change), world.names)
                    world.call(function, takes_root)
                assert worlds[1].state() == worlds[0].state()
        counts.update(replayed=bool(replays(cached)), failed=bool(cached.stats.failures))
        cached.clear()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gk.EagerFallbackWarning)
        compare()
    assert counts["replayed"] >= 25 and counts["failed"] >= 5, counts
