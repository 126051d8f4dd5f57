import pytest

from jitops.boxes.suppression.kernels import (
    fusion_kernels,
    nms_cuda,
    ranking_cuda,
    sieve_cuda,
    soft_kernels,
)
from tests.support import gpu


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    """Lets the few boxes that the simulator can afford span several tiles, merges and chunks."""
    if not gpu.has_real_gpu():
        monkeypatch.setattr(nms_cuda, "CHUNK", 64)
        monkeypatch.setattr(ranking_cuda, "TILE", 32)
        monkeypatch.setattr(ranking_cuda, "FAN_IN", 3)
        monkeypatch.setattr(sieve_cuda, "NODE", 2)
        monkeypatch.setattr(soft_kernels, "VISITS", 40)
        monkeypatch.setattr(fusion_kernels, "VISITS", 25)
        monkeypatch.setattr(soft_kernels, "THREADS", 64)
        monkeypatch.setattr(fusion_kernels, "THREADS", 64)
