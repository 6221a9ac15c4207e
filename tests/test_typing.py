"""What a user's type checker and `help` make of the public names."""

import inspect
import re

import pytest
from backend import ROOT

import cuda_graphkit as gk
from cuda_graphkit.cache.options import Keywords

PROGRAM = """
import cuda_graphkit as gk

@gk.graphed(max_entries=3, overlap=True)
def half(x: int) -> float:
    return x / 2

number: float = half(1, generation=2) + half.stats.captures + gk.graphed(len)([])
nodes = gk.wrap(object()).nodes
executable: gk.GraphExec = gk.wrap(object(), executable=True)

def name_of(node: gk.GraphNode, report: gk.Report) -> str:
    return params.name if isinstance(params := node.params, gk.KernelParams) else report.kernels[0].name

def grid_of(node: gk.GraphNode) -> object:
    return node.params.grid  # wrong

gk.graphed(max_entrys=3)  # wrong
gk.graphed(len, outputs="lend")  # wrong
gk.does_not_exist  # wrong
text: str = half(1)  # wrong
"""


def test_a_type_checker_finds_just_the_mistakes(tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api")
    monkeypatch.chdir(ROOT)
    (path := tmp_path / "program.py").write_text(PROGRAM)
    output = api.run([str(path), "--follow-imports=silent", f"--cache-dir={tmp_path}"])[0]
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"program.py:(\d+): error", output))) == wrong, output


def test_the_typed_options_are_the_caches():
    assert list(Keywords.__annotations__) == list(inspect.signature(gk.GraphCache).parameters)
    assert gk.Graphed[int].__origin__ is type(gk.graphed(len))


def test_every_public_name_has_a_docstring():
    public = {name: getattr(gk, name) for name in gk.__all__ if name != "__version__"}
    for name, cls in [each for each in public.items() if inspect.isclass(each[1])]:
        own = (base for base in cls.__mro__ if base.__module__.startswith("cuda_graphkit"))
        members = ((key, each) for base in own for key, each in vars(base).items() if key[0] != "_")
        public |= {
            f"{name}.{key}": each
            for key, each in members
            if inspect.isroutine(each) or type(each) is property
        }
    signature = re.compile(r"^\w+\(.*\)$", re.M)
    assert [name for name, each in public.items() if not signature.sub("", each.__doc__ or "").strip()] == []
