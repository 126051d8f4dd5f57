import pytest

from jitops._core.jit import threads as pool
from jitops._core.rules import streaming
from jitops.scatter.kernels import (
    accumulate,
    accumulate_cpu,
    accumulate_cuda,
    atomic_cuda,
    bucket_cpu,
)
from tests.support import threads


@pytest.fixture
def as_if_large(monkeypatch):
    """Small inputs take the paths of large ones: threads, buckets, warp joins and many rounds."""
    for module, name, value in (
        (pool, "GRAIN", 4),
        (accumulate_cpu, "GRAIN", 4),
        (streaming, "STREAM_BYTES", 0),
        (accumulate_cpu, "SMALL", 0),
        (accumulate_cpu, "CACHED", 16),
        (bucket_cpu, "ELEMENTS", (8, 32)),
        (atomic_cuda, "CONTENDED", 0),
        (accumulate_cuda, "CHUNK", 4),
        (accumulate, "LARGEST_SCRATCH", 100),
    ):
        monkeypatch.setattr(module, name, value)
    with threads(3):
        yield
