"""Timing a call on the device."""

import pytest
from support import run_python


@pytest.mark.simulated
def test_a_call_is_timed_on_the_oldest_supported_driver():
    code = """
    from cuda.bindings import driver
    from cuda_graphkit._driver.api import load
    from cuda_graphkit.cache.policy.stopwatch import Stopwatch
    load()
    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
    stopwatch = Stopwatch(0)
    stopwatch.stop()
    print(stopwatch.device_seconds())
    """
    done = run_python(code=code, env={"FAKECUDA_VERSION": "12040"})
    assert 0 <= float(done.stdout) < float("inf"), done.stderr
