"""The entropy of the softmax of each row."""

from __future__ import annotations

import math

import numpy as np

from jitops._core.compile import REORDER, kernel
from jitops._core.kinds import Array
from jitops._core.layout import dense
from jitops._core.scalar import exp
from jitops._core.threads import run_ranges
from jitops.autodiff import primitive
from jitops.stats import log_softmax


@kernel(fastmath=REORDER)
def _entropy_of_rows(lo: int, hi: int, out: Array, x: Array, n: int, scale: float) -> None:
    for row in range(lo, hi):
        top = x[np.uint64(row * n)]
        for k in range(row * n, row * n + n):
            top = max(top, x[np.uint64(k)])
        zero, total, weighted = type(top)(0), 0.0, 0.0
        for k in range(row * n, row * n + n):
            gap = zero if x[np.uint64(k)] == top else top - x[np.uint64(k)]
            term = exp(-gap)
            total += term
            weighted += term * gap if term != 0 else zero
        masked = top == -math.inf and total == n
        out[row] = 0.0 if masked else (math.log(total) + weighted / total) / scale


@primitive
def row_entropy(logits: Array, *, scale: float) -> Array:
    """In units of `scale` nats."""
    out = np.empty(logits.shape[:-1], logits.dtype)
    arguments = out.ravel(), dense(logits).ravel(), logits.shape[-1], scale
    run_ranges(_entropy_of_rows, out.size, logits.size * 4, *arguments)
    return out


def _probabilities_and_logs(logits: Array) -> tuple[Array, Array]:
    logs = log_softmax(logits)
    return np.exp(logs), np.where(logs == -math.inf, 0, logs)


@row_entropy.defcuda
def _row_entropy_cuda(logits: Array, *, scale: float) -> Array:
    probabilities, logs = _probabilities_and_logs(logits)
    return 0 - (probabilities * logs).sum(-1) / scale


def _row_entropy_rule(g: Array, out: Array, logits: Array, scale: float) -> Array:
    probabilities, logs = _probabilities_and_logs(logits)
    return -g[..., None] * probabilities * (logs / scale + out[..., None])


row_entropy.defvjp(_row_entropy_rule)
