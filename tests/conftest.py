"""Fixtures and settings for every test."""

import functools
import gc
import os

# An out-of-bounds access in a CPU kernel then raises IndexError.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take most of a GPU
os.environ.setdefault("MPLBACKEND", "agg")

import numba
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from jitops._core.arrays import gpu_interop, kinds
from jitops._core.calls import host_plans, replay, sketch
from jitops._core.jit import compile as compiling
from jitops._core.jit.fingerprint import OpaqueError
from tests.support import Device, gpu

numba.config.reload_config()  # pytest has imported it already, for a warning filter
gc.set_threshold(100_000)  # at the default, a tenth of the time of a compile goes to the collector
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
def tensor_on(device, monkeypatch):
    """Makes tensors on the `device`. Without a GPU, those on the CPU pass for CUDA tensors."""
    torch = pytest.importorskip("torch")
    if device.simulated:
        monkeypatch.setattr(type(kinds.TORCH), "device", lambda self, x: 0)
        monkeypatch.setattr(gpu_interop, "torch_device", lambda index: torch.device("cpu"))
        monkeypatch.setattr(gpu_interop, "torch_stream", lambda index: 1)
    return functools.partial(torch.tensor, device="cpu" if device.simulated else device.name)


@pytest.fixture(autouse=True)
def _no_plans_from_other_tests(monkeypatch):
    """They may have been recorded under other thresholds."""
    used, run = set(), replay.Plans.run
    monkeypatch.setattr(replay.Plans, "run", lambda self, *args: used.add(self) or run(self, *args))
    recorded, record = {}, host_plans.NumPyPlans._recorded
    monkeypatch.setattr(
        host_plans.NumPyPlans,
        "_recorded",
        lambda self, values: record(recorded.setdefault(id(self), self), values),
    )
    yield
    for plans in [*(each._replays for each in used), *recorded.values()]:
        plans.clear()


@pytest.fixture(autouse=True)
def _recordings_stay_in_bounds(monkeypatch):
    """A failed recording is dropped in silence, but without the checks this one would crash."""
    leave = sketch.Recording.__exit__

    def strict(self, kind, error, traceback):
        leave(self)
        if kind is IndexError and str(error) == "index is out of bounds":
            pytest.fail("a kernel has gone out of bounds in a recording")

    monkeypatch.setattr(sketch.Recording, "__exit__", strict)


@pytest.fixture(autouse=True)
def _compiled(request, monkeypatch):
    if request.node.get_closest_marker("compiled") and gpu.MODE == "sample":
        monkeypatch.setattr(gpu, "MODE", "ptx")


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
            if name.startswith("jitops") and not name.endswith((".generate", ".ufunc")):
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
