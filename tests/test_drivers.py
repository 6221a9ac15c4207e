"""What depends on the driver's version, or on there being none. Each needs a process of its own."""

import os

import pytest
from backend import has_gpu
from support import run_python


def without_simulation():
    return " ".join(each for each in os.environ.get("LD_PRELOAD", "").split() if "fakecuda" not in each)


NO_CUPTI = """
    import cuda.pathfinder
    def missing(name, load=cuda.pathfinder.load_nvidia_dynamic_lib):
        if name == "cupti":
            raise cuda.pathfinder.DynamicLibNotFoundError(name)
        return load(name)
    cuda.pathfinder.load_nvidia_dynamic_lib = missing
"""


@pytest.mark.simulated
@pytest.mark.parametrize("version", ["13000", "13010"])
def test_identity_on_older_drivers(version):
    done = run_python(
        "-m",
        "pytest",
        "-q",
        "-x",
        "tests/graph",
        "tests/profiling/test_correlation.py",
        env={"FAKECUDA_VERSION": version},
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.simulated
def test_without_ids_the_cache_works_and_the_error_says_what_to_install():
    code = """
    import cuda.core, cuda_graphkit as gk, kernels
    from cuda_graphkit.cli import main
    device = cuda.core.Device(); device.set_current()
    stream, x, add = device.create_stream(), kernels.Vector([0]), gk.graphed(kernels.add, audit=2)
    for _ in range(5):
        add(x, 1, stream=stream)
    print(x.read(), add.stats.checked_replays, main(["doctor"]))
    builder = stream.create_graph_builder().begin_building()
    gk.label("lost")(kernels.add)(x, 1, builder)
    gk.wrap(builder.end_building()).id
    """
    done = run_python(code=NO_CUPTI + code, env={"FAKECUDA_VERSION": "13000"})
    assert "[5.0] 3 1" in done.stdout and "pip install nvidia-cuda-cupti" in done.stdout
    assert "UnavailableError: Graph IDs need a driver for CUDA 13.1" in done.stderr
    assert "stays unlabelled" in done.stderr


def test_a_repr_and_a_nodes_update_load_no_cupti(monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", without_simulation())
    code = """
    import cuda.core, kernels, support
    device = cuda.core.Device(); device.set_current()
    stream, x = device.create_stream(), kernels.Vector([0])
    kernels.compiled()
    graph = support.chain(stream, x, 1)
    exe = graph.instantiate()
    exe.update_node(graph.nodes[0], grid=2)
    print(graph, exe, graph.nodes, "libcupti" in open("/proc/self/maps").read())
    """
    done = run_python(code=code, env={"FAKECUDA_VERSION": "13000"})
    assert done.stdout.endswith("kernel add>,) False\n") and "0x" not in done.stdout, done.stderr


def test_doctor(driver_version):
    done = run_python(code="from cuda_graphkit.cli import main; exit(main(['doctor']))")
    assert done.returncode == 0
    assert ("from CUPTI" if driver_version < 13010 else "from the driver") in done.stdout


@pytest.mark.simulated
def test_without_a_driver(monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH")
    monkeypatch.setenv("LD_PRELOAD", without_simulation())
    if has_gpu():
        pytest.skip("there is a real driver")
    done = run_python("-m", "cuda_graphkit", "doctor")
    assert done.returncode == 1 and "Install an NVIDIA driver" in done.stdout
    assert "CUPTI needs a CUDA driver" in done.stdout  # Some releases crash if they are called without one.
    done = run_python(code="import cuda_graphkit as gk; print(gk.graphed(lambda x: x + 1)(1))")
    assert done.stdout == "2\n" and "runs eagerly: No CUDA driver" in done.stderr


def test_importing_loads_nothing_heavy(monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", without_simulation())
    done = run_python(
        code="import sys, cuda_graphkit; print(*sys.modules); print(open('/proc/self/maps').read())"
    )
    loaded = done.stdout.split()
    assert "cuda_graphkit" in loaded
    assert not {"torch", "cupy", "numba", "numpy", "cuda.core", "rich"} & set(loaded)
    assert "libcupti" not in done.stdout and "libcuda.so" not in done.stdout


def test_demo():
    done = run_python("examples/demo.py")
    assert done.returncode == 0, done.stderr
    assert "square(3) = 9" in done.stdout and " us " not in done.stdout
