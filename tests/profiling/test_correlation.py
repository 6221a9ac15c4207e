"""Live profiles: each record gets its own label, or none."""

import ctypes

import pytest
from cuda.bindings import driver
from kernels import Vector, add, checked, negate
from support import chain, run_python, until_replayed

import cuda_graphkit as gk
from cuda_graphkit._cupti import images, library
from cuda_graphkit.profiling import trace
from cuda_graphkit.profiling.report import report_of_files


def runs(report):
    return {"/".join(row.label): row.runs for row in report.nodes}


def labelled(stream, x, name):
    with gk.label(name):
        return chain(stream, x, 1)


def test_one_kernel_under_three_labels_among_plain_launches(stream):
    x = Vector([0, 0])
    with gk.capture(stream) as graph:
        for name in "abc":
            with gk.label(name):
                add(x, 1, stream)
        with gk.label("copy"):
            checked(driver.cuMemcpyAsync(x.address, x.address + 4, 4, stream.handle))
        with gk.label("fill"):
            checked(driver.cuMemsetD32Async(x.address, 0, 1, stream.handle))
    exe = graph.instantiate()
    for launches in (1, 2, 3):
        with gk.profile() as prof:
            for _ in range(launches):
                exe.launch(stream)
                add(x, 1, stream)
        report = prof.report()
        assert runs(report) == dict.fromkeys(["a", "b", "c", "copy", "fill"], launches)
        assert report.counts == (5 * launches, 0, 0, launches, 0)
        assert sum(row.share for row in report.nodes + report.plain) == pytest.approx(1)


def test_interleaved_executables(stream):
    x = Vector([0])
    a, b = labelled(stream, x, "A"), labelled(stream, x, "B")
    executables = [graph.instantiate() for graph in (b, a, a)]
    a.close()
    with gk.profile() as prof:
        for exe in executables * 3:
            exe.launch(stream)
    assert (runs(prof.report()), prof.report().counts.unresolved) == ({"A": 6, "B": 3}, 0)


def test_records_keep_the_labels_that_they_ran_under(stream, tmp_path):
    x = Vector([0])
    exe = labelled(stream, x, "before").instantiate()
    exe.launch(stream)
    with gk.profile() as prof:
        for name, launches in (("first", 1), ("never run", 0), ("second", 2), ("third", 3)):
            exe.update(labelled(stream, x, name))
            with pytest.raises(gk.UpdateError):
                exe.update(chain(stream, x, 1, 2))
            for _ in range(launches):
                exe.launch(stream)
        exe.close()
    prof.save(tmp_path / "run.json.gz")
    assert runs(prof.report()) == {"first": 1, "second": 2, "third": 3}
    assert report_of_files(tmp_path / "run.json.gz", [], None).render("json") == prof.report().render("json")


def test_evicted_entries(stream):
    def step(x, name, stream):
        with gk.label(name):
            add(x, 1, stream)

    cached, x = gk.graphed(step, max_entries=1, stream=stream), Vector([0])
    with gk.profile() as prof:
        for name in "abc":
            until_replayed(cached, lambda name=name: cached(x, name))
        cached.clear()
    assert (runs(prof.report()), cached.stats.updates) == ({"a": 2, "b": 2, "c": 2}, 2)


def test_uncounted_launches_of_an_updated_executable_are_unresolved(stream):
    x = Vector([0])
    exe = labelled(stream, x, "first").instantiate()
    with gk.profile() as prof:
        checked(driver.cuGraphLaunch(exe.handle, stream.handle))
        exe.launch(stream)
        exe.update(labelled(stream, x, "second"))
        exe.launch(stream)
    assert prof.report().counts[:3] == (0, 0, 3)


def test_a_child_embedded_twice_and_an_if_body(device, stream, driver_version):
    x = Vector([0])
    child = device.create_graph_builder().begin_building()
    add(x, 1, child)
    child.end_building()
    builder = device.create_graph_builder().begin_building()
    for name in ("once", "twice"):
        with gk.label(name):
            builder.embed(child)
    with gk.label("if"):
        body = builder.if_then(builder.create_condition(default_value=1)).begin_building()
        with gk.label("body"):
            negate(x, x, body)
        body.end_building()
    theirs = builder.end_building().complete()
    with pytest.raises(ValueError, match="graph=definition"), gk.profile(theirs):
        pass
    with gk.profile(gk.wrap(theirs, graph=builder)) as prof:
        for _ in range(2):
            theirs.launch(stream)
    sees_bodies = driver_version >= 13020
    assert runs(prof.report()) == {"once": 2, "twice": 2, **({"if/body": 2} if sees_bodies else {})}
    assert prof.report().counts.unresolved == (0 if sees_bodies else 2)


@pytest.mark.gpu
def test_a_while_loop(device, stream, driver_version):
    from cuda.core import LaunchConfig, Program, ProgramOptions, launch

    source = """extern "C" __device__ __cudart_builtin__
    void cudaGraphSetConditional(unsigned long long, unsigned);
    extern "C" __global__ void until_five(unsigned long long handle, float *x) {
        cudaGraphSetConditional(handle, *x < 5);
    }"""
    kernel = (
        Program(source, "c++", ProgramOptions(arch=f"sm_{device.arch}"))
        .compile("cubin")
        .get_kernel("until_five")
    )
    # In a process's first profile, CUDA 13.2 has reported only one turn of the loop.
    with gk.profile():
        x = Vector([0])
    builder = device.create_graph_builder().begin_building()
    condition = builder.create_condition(default_value=1)
    body = builder.while_loop(condition).begin_building()
    with gk.label("count"):
        add(x, 1, body)
    with gk.label("test"):
        launch(body, LaunchConfig(grid=1, block=1), kernel, condition.handle, x.address)
    body.end_building()
    exe = gk.wrap(builder.end_building()).instantiate()
    with gk.profile() as prof:
        exe.launch(stream)
    report = prof.report()
    assert x.read() == [5] and report.counts.matched + report.counts.unresolved == 10
    assert runs(report) == ({"count": 5, "test": 5} if driver_version >= 13020 else {})


def test_dropped_records_are_reported(stream, monkeypatch):
    monkeypatch.setattr(trace, "MOST_RECORDS", 4)
    x = Vector([0])
    with gk.profile() as prof:
        for _ in range(10):
            add(x, 1, stream)
    assert prof.report().counts[3:] == (4, 6) and "6 dropped" in str(prof.report())


def test_misuse_and_recovery(stream):
    with pytest.raises(KeyError), gk.profile() as prof:
        with pytest.raises(gk.TraceError, match="still recording"):
            prof.report()
        with pytest.raises(gk.TraceError, match="Another profile"), gk.profile():
            pass
        raise KeyError
    assert prof.report().counts == (0, 0, 0, 0, 0) and "<h1>" in prof.report().render("html")

    other = ctypes.c_void_p()
    library.call("cuptiSubscribe", ctypes.byref(other), ctypes.c_void_p(images.callback_address()), None)
    with pytest.raises(gk.UnavailableError, match="Another profiler"), gk.profile():
        pass
    library.call("cuptiUnsubscribe", other)


@pytest.mark.simulated
def test_an_unchecked_cupti_is_refused():
    done = run_python(
        code="import cuda_graphkit as gk; gk.profile().__enter__()", env={"FAKECUPTI_VERSION": "130601"}
    )
    assert "UnavailableError: The records of CUPTI API version 130601" in done.stderr
