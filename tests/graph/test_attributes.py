"""Launch attributes and priorities, in documents, comparisons, audits and executables."""

import ctypes
import json
import operator
import struct

import pytest
from cuda.bindings import driver
from kernels import Vector, checked, compiled
from support import chain, until_replayed

import cuda_graphkit as gk
from cuda_graphkit.document._attributes import ATTRIBUTES, packed_attributes
from cuda_graphkit.document.compare import compare


def test_their_numbers_are_the_drivers():
    known = {
        each.name.removeprefix("CU_LAUNCH_ATTRIBUTE_").lower(): each for each in driver.CUlaunchAttributeID
    }
    shared = ATTRIBUTES.keys() & known.keys()
    assert len(shared) >= 6 and all(ATTRIBUTES[name].number == known[name] for name in shared)


def test_a_plain_graph_keeps_the_older_version(stream):
    document = chain(stream, x := Vector([0]), 1).to_document()
    assert (document.version, document.nodes[0].kernel.attributes, x.size) == ("2.0", {}, 1)


@pytest.mark.parametrize(
    ("name", "value"),
    [("access_policy_window", None), ("mem_sync_domain", 1), ("cluster_scheduling_policy_preference", 2)],
)
def test_a_document_has_them_and_a_comparison_names_them(name, value, stream):
    x = Vector([0] * 64)
    plain, graph = chain(stream, x, 1), chain(stream, x, 1)
    values = (x.address, 256, 0.5, 2, 1) if value is None else (value,)
    graph.nodes[0]._set_attribute(*next(packed_attributes({name: values})))
    document = gk.GraphDocument.from_json(graph.to_json())
    assert document.version == "2.1" and document.nodes[0].kernel.attributes == {name: values}
    (difference,) = compare(plain.to_document(), document, operator.eq)
    assert f"{name} changed from the usual to {values}" in str(difference)


def test_a_window_may_move_with_its_memory(stream):
    graph = chain(stream, x := Vector([0]), 1)
    documents = []
    for address in (x.address, x.address + 512):
        data = json.loads(graph.to_json())
        data["graphs"][0]["nodes"][0]["kernel"]["attributes"] = {
            "access_policy_window": [address, 4, 1.0, 2, 1]
        }
        documents.append(gk.GraphDocument.from_json(json.dumps({**data, "version": "2.1"})))
    assert compare(*documents, operator.eq) and not compare(*documents, lambda a, b: True)


def test_an_audit_sees_a_change(stream):
    x, config, attribute = Vector([0]), driver.CUlaunchConfig(), driver.CUlaunchAttribute()
    config.gridDimX = config.gridDimY = config.gridDimZ = config.blockDimX = config.blockDimY = (
        config.blockDimZ
    ) = 1
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN
    function = checked(driver.cuKernelGetFunction(compiled()["add"].handle))

    def launch(domain, stream):
        attribute.value.memSyncDomain = driver.CUlaunchMemSyncDomain(domain)
        config.attrs, config.numAttrs, config.hStream = [attribute], 1, stream.handle
        types = ctypes.c_void_p, ctypes.c_float, ctypes.c_int
        checked(driver.cuLaunchKernelEx(config, function, ((x.address, 1.0, 1), types), 0))

    cached = gk.graphed(launch, stream=stream, audit=1, ignore=[config, attribute])
    until_replayed(cached, lambda: cached(0, generation=1))
    with pytest.raises(gk.AuditError, match="mem_sync_domain changed"):
        cached(1, generation=1)


@pytest.mark.parametrize("priority", [0, -1])
def test_priorities_are_honoured_where_a_node_has_one(priority, stream, request):
    graph = chain(stream, x := Vector([0]), 1)
    graph.nodes[0]._set_attribute(8, struct.pack("i", priority))
    executable = graph.instantiate()
    executable.launch(stream)
    assert x.read() == [1] and graph.nodes[0].params.priority == priority
    # The driver does not report this flag, so on a GPU the test ends here.
    assert request.getfixturevalue("fake").uses_priorities(executable) == bool(priority)
