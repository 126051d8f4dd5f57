"""Measures of classifiers and rankers. None waits for the GPU."""

from jitops.metrics.measures import accuracy, entropy, ndcg

__all__ = ["accuracy", "entropy", "ndcg"]
