import pytest

from jitops._core import streaming, teams, threads
from jitops.stats import (
    deviations,
    folds,
    linear_maps,
    norm_passes,
    scans,
    softmax_rows,
)


@pytest.fixture
def as_if_large(monkeypatch):
    """Send small arrays down the paths of large ones: parts, threads, streaming, no fused rows."""

    def lower(fused=True):
        for module, name, value in (
            (threads, "GRAIN", 16),
            (threads, "_chosen", 3),
            (folds, "PART", 32),
            (folds, "PART_ROWS", 8),
            (folds, "ITEMS", 2),
            (folds, "BATCH", 1),
            (folds, "ONE_PART", 2),
            (teams, "ITEMS", 2),
            (streaming, "STREAM_BYTES", 0),
            (linear_maps, "SMALL", 0),
            (linear_maps, "HELD_WIDTH", 30),
            (norm_passes, "TINY", 0),
            (scans, "STEPS", 1),
            (softmax_rows, "KEPT", 200),
        ):
            monkeypatch.setattr(module, name, value)
        monkeypatch.setitem(deviations.ONE_PASS, 8, 32)
        norm_passes._as_rows.cache_clear()
        if not fused:
            monkeypatch.setattr(teams, "LONG", 0)
            monkeypatch.setattr(teams, "_rows_to_fill_device", lambda x: 2**62)

    yield lower
    norm_passes._as_rows.cache_clear()
