"""Documents to test with."""

import json

from backend import ROOT

import cuda_graphkit as gk

FIXTURE = ROOT / "tests" / "data" / "graph-2.0.json"


def recorded():
    return json.loads(FIXTURE.read_text())


def load(data):
    return gk.GraphDocument.from_json(json.dumps(data))


def changed(path, value):
    data = target = recorded()
    for step in path[:-1]:
        target = target[step]
    target[path[-1]] = value
    return data


def long_chain(count, label=lambda index: [], name=lambda index: f"kernel{index % 7}"):
    nodes = [
        {
            "local_id": index,
            "tools_id": index,
            "type": "kernel",
            "kernel": {"name": name(index), "grid": [1, 1, 1], "block": [1, 1, 1]},
            "labels": [{"name": each} for each in label(index)],
        }
        for index in range(count)
    ]
    edges = [{"source": index, "target": index + 1} for index in range(count - 1)]
    return {
        **recorded(),
        "graphs": [{"id": 1, "nodes": nodes, "edges": edges}],
        "tensors": [],
        "executables": [],
    }
