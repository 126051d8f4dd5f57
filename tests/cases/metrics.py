import numpy as np
from scipy import special, stats

from tests.cases import Case


def ndcg(scores, relevance, k):
    def dcg(grades):
        return sum((2.0**grade - 1) / np.log2(i + 2) for i, grade in enumerate(grades[:k]))

    def one(s, r):
        best = dcg(sorted(r, reverse=True))
        return dcg(r[np.argsort(-s, kind="stable")]) / best if best else float(len(r) > 0)

    return np.vectorize(one, [float], signature="(n),(n)->()")(scores, np.maximum(relevance, 0))


CASES = [
    Case(
        "metrics.accuracy",
        lambda rng: (*rng.integers(0, 3, (2, 4, 5)), rng.random(5)),
        lambda p, t, w=None: (
            np.average(p == t, weights=np.broadcast_to(w, p.shape)) if p.size else 0.0
        ),
        empty=lambda rng: (np.zeros(0, int), np.zeros(0, int)),
        dtype=np.float64,
    ),
    Case(
        "metrics.ndcg",
        lambda rng: (
            rng.normal(size=(4, 7)).round(),
            rng.integers(0, 4, (4, 7)) * (np.arange(4) > 0)[:, None],
        ),
        ndcg,
        {"k": 5},
        empty=lambda rng: (np.zeros((2, 0)), np.zeros((2, 0), int)),
    ),
    Case(
        "metrics.entropy",
        lambda rng: (rng.normal(size=(3, 5)),),
        lambda x, normalize: stats.entropy(
            special.softmax(x, -1), base=max(2, x.shape[-1]), axis=-1
        ),
        {"normalize": True},
        grad=(0,),
        empty=lambda rng: (np.zeros((0, 5)),),
    ),
]
TESTED_IN = {"metrics.MeanAveragePrecision": "metrics/test_detection.py"}
