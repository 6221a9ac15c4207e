"""The manual's examples run, its links lead somewhere, and it lists every public name."""

import os
import re

import faketorch
import pytest
from backend import ROOT
from support import gpu_library, run_python

import cuda_graphkit as gk

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S), 1)
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_example(page, tmp_path):
    for library in re.findall(r"^(?:import|from) (torch|transformers|cupy)", EXAMPLES[page], re.M):
        gpu_library(library)
    if ".generate(" in EXAMPLES[page] and faketorch.IS_ACTIVE:
        pytest.skip("generate() needs values to know when to stop")
    done = run_python(code=f"import os, cuda_graphkit; os.chdir({os.fspath(tmp_path)!r})\n{EXAMPLES[page]}")
    assert done.returncode == 0 and "EagerFallbackWarning" not in done.stderr, done.stderr


def test_links():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\(([^)#]+)", page.read_text())]
    assert len(links) > 10 and [link for link in links if not link.exists()] == []


def test_links_to_headings():
    def anchors_of(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings}

    links = [
        (page.parent / file if file else page, anchor)
        for page in [*PAGES, ROOT / "CHANGELOG.md"]
        for file, anchor in re.findall(r"\]\(([^)#]*)#([^)]+)", page.read_text())
    ]
    assert len(links) > 10 and [each for each in links if each[1] not in anchors_of(each[0])] == []


def test_the_api_page_is_complete():
    page = (ROOT / "docs" / "api.md").read_text()
    names = [name for name in gk.__all__ if name != "__version__"]
    for cls in (gk.Graph, gk.GraphExec, gk.GraphNode, gk.GraphCache, gk.Plan):
        names += [name for name in dir(cls) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"`{name}\b", page)] == []
