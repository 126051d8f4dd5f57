"""Moments and normalization."""

from jitops.stats.exponentials import log_softmax, logsumexp, softmax
from jitops.stats.norms.functions import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    rms_norm,
    standardize,
    weight_norm,
)
from jitops.stats.running import RunningMoments, Summary
from jitops.stats.scans import logcumsumexp
from jitops.stats.variance import moments, normalize_moments, sufficient_statistics

__all__ = [
    "RunningMoments",
    "Summary",
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "log_softmax",
    "logcumsumexp",
    "logsumexp",
    "moments",
    "normalize_moments",
    "rms_norm",
    "softmax",
    "standardize",
    "sufficient_statistics",
    "weight_norm",
]
