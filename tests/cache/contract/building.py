"""Builds extension.c, which stands for compiled code that no adapter knows."""

import atexit
import functools
import importlib
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import pytest
from cuda.bindings import driver


@functools.cache
def _built():
    path = Path(tempfile.mkdtemp()) / "extension.so"
    atexit.register(shutil.rmtree, path.parent)
    options = ["-shared", "-fPIC", "-I", sysconfig.get_path("include")]
    subprocess.run(["cc", *options, "-o", path, Path(__file__).with_name("extension.c")], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(path.parent)
        return importlib.import_module("extension")


def load_extension():
    """Return the module, with its count of draws at zero."""
    module = _built()
    module.use_driver(int(driver.cuGetProcAddress(b"cuMemsetD32Async", 10000, 1)[1]))
    return module
