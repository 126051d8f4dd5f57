"""Fixtures and settings for every test."""

import os

# Before Numba is imported: an out-of-bounds access in a CPU kernel then raises IndexError.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("MPLBACKEND", "agg")

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from jitops._core import compile as compiling
from jitops._core.fingerprint import OpaqueError
from tests.support import Device, gpu

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return Device(request.param)


@pytest.fixture(name="cuda")
def cuda_device():
    return Device("cuda")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _own_kernels_are_cacheable(monkeypatch):
    """A kernel that cannot be fingerprinted works, but is compiled anew in every process."""
    original = compiling.fingerprint

    def strict(function, *extra):
        try:
            return original(function, *extra)
        except OpaqueError as error:
            name = function.__module__
            if name.startswith("jitops") and not name.endswith((".loops", ".ufunc")):
                pytest.fail(f"{name}.{function.__name__}: {error}")
            raise

    monkeypatch.setattr(compiling, "fingerprint", strict)


def _device_of(item):
    return getattr(getattr(item, "callspec", None), "params", {}).get("device")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        named = item.get_closest_marker("real_gpu") or "cuda" in item.fixturenames
        if _device_of(item) == "cuda" or (named and _device_of(item) != "cpu"):
            item.add_marker("cuda")


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu") and _device_of(item) != "cpu" and not gpu.has_real_gpu():
        pytest.skip("needs a real GPU")
