import types

import pytest
from cuda.bindings import driver
from kernels import Vector, add, checked
from support import chain

import cuda_graphkit as gk


def test_a_capture_runs_nothing_until_it_is_launched(stream):
    x = Vector([1])
    exe = chain(stream, x, 1, 2).instantiate()
    exe.upload(stream)
    assert x.read() == [1]
    exe.launch(stream)
    exe.launch(stream)
    assert x.read() == [7]


def test_every_kind_of_stream(stream):
    class Protocol:
        def __cuda_stream__(self):
            return 0, int(stream.handle)

    x = Vector([0])
    exe = chain(stream, x, 1).instantiate()
    for count, each in enumerate((stream, stream.handle, int(stream.handle), Protocol(), 0, 1, 2), 1):
        exe.launch(each)
        assert x.read() == [count]


@pytest.mark.parametrize("bad", [None, "0", 1.0, True, types.SimpleNamespace(), -1, 7, 2**64])
def test_a_bad_stream_is_refused(stream, bad):
    exe = chain(stream, Vector([0]), 1).instantiate()
    with pytest.raises((TypeError, ValueError), match="stream"):
        exe.launch(bad)


def test_a_closed_stream_is_not_launched_on(device, stream):
    exe, doomed = chain(stream, None).instantiate(), device.create_stream()
    exe.launch(doomed)
    doomed.close()
    with pytest.raises(RuntimeError, match="closed"):
        exe.launch(doomed)


def test_an_update_keeps_the_id_and_changes_the_work(stream):
    x = Vector([0])
    exe = chain(stream, x, 1).instantiate()
    first_id = exe.id
    exe.update(chain(stream, x, 10))
    exe.launch(stream)
    assert (exe.id, x.read()) == (first_id, [10])


def test_a_refused_update_names_the_node_and_the_reason(stream):
    x = Vector([0])
    exe = chain(stream, x, 1, 2).instantiate()
    with gk.capture(stream) as other:
        add(x, 1, stream)
        checked(driver.cuMemsetD32Async(x.address, 0, 1, stream.handle))
    with pytest.raises(gk.UpdateError, match=r"type changed at node 1 \(memset\)") as caught:
        exe.update(other)
    assert caught.value.node is other.nodes[1]
    with pytest.raises(gk.UpdateError, match="topology"):
        exe.update(chain(stream, x, 1))
    exe.launch(stream)
    assert x.read() == [3]


def test_a_block_that_raises_leaves_the_stream_usable(stream):
    x = Vector([0])
    with pytest.raises(KeyError), gk.capture(stream) as graph:
        add(x, 1, stream)
        raise KeyError
    assert graph.closed
    add(x, 5, stream)
    assert x.read() == [5]


def test_an_invalidated_capture_says_why(stream):
    with pytest.raises(gk.CaptureError, match="synchronisation"), gk.capture(stream) as graph:
        driver.cuStreamSynchronize(stream.handle)
    assert graph.closed


def test_what_cannot_be_captured(stream):
    with pytest.raises(gk.CaptureError, match="default stream"), gk.capture(0):
        pass
    with pytest.raises(ValueError, match="mode"), gk.capture(stream, mode="fast"):
        pass
    with gk.capture(stream) as graph:
        with pytest.raises(gk.CaptureError, match="already"), gk.capture(stream):
            pass
        for too_early in (graph.instantiate, graph.close):
            with pytest.raises(gk.CaptureError, match="still being captured"):
                too_early()
    assert not graph.closed
