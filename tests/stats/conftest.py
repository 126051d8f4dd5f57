import pytest

from jitops._core.jit import threads
from jitops._core.loops import exponential_sums, fold, rows, scan
from jitops._core.rules import streaming
from jitops.stats import affine_cpu, deviations
from jitops.stats.norms import passes


@pytest.fixture
def as_if_large(monkeypatch):
    """Send small arrays down the paths of large ones: parts, threads, streaming, no fused rows."""

    def lower(fused=True):
        for module, name, value in (
            (threads, "GRAIN", 16),
            (threads, "_chosen", 3),
            (fold, "PART", 32),
            (fold, "PART_ROWS", 8),
            (fold, "ITEMS", 2),
            (fold, "BATCH", 1),
            (fold, "ONE_PART", 2),
            (rows, "ITEMS", 2),
            (streaming, "STREAM_BYTES", 0),
            (affine_cpu, "SMALL", 0),
            (affine_cpu, "HELD_WIDTH", 30),
            (passes, "TINY", 0),
            (scan, "STEPS", 1),
            (exponential_sums, "KEPT", 200),
        ):
            monkeypatch.setattr(module, name, value)
        monkeypatch.setitem(deviations.ONE_PASS, 8, 32)
        passes._as_rows.cache_clear()
        if not fused:
            monkeypatch.setattr(rows, "LONG", 0)
            monkeypatch.setattr(rows, "_rows_to_fill_device", lambda x: 2**62)

    yield lower
    passes._as_rows.cache_clear()
