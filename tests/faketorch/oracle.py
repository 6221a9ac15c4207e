"""Holds a graphed program against its eager self, where kernels compute nothing.

Each step must launch eager's kernels with eager's grids, in an order that eager allows, and must leave the
generators where eager does. Arguments are not compared, since addresses differ and structs have padding.
"""

import collections
import contextlib
import re
import warnings
from typing import NamedTuple

import torch

import cuda_graphkit as gk
from faketorch.controls import Launch, launches

# What the cache may launch besides: copies of inputs, results and gradients, and a graph's seed and offset.
BOOKKEEPING = re.compile(r"^mem(cpy|set)$|direct_copy_kernel|CopyFunctor|4CopyI|FillFunctorIlE")
MOST_ORDERS_TRIED = 100_000


class Step(NamedTuple):
    launches: list[Launch]
    generators: list[tuple[int, int]]


def without_preparation(launched):
    """Before a capture, the cache fills a 16 x 16 matrix and multiplies twice, for cuBLAS's workspaces."""
    kept = []
    for launch in launched:
        kept.append(launch)
        products = [each for each in kept[-2:] if "cublas" in each.name and each.shape[:3] == (16, 16, 1)]
        if len(kept) > len(products) == 2 and re.search("FillFunctor|^memset$", kept[-3].name):
            del kept[-3:]
    return kept


def run_steps(program):
    """Run a generator to its end. Each `yield` ends a step, and so does the end."""
    steps, end = [], object()
    while True:
        with launches() as launched:
            seen = next(program, end)
        yielded = [each for each in seen if isinstance(each, torch.Generator)] if type(seen) is tuple else []
        generators = (*torch.cuda.default_generators, *yielded)
        states = [
            (each.initial_seed(), each.get_offset()) for each in generators if each.device.type == "cuda"
        ]
        steps.append(Step(without_preparation(launched), states))
        if seen is end:
            return steps


@contextlib.contextmanager
def a_buffer_for_each_tensor():
    """Without PyTorch's caching allocator, two launches share a buffer only if they share a tensor."""
    torch.cuda.init()
    torch.cuda.memory.caching_allocator_enable(False)
    try:
        yield
    finally:
        torch.cuda.memory.caching_allocator_enable(True)


def dependencies(eager, used):
    """For each of eager's launches, a bit mask of the earlier ones that it must follow.

    A launch is taken to write the buffers that are not yet in `used`, or else its first, which is where
    element-wise kernels, products and copies have their result. It is taken to read the others.
    """
    writer, readers, masks = collections.defaultdict(int), collections.defaultdict(int), []
    for index, launch in enumerate(eager):
        written = set(launch.buffers) - used or set(launch.buffers[:1])
        mask = 0
        for buffer in launch.buffers:
            mask |= writer[buffer] | (readers[buffer] if buffer in written else 0)
        masks.append(mask)
        for buffer in launch.buffers:
            readers[buffer] |= mask | 1 << index
            if buffer in written:
                writer[buffer] = mask | 1 << index
        used.update(launch.buffers)
    return masks


def _kinds(launched):
    return [(each.name, each.shape) for each in launched]


def _listed(kinds):
    return "".join(f"\n  {count} x {name[:200]} {shape}" for (name, shape), count in kinds.items())


def _first_out_of_order(eager, masks, graphed):
    """Search for a pairing of `graphed` with `eager` that respects the masks. Many launches are alike."""
    candidates, wanted = collections.defaultdict(list), 0
    for index, kind in enumerate(eager):
        if not BOOKKEEPING.search(kind[0]):
            candidates[kind].append(index)
            wanted |= 1 << index
    graphed = [kind for kind in graphed if kind in candidates]
    pending, tried, furthest = [0], set(), 0
    while pending and len(tried) < MOST_ORDERS_TRIED:
        done = pending.pop()
        if done == wanted:
            return None
        if done not in tried:
            tried.add(done)
            furthest = max(furthest, done.bit_count())
            for index in reversed(candidates[graphed[done.bit_count()]]):
                if not done >> index & 1 and not masks[index] & wanted & ~done:
                    pending.append(done | 1 << index)
    return graphed[furthest]


def difference(eager, graphed, used):
    """Say how one step's launches depart from eager's, or return None. `used` is as for `dependencies`."""
    masks, eager, graphed = dependencies(eager, used), _kinds(eager), _kinds(graphed)
    wanted, found = collections.Counter(eager), collections.Counter(graphed)
    missing = {kind: count for kind, count in (wanted - found).items() if kind[0] != "memcpy"}
    extra = {kind: count for kind, count in (found - wanted).items() if not BOOKKEEPING.search(kind[0])}
    if missing or extra:
        return f"only eager launched:{_listed(missing)}\nonly the graphed program launched:{_listed(extra)}"
    early = _first_out_of_order(eager, masks, graphed)
    return early and f"this ran before a launch that it depends on:{_listed({early: 1})}"


def assert_same_steps(eager, graphed):
    assert len(graphed) == len(eager)
    assert any(step.launches for step in eager), "the program launched nothing"
    used = set()
    for number, (wanted, found) in enumerate(zip(eager, graphed, strict=True)):
        problem = difference(wanted.launches, found.launches, used)
        assert not problem, f"step {number}: {problem}"
        assert found.generators == wanted.generators, (
            f"step {number}: the generators are at {found.generators}, and eager's at {wanted.generators}"
        )


def launches_like_eager(program, **options):
    """Run the generator `program(wrap)` plainly and with `gk.graphed(..., **options)`, and compare each step.

    Generators of its own that the program yields in a tuple are compared too.
    Returns the wrappers that it made, and the texts of the warnings.
    """
    made = []

    def wrap(function, **more):
        made.append(gk.graphed(function, **options, **more))
        return made[-1]

    torch.manual_seed(0)
    with a_buffer_for_each_tensor():
        eager = run_steps(program(lambda function, **more: function))
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gk.EagerFallbackWarning)
        graphed = run_steps(program(wrap))
    assert_same_steps(eager, graphed)
    return made, [str(each.message) for each in caught if each.category is gk.EagerFallbackWarning]
