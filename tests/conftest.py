import gc
import os
import signal

import faketorch
import pytest
from backend import ROOT, SimulatedDriver, has_gpu
from hypothesis import HealthCheck, settings

SIMULATED = SimulatedDriver() if "FAKECUDA_VERSION" in os.environ or not has_gpu() else None
pytest_plugins = ["faketorch.plugin"] if faketorch.IS_ACTIVE else []

# Hundreds of tests start a Python, and where bytecode is turned off each would compile the package again.
if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
    os.environ.setdefault("PYTHONPYCACHEPREFIX", str(ROOT / "build" / "bytecode"))

os.environ["XDG_CACHE_HOME"] = str(ROOT / "build" / "cache")  # Fused kernels stay out of the user's own.

# A shell's background job ignores interrupts, and some tests wait for one.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=3000)
settings.load_profile("quick")


def pytest_report_header():
    from cuda_graphkit._driver.api import load, version_text

    torch = f", PyTorch {faketorch.VERSION}" if faketorch.IS_ACTIVE else ""
    return f"back end: {'simulated driver' if SIMULATED else 'GPU'}, CUDA {version_text(load())}{torch}"


def pytest_runtest_setup(item):
    if (mark := item.get_closest_marker("gpu")) and SIMULATED:
        pytest.skip(" for ".join(["needs a GPU", *mark.args]))
    if item.get_closest_marker("simulated") and not SIMULATED:
        pytest.skip("needs the simulated driver")


def pytest_collection_finish():
    gc.freeze()  # frameworks make millions of objects, and tests collect often


@pytest.fixture(autouse=True)
def unlimited_time(monkeypatch):
    """Otherwise the machine's speed would decide which call is captured. The budget has tests of its own."""
    monkeypatch.setattr("cuda_graphkit.cache.policy.time_budget.ALLOWANCE_SECONDS", 1e9)


@pytest.fixture
def fake():
    if not SIMULATED:
        pytest.skip("needs the simulated driver")
    yield SIMULATED
    SIMULATED.stop_failing()
    SIMULATED.set_busy(False)
    SIMULATED.run_latest_first(False)


@pytest.fixture(scope="session")
def device():
    from cuda.core import Device
    from kernels import compiled

    device = Device()
    device.set_current()
    compiled()
    return device


@pytest.fixture
def stream(device):
    return device.create_stream()


@pytest.fixture(scope="session")
def driver_version():
    from cuda_graphkit._driver.api import load

    return load()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    item.has_failed = getattr(item, "has_failed", False) or report.failed
    return report


@pytest.fixture(autouse=True)
def no_handle_leaks(request):
    from support import settle

    settle()  # graphs share pools, so an earlier test's could evict this one's as they go
    if not SIMULATED:
        yield
        return
    before, misuses = SIMULATED.live(), SIMULATED.misuses()
    # Earlier tests' objects slow every collection. A frozen cycle is never freed, so it must hold no graph.
    if not before["graphs"] and not before["executables"]:
        gc.freeze()
    yield
    if not request.node.has_failed:  # a traceback keeps everything alive
        settle()
        assert SIMULATED.misuses() == misuses
        leaked = {kind: count - before[kind] for kind, count in SIMULATED.live().items()}
        if faketorch.IS_ACTIVE:
            del leaked["allocations"], leaked["events"]  # PyTorch keeps both for later use
        assert max(leaked.values()) <= 0, leaked
