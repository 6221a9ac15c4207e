"""When a new capture updates an executable, and when it gets a new one."""

import pytest
from cuda.core import LaunchConfig, Program, ProgramOptions, launch
from kernels import Vector, add, negate, square
from support import replays, until_replayed, vectors

import cuda_graphkit as gk


def test_check_graph_sees_inside_an_object(stream):
    class Plan:
        operation = staticmethod(negate)

    plan, (out, x) = Plan(), vectors()
    cached = gk.graphed(lambda plan, stream: plan.operation(out, x, stream), check="graph")
    for plan.operation, value, expected in ((negate, 3, -3), (square, 3, 9), (square, 20, 400)):
        x.write([value] * 16)
        generation = gk.next_generation()
        results = until_replayed(
            cached, lambda g=generation: cached(plan, generation=g, stream=stream) or out.read()
        )
        assert results[-2:] == [[expected] * 16] * 2
    assert cached.stats.updates == 2


def test_a_refused_update_falls_back_to_instantiating(stream):
    def repeat(x, times, stream):
        for _ in range(times):
            add(x, 1, stream)

    cached, x = gk.graphed(repeat, max_entries=1), Vector([0])
    for times in (1, 1, 1, 2, 2, 2):
        cached(x, times, stream=stream)
    assert (x.read(), cached.stats.captures, cached.stats.updates, replays(cached)) == ([9], 2, 0, 2)


@pytest.mark.gpu
def test_another_cluster_size_gets_a_new_executable(device, stream):
    if device.compute_capability < (9, 0):
        pytest.skip("needs thread block clusters")
    source = """extern "C" __global__ void size(float* out) {
        unsigned blocks;
        asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
        *out = blocks;
    }"""
    kernel = (
        Program(source, "c++", ProgramOptions(arch=f"sm_{device.arch}")).compile("cubin").get_kernel("size")
    )

    def step(size):
        launch(stream, LaunchConfig(grid=4 // size, cluster=size, block=1), kernel, out.address)

    cached, out = gk.graphed(step, stream=stream, check="graph"), Vector([0])
    assert [cached(size) or out.read()[0] for size in (2, 2, 2, 4, 4, 2)] == [2, 2, 2, 4, 4, 2]
    assert (cached.stats.captures, cached.stats.updates) == (5, 2)
