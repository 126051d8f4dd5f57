import pytest

from jitops._core.jit import threads as pool
from tests.support import threads


@pytest.fixture
def many_threads(monkeypatch):
    """Even a small image is shared out."""
    monkeypatch.setattr(pool, "GRAIN", 16)
    with threads(5):
        yield
