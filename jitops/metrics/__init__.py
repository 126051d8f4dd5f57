"""Measures of classifiers and rankers. None waits for the GPU."""

from jitops._pickling import publish as _publish
from jitops.metrics.measures import accuracy, entropy, ndcg

__all__ = ["accuracy", "entropy", "ndcg"]
_publish(__name__)
