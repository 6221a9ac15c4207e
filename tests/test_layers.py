"""Imports go one way, in Python and in Cython."""

import graphlib
import re

from backend import ROOT

PACKAGE = ROOT / "cuda_graphkit"
# Each may import only itself and those after it.
CACHE_LAYERS = """__init__ api _dispatch branch miss fallback features policy capture table replay memory
    guards trace state options bucket_spec marked reasons""".split()  # noqa: SIM905
# These features wrap whole calls, so they lie above the miss path. The others take part in it.
FEATURE_LAYERS = {
    **dict.fromkeys(
        ("features.arguments", "features.buckets", "features.numbers", "features.rehearsal"), "api"
    ),
    "features.passes.trial": "_dispatch",
    "features.decoding": "_dispatch",
}
FOLDERS = "cli repro profiling cache graph interop document _cupti _driver".split()  # noqa: SIM905
IMPORT = re.compile(
    r"^\s*from (cuda_graphkit[\w.]*) c?import (\([^)]*\)|.*)|^\s*c?import (cuda_graphkit[\w.]*)", re.M
)
ANNOTATIONS = re.compile(r"^if TYPE_CHECKING:\n(    .*\n)+", re.M)


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


SOURCES = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".pyx", ".pxd")]
MODULES = set(map(name_of, SOURCES))


def resolved(name):
    return next((each for each in (name, f"{name}.__init__") if each in MODULES), None)


def imports(with_annotations=False):
    """Those inside functions count too."""
    found = {name: set() for name in MODULES}
    for path in SOURCES:
        text = path.read_text() if with_annotations else ANNOTATIONS.sub("", path.read_text())
        for origin, members, plain in IMPORT.findall(text):
            names = [f"{origin}.{each}" for each in re.findall(r"\w+", members.partition("#")[0])] or [plain]
            found[name_of(path)] |= {resolved(each) or resolved(origin) for each in names} - {name_of(path)}
    return found


def upward(prefix, layers):
    def rank(name):
        path = name.removeprefix(prefix).split(".")
        layer = FEATURE_LAYERS.get(".".join(path[:3])) or FEATURE_LAYERS.get(".".join(path[:2]), path[0])
        return layers.index(layer) if name.startswith(prefix) and layer in layers else None

    return [
        (importer, imported)
        for importer, names in imports().items()
        for imported in names
        if None not in (rank(importer), rank(imported)) and rank(imported) < rank(importer)
    ]


def test_the_reader_sees_cimports():
    assert "cuda_graphkit.cache.guards._shortcuts" in imports()["cuda_graphkit.cache.guards._guards"]


def test_no_cycles():
    assert set(graphlib.TopologicalSorter(imports()).static_order()) == MODULES


def test_no_cycles_among_python_modules_even_for_annotations():
    """A compiled class's methods may call Python helpers, whose annotations have to name that class."""
    python = {name_of(path) for path in SOURCES if path.suffix == ".py"}
    found = {name: imported & python for name, imported in imports(True).items() if name in python}
    assert set(graphlib.TopologicalSorter(found).static_order()) == python


def test_errors_import_nothing():
    assert imports(True)["cuda_graphkit.errors"] == set()


def test_the_layers_of_the_cache():
    present = {name.split(".")[2] for name in MODULES if name.startswith("cuda_graphkit.cache.")}
    assert present == set(CACHE_LAYERS)
    assert upward("cuda_graphkit.cache.", CACHE_LAYERS) == []


def test_the_folders_of_the_package():
    assert upward("cuda_graphkit.", FOLDERS) == []


def test_only_adapters_import_array_libraries():
    library = re.compile(r"^\s*(from|import) (torch|cupy|numba|cuda\.core|cuda import core)\b", re.M)
    assert {path.relative_to(PACKAGE).parts[0] for path in SOURCES if library.search(path.read_text())} == {
        "interop"
    }
