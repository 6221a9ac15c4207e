"""The kernels that fusion writes, run on the host against NumPy, and compiled by NVRTC."""

import shutil

import numpy as np
import pytest
from host_kernels import compile_for_the_host
from hypothesis import given, settings
from hypothesis import strategies as st

from cuda_graphkit.cache.features.fusion import compiler, source
from cuda_graphkit.cache.features.fusion.groups import groups_of
from cuda_graphkit.interop.elementwise import COPY, Formula, Step, View

SIDE, BLOCK_BYTES, GARBAGE = 8, 1024, 77
EXPRESSIONS = {"add": "{0} + {1}", "subtract": "{0} - {1}", "multiply": "{0} * {1}"}
VIEWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.T,
    "row": lambda a: a[1:2] if len(a) > 1 else a,
    "column": lambda a: a[:, -1:],
    "left": lambda a: a[:, : (a.shape[1] + 1) // 2],
    "right": lambda a: a[:, a.shape[1] // 2 :],
    "odd": lambda a: a[:, 1::2] if a.shape[1] > 1 else a,
    "above": lambda a: a[:-1] if len(a) > 1 else a,
    "below": lambda a: a[1:] if len(a) > 1 else a,
    "shifted": lambda a: a[:, 1:] if a.shape[1] > 1 else a,
    "reshaped": lambda a: a.reshape(-1, 4) if a.flags.c_contiguous and a.size % 4 == 0 else a,
}


class Program:
    """Steps over arrays in one piece of memory, each with a function that computes it in NumPy."""

    def __init__(self):
        raw = np.zeros(64 * BLOCK_BYTES, np.uint8)
        self.memory = raw[-raw.ctypes.data % BLOCK_BYTES :][: 60 * BLOCK_BYTES]
        self.steps, self.computations, self.blocks, self.free = [], [], {}, list(range(60))
        self.storages = 0

    def new(self, shape, dtype, order="C"):
        self.storages += 1
        self.blocks[block := self.free.pop(0)] = self.storages
        return np.ndarray(shape, dtype, self.memory, block * BLOCK_BYTES, order=order)

    def block_of(self, array):
        return (array.ctypes.data - self.memory.ctypes.data) // BLOCK_BYTES

    def view(self, array):
        strides = tuple(each // array.itemsize for each in array.strides)
        return View(
            array.ctypes.data, array.shape, strides, array.dtype.name, self.blocks[self.block_of(array)]
        )

    def release(self, array):
        """As the allocator does, give the block to the next array."""
        for step in self.steps:
            if step.output.storage == self.view(array).storage:
                step.last_use = len(self.steps) - 1
        self.free.insert(0, self.block_of(array))

    def add(self, name, expression, operands, out, compute, axis=None):
        formula = Formula((expression,), out.dtype.name)
        self.steps.append(Step(name, formula, tuple(map(self.view, operands)), self.view(out), axis))
        self.computations.append(lambda: np.copyto(out, compute(), casting="unsafe"))
        return out

    def binary(self, name, a, b, out=None):
        out = (
            self.new(np.broadcast_shapes(a.shape, b.shape), a.dtype, "CF"[a.flags.fnc])
            if out is None
            else out
        )
        return self.add(name, EXPRESSIONS[name], [a, b], out, lambda: getattr(np, name)(a, b.astype(a.dtype)))

    def copy(self, out, a):
        return self.add("copy", COPY, [a], out, a.copy)

    def cat(self, pieces, axis):
        out = self.new(np.concatenate(pieces, axis).shape, pieces[0].dtype)
        return self.add("cat", COPY, pieces, out, lambda: np.concatenate(pieces, axis), axis)

    def groups(self):
        expressions = {each.formula: each.formula.expressions[0] for each in self.steps}
        return list(groups_of(self.steps, range(len(self.steps)), expressions))


def fitted(a, b):
    """Cut `b` so that it broadcasts to `a`."""
    return b[tuple(slice(mine if mine <= its else 1) for mine, its in zip(a.shape, b.shape, strict=True))]


def apply(program, kind, a, b):
    if kind in EXPRESSIONS:
        return program.binary(kind, a, fitted(a, b))
    if kind in ("float16", "float32"):
        return program.copy(program.new(a.shape, kind), a)
    if kind == "cat":
        axis = int(a.shape[0] == b.shape[0])
        fits = (
            a.dtype == b.dtype and a.shape[1 - axis] == b.shape[1 - axis] and a.size + b.size <= 2 * SIDE**2
        )
        return program.cat([a, b], axis) if fits else a
    if np.shares_memory(a, b := fitted(a, b)):  # PyTorch refuses to write where an operand partly overlaps.
        return program.binary("add", a, a, out=a)
    return program.copy(a, b) if kind == "assign" else program.binary("subtract", a, b, out=a)


def program_of(instructions):
    program = Program()
    slots = [program.new((SIDE, SIDE), dtype) for dtype in ("float32", "float32", "float16", "float32")]
    for kind, target, (a, view_a), (b, view_b) in instructions:
        old, slots[target] = (
            slots[target],
            apply(program, kind, VIEWS[view_a](slots[a]), VIEWS[view_b](slots[b])),
        )
        if program.block_of(old) not in map(program.block_of, slots):
            program.release(old)
    return program, slots


SLOTS = st.integers(0, 3)
OPERANDS = st.tuples(SLOTS, st.sampled_from(["whole"] * 4 + [*VIEWS]))
KINDS = st.sampled_from([*EXPRESSIONS, "float16", "float32", "cat", "assign", "in place"])
PROGRAMS = st.lists(st.tuples(KINDS, SLOTS, OPERANDS, OPERANDS), min_size=2, max_size=12)


def results_of(program, slots, calls):
    program.memory[:] = GARBAGE
    for block in range(4):
        dtype = "float16" if block == 2 else "float32"
        values = np.random.default_rng(block).normal(size=SIDE**2).astype(dtype).view(np.uint8)
        program.memory[block * BLOCK_BYTES :][: len(values)] = values
    with np.errstate(all="ignore"):
        for call in calls:
            call()
    return [np.nan_to_num(each, nan=GARBAGE).tobytes() for each in slots]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize("fewest_for_vectors", [1, 1 << 16])
@settings(max_examples=max(6, settings.default.max_examples // 16))
@given(batch=st.lists(PROGRAMS, min_size=12, max_size=12))
def test_random_programs_equal_numpy(batch, fewest_for_vectors, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(source, "FEWEST_FOR_VECTORS", fewest_for_vectors)
    programs = [(program, slots, program.groups()) for program, slots in map(program_of, batch)]
    kernels = [group.kernel for *_, groups in programs for group in groups]
    launchers = iter(compile_for_the_host(kernels, tmp_path_factory.mktemp("kernels")))
    for program, slots, groups in programs:
        fused = [(group.steps, next(launchers)) for group in groups]
        for is_reversed in False, True:
            calls = list(program.computations)
            for steps, launch in reversed(fused):
                calls[steps.start : steps.stop] = [lambda launch=launch, order=is_reversed: launch(order)]
            assert results_of(program, slots, calls) == results_of(program, slots, program.computations)


def rotary():
    program = Program()
    x, scale = program.new((SIDE, SIDE), "float16"), program.new((1, SIDE), "float16")
    negated = program.binary("subtract", x[:, 4:], x[:, :4])
    joined = program.cat([negated, x[:, :4]], 1)
    program.binary("multiply", joined, scale)
    program.release(negated), program.release(joined)
    return program


def test_results_that_nothing_reads_are_not_stored():
    (group,) = (program := rotary()).groups()
    assert group.steps == range(3) and group.kernel.writes == [program.steps[-1].output.span()]
    assert group.kernel.name == "graphkit_fused_subtract_cat_multiply"


def test_a_kernel_never_stores_what_its_other_threads_load():
    program = Program()
    u = program.new((SIDE, SIDE), "float32")
    total = program.binary("add", u[:-2], u[2:])
    program.binary("multiply", total, total, out=total)
    program.copy(u[1:-1], total)
    program.release(total)
    assert [each.steps for each in program.groups()] == [range(2)]


def test_large_arrays_get_vectors_and_no_division():
    shape, strides = (4096, 4096), (4096, 1)
    a, b, c = (View(at << 32, shape, strides, "bfloat16", at) for at in (1, 2, 3))
    formula = Formula(("{0} * {0}",), "bfloat16")
    steps = [Step("mul", formula, (a,), b, last_use=1), Step("mul", formula, (b,), c)]
    ((_, kernel),) = groups_of(steps, [0, 1], {formula: formula.expressions[0]})
    uses = [line for line in kernel.source.splitlines() if "(p0 +" in line or "(p1 +" in line]
    assert len(uses) == 2 and all("Vector<bf16, 8>" in line and "+ (i0 * 8u)" in line for line in uses)


@pytest.fixture
def fresh_compiler(device, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiler.forget_compilations()
    return compiler.Compiler(1)


def test_a_kernel_is_compiled_once_and_again_if_its_file_is_damaged(fresh_compiler, tmp_path):
    def compilations():
        compiler.forget_compilations()
        return [each.result()[:4] for each in fresh_compiler.request([kernel, kernel])]

    ((_, kernel),) = rotary().groups()
    assert compilations() == [b"\x7fELF"] and compilations() == []
    (file,) = (tmp_path / "cuda_graphkit" / "kernels").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert compilations() == [b"\x7fELF"] and compilations() == []


def test_kernels_compile_without_a_writable_cache(fresh_compiler, tmp_path):
    (tmp_path / "cuda_graphkit").write_text("not a folder")
    (compilation,) = fresh_compiler.request(each.kernel for each in rotary().groups())
    assert compilation.result().startswith(b"\x7fELF")
