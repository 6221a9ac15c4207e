"""The manual's examples run, its links lead somewhere, and it lists every public name."""

import os
import re

import pytest
from backend import ROOT
from support import gpu_library, run_python

import cuda_graphkit as gk

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    page.stem: code for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_example(page, tmp_path):
    if "import torch" in EXAMPLES[page]:
        gpu_library("torch")
    done = run_python(code=f"import os, cuda_graphkit; os.chdir({os.fspath(tmp_path)!r})\n{EXAMPLES[page]}")
    assert done.returncode == 0 and "EagerFallbackWarning" not in done.stderr, done.stderr


def test_links():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\(([^)#]+)", page.read_text())]
    assert len(links) > 10 and [link for link in links if not link.exists()] == []


def test_the_api_page_is_complete():
    page = (ROOT / "docs" / "api.md").read_text()
    names = [name for name in gk.__all__ if name != "__version__"]
    for cls in (gk.Graph, gk.GraphExec, gk.GraphNode, gk.GraphCache, gk.Plan):
        names += [name for name in dir(cls) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"`{name}\b", page)] == []
