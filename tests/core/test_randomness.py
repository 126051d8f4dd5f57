import numpy as np
import pytest
from scipy import stats

from jitops._core import randomness
from tests.support import threads


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("draw", "law"), [(randomness.uniform, "uniform"), (randomness.normal, "norm")]
)
def test_distribution(draw, law, dtype, cuda):
    x = draw(0, (300, 1001), dtype, np.empty(0))
    assert (x.shape, x.dtype) == ((300, 1001), dtype)
    assert stats.kstest(x.ravel(), law).pvalue > 1e-3
    assert abs(np.corrcoef(x.ravel()[1:], x.ravel()[:-1])[0, 1]) < 0.01
    with threads(1):
        np.testing.assert_array_equal(draw(0, x.shape, dtype, x), x)
    on_gpu = cuda.get(draw(0, (1100,), dtype, cuda.put(x)))
    np.testing.assert_allclose(on_gpu, x.ravel()[:1100], atol=1e-5)


def test_generators_advance():
    torch = pytest.importorskip("torch")
    for make in (np.random.default_rng, np.random.RandomState, torch.Generator().manual_seed):
        rng = make(1)
        first, second = (randomness.uniform(rng, (4,), float, None) for _ in range(2))
        assert not np.isin(first, second).any()
        np.testing.assert_array_equal(randomness.uniform(make(1), (4,), float, None), first)


@pytest.mark.parametrize(("rng", "error"), [(-1, ValueError), (0.5, TypeError), ("a", TypeError)])
def test_bad_rng(rng, error):
    with pytest.raises(error, match="rng must"):
        randomness.generator(rng)
