import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import ndcg_score

import jitops as jo
from jitops import metrics


def test_accuracy_of_strings_and_booleans():
    assert metrics.accuracy(pd.Series(["a", "b", "c"]), np.array(["a", "b", "d"]), [1, 1, 2]) == 0.5
    assert metrics.accuracy([True, False], [True, True]) == 0.5
    assert metrics.accuracy(np.uint64([2**53 + 1]), np.int64([2**53])) == 0
    assert metrics.accuracy([1], [1], weights=[0]) == 0


@pytest.mark.parametrize("labels", [[1.0], ["1"], [True], [b"1"], [None]])
def test_accuracy_refuses_mixed_kinds(labels):
    with pytest.raises(TypeError, match="labels must"):
        metrics.accuracy([1], labels)


def test_strings_stay_on_the_cpu(cuda):
    with pytest.raises(TypeError, match="predictions must hold numbers on a CUDA device"):
        metrics.accuracy(["a"], ["a"], cuda.put(np.ones(1)))


@pytest.mark.parametrize("k", [None, 1, 4, 99])
def test_ndcg_equals_scikit_learns(k, rng):
    scores, relevance = rng.normal(size=(6, 9)), rng.integers(0, 4, (6, 9))
    assert metrics.ndcg(scores, relevance, k).mean() == pytest.approx(
        ndcg_score(2.0**relevance - 1, scores, k=k)
    )


def test_ndcg_edges():
    assert metrics.ndcg([], []) == 0
    assert metrics.ndcg([1, 2], [0, 0]) == 1
    for relevance in ([5000, -1], [1e-20, 0]):
        assert metrics.ndcg([1, 2], relevance) == pytest.approx(1 / np.log2(3))
    assert np.isnan(metrics.ndcg([1, 2], [np.nan, 1], 1))
    assert metrics.ndcg(np.int8([-128, 5]), [0, 1]) == metrics.ndcg([np.nan, 5], [0, 1]) == 1
    with pytest.raises(ValueError, match="k must be at least 1"):
        metrics.ndcg([1], [1], 0)


def test_entropy_of_masked_and_extreme_logits(device):
    x = np.float32([[0, 0, -np.inf], [500, 0, -500]])
    np.testing.assert_allclose(device.call(metrics.entropy, x), [np.log(2), 0], atol=1e-6)
    np.testing.assert_allclose(
        device.call(jo.grad(lambda x: metrics.entropy(x).sum()), x), 0, atol=1e-6
    )
    assert metrics.entropy([3.0], normalize=True) == 0
    inf, nan = np.inf, np.nan
    x = np.array([[-inf, -inf], [inf, 0], [inf, inf], [nan, 0], [0, nan], [-inf, nan]])
    np.testing.assert_allclose(device.call(metrics.entropy, x), [0, 0, np.log(2), nan, nan, nan])
