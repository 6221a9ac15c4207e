"""Libraries of other releases, and `doctor`'s account of them."""

import re

import faketorch
import pytest
from backend import ROOT
from support import run_python

from cuda_graphkit import self_test
from cuda_graphkit.interop import versions

OLD_LIBRARY = """
    import sys, types, warnings
    library = sys.modules["cupy"] = types.ModuleType("cupy")
    exec("def double(x): return x * 2", vars(library))
    library.__version__ = sys.argv[1]

    import cuda.core, cuda_graphkit as gk, kernels
    cuda.core.Device().set_current()
    stream, x = cuda.core.Device().create_stream(), kernels.Vector([0])
    using = gk.graphed(lambda stream: kernels.add(x, library.double(1), stream), stream=stream)
    beside = gk.graphed(kernels.add, stream=stream)
    warnings.simplefilter("always")
    for _ in range(10):
        using(), beside(x, 1)
    print(x.read(), using.stats.captures, beside.stats.checked_replays)
"""


@pytest.mark.parametrize(
    ("version", "problem"),
    [("12.3.0", "is not supported"), ("15.0.0a1", "is not supported"), ("14.1.0", "lacks")],
)
def test_only_the_calls_that_use_an_unsupported_release_run_eagerly(version, problem):
    done = run_python(version, code=OLD_LIBRARY)
    assert done.stdout == "[30.0] 0 8\n", done.stderr
    assert done.stderr.count("EagerFallbackWarning") == done.stderr.count(f"CuPy {version} {problem}") == 1


@pytest.mark.parametrize(
    ("version", "is_supported"),
    [("2.7.1", False), ("2.8.0+cu128", True), ("2.16.3.dev20261201", True), ("2.17.0", False), ("?", False)],
)
def test_the_ends_of_a_range(version, is_supported):
    assert (versions.problem_with_version(versions.PYTORCH, version) is None) == is_supported


def test_a_missing_name_or_parameter_is_found():
    names = ("re:compile(flags)", "re:compile(colour)", "re:Pattern.nothing", "not_imported:anything")
    assert list(versions.missing_names(versions.Requirements("re", None, ("re",), (), names=names))) == list(
        names[1:3]
    )


def test_every_private_name_of_pytorchs_that_we_use_is_listed():
    sources = "\n".join(each.read_text() for each in (ROOT / "cuda_graphkit/interop/pytorch").rglob("*.py"))
    used = set(re.findall(r"\b(?:torch|_C)\.(?:\w+\.)*(_[a-zA-Z]\w+)\b(?!\.)", sources))
    listed = set(re.findall(r"\w+", " ".join(versions.PYTORCH.names + versions.PYTORCH.cuda_names)))
    of_some_releases = {"_get_fp32_precision_getter", "_get_cudnn_allow_tf32"}
    assert len(used) > 30 and used - listed - of_some_releases <= {"_functorch"}


@pytest.mark.skipif(faketorch.IS_ACTIVE, reason="the self-test compares values")
def test_doctor_shows_each_library_and_its_self_test_passes():
    done = run_python("-m", "cuda_graphkit", "doctor", "--self-test")
    assert re.search(r"^cuda\.core: +[\d.]+, supported$", done.stdout, re.M)
    assert re.search(r"^profiles and repros: +from CUPTI 1\d\.\d$", done.stdout, re.M)
    assert re.search(r"^core buffers: +replays, and equals eager$", done.stdout, re.M)
    assert done.returncode == 0, done.stdout


def test_the_self_test_notices_a_difference_and_a_call_that_never_replays(device):
    assert "DIFFERS" in self_test.verdict_on(lambda wrap: [wrap(len) is len])
    assert "does not replay" in self_test.verdict_on(lambda wrap: [wrap(len)("ab")])
