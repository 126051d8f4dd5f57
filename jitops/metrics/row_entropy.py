"""The entropy of the softmax of each row."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.jit.compile import rule
from jitops._core.loops.row_steps import row_max, row_sums
from jitops._core.loops.rows import Rows
from jitops._core.rules.exponentials import below, decay
from jitops.autodiff import primitive
from jitops.stats import log_softmax


@rule
def _terms(j: Any, x: Any, top: Any) -> Any:
    gap = below(x[j], top)
    term = decay(gap)
    return term, term * gap if term != 0 else term


_sum_terms = row_sums(_terms)


@Rows
def _entropy_row(row: int, team: Any, x: Any, n: int, scale: Any, out: Any) -> None:
    line = x[row * n : row * n + n]
    total, weighted = _sum_terms(team, n, (line, row_max(team, line, x.dtype.type(-np.inf))))
    if team[0] == 0:
        out[row] = 0.0 if total == 0 else (math.log(total) - weighted / total) / scale


@primitive
def row_entropy(logits: Array, *, scale: float) -> Array:
    """In units of `scale` nats."""
    out = array_module(logits).empty(logits.shape[:-1], logits.dtype)
    if out.size:
        n = logits.shape[-1]
        _entropy_row.run(out.size, n, n, 3, dense(logits).ravel(), n, scale, out.ravel())
    return out


def _probabilities_and_logs(logits: Array) -> tuple[Array, Array]:
    logs = log_softmax(logits)
    return np.exp(logs), np.where(logs == -math.inf, 0, logs)


def _row_entropy_rule(g: Array, out: Array, logits: Array, scale: float) -> Array:
    probabilities, logs = _probabilities_and_logs(logits)
    return -g[..., None] * probabilities * (logs / scale + out[..., None])


row_entropy.defvjp(_row_entropy_rule)
