import numpy as np
import pytest

from jitops._core.arrays import randomness
from jitops._core.arrays.randomness import new_key


def test_generators_advance():
    torch = pytest.importorskip("torch")
    for make in (np.random.default_rng, np.random.RandomState, torch.Generator().manual_seed):
        rng = make(1)
        first, second = new_key(rng), new_key(rng)
        assert new_key(make(1)) == first != second


@pytest.mark.parametrize(("rng", "error"), [(-1, ValueError), (0.5, TypeError), ("a", TypeError)])
def test_bad_rng(rng, error):
    with pytest.raises(error, match="rng must"):
        randomness.generator(rng)
