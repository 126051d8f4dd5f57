"""The entropy of the softmax of each row."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module, is_recorded
from jitops._core.arrays.layout import dense
from jitops._core.jit.compile import rule
from jitops._core.loops.elementwise import map_rule
from jitops._core.loops.exponential_sums import EXP_COST, LOG_TOTAL, top_and
from jitops._core.loops.row_steps import row_max, row_sums
from jitops._core.loops.rows import Rows
from jitops._core.rules.exponentials import below, decay, log_probability
from jitops._core.rules.scalar import like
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


@rule
def _slope(x: Any, top: Any, logarithm: Any, g: Any, entropy: Any, scale: Any) -> Any:
    own = log_probability(x, top, logarithm)
    return -g * decay(own) * ((like(x, 0) if own == -np.inf else own) / scale + entropy)


def _row_entropy_rule(g: Array, out: Array, logits: Array, scale: float) -> Array:
    if not is_recorded(g, out, logits):
        x, kept = dense(logits), (*out.shape, 1)
        rows = *top_and(LOG_TOTAL, x, (x.ndim - 1,)), g.reshape(kept), out.reshape(kept)
        return map_rule(_slope, x.shape, x.dtype, x, *rows, x.dtype.type(scale), cost=EXP_COST)
    probabilities, logs = _probabilities_and_logs(logits)
    return -g[..., None] * probabilities * (logs / scale + out[..., None])


row_entropy.defvjp(_row_entropy_rule)
