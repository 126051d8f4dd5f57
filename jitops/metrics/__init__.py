"""Measures of classifiers, rankers and detectors. Only that of detectors waits for the GPU."""

from jitops._pickling import publish as _publish
from jitops.metrics.detection import MeanAveragePrecision
from jitops.metrics.measures import accuracy, entropy, ndcg

__all__ = ["MeanAveragePrecision", "accuracy", "entropy", "ndcg"]
_publish(__name__)
