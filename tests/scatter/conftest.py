import pytest

from jitops._core import streaming
from jitops._core import threads as pool
from jitops.scatter import atomic_cuda, bucket_cpu, fold, fold_cpu, fold_cuda
from tests.support import threads


@pytest.fixture
def as_if_large(monkeypatch):
    """Small inputs take the paths of large ones: threads, buckets, warp joins and many rounds."""
    for module, name, value in (
        (pool, "GRAIN", 4),
        (fold_cpu, "GRAIN", 4),
        (streaming, "STREAM_BYTES", 0),
        (fold_cpu, "SMALL", 0),
        (fold_cpu, "CACHED", 16),
        (bucket_cpu, "ELEMENTS", (8, 32)),
        (atomic_cuda, "CONTENDED", 0),
        (fold_cuda, "CHUNK", 4),
        (fold, "LARGEST_SCRATCH", 100),
    ):
        monkeypatch.setattr(module, name, value)
    with threads(3):
        yield
