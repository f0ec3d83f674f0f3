"""Fixtures for every test: the devices, a private kernel cache, and the markers."""

import os
import shutil
import sys
import tempfile

import hypothesis
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--full",
        action="store_true",
        help="also run the tests marked `full`, and every test on the stand-in CUDA driver",
    )


def pytest_configure(config):
    # Through the environment, so that xdist's workers and the tests' subprocesses share it.
    if not hasattr(config, "workerinput"):
        folder = os.environ["MGRT_CACHE_DIR"] = tempfile.mkdtemp(prefix="mgrt-kernels-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_modifyitems(config, items):
    if config.getoption("full"):
        return
    slow = {item for item in items if _is_slow(item)}
    config.hook.pytest_deselected(items=list(slow))
    items[:] = [item for item in items if item not in slow]


def pytest_runtest_setup(item):
    if item.get_closest_marker("unguarded") and os.environ.get("MGRT_GUARD_PAGES"):
        pytest.skip("guard pages change how memory is laid out and cached")


def _is_slow(item):
    if item.get_closest_marker("full"):
        return True
    on_gpu = hasattr(item, "callspec") and item.callspec.params.get("device") == "gpu0"
    return on_gpu and not item.get_closest_marker("gpu_sample") and not _gpu_is_real()


def _gpu_is_real():
    """Also loads the stand-in driver if it is not."""
    if sys.platform != "linux":
        return False
    import standin

    return standin.activate()


@pytest.fixture(params=["cpu", "gpu0"] if sys.platform == "linux" else ["cpu"])
def device(request):
    """The name of each node that a test runs on. `gpu0` is the stand-in if there is no GPU."""
    if request.param == "gpu0":
        _gpu_is_real()
    return request.param
