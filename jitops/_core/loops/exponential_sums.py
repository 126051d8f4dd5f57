"""The sum of each group's exponentials, and the softmax, on the row and fold templates."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import ON_HOST, Array
from jitops._core.arrays.layout import dense
from jitops._core.jit.compile import rule
from jitops._core.jit.threads import run_ranges
from jitops._core.loops.broadcast import Shape
from jitops._core.loops.elementwise import map_rule
from jitops._core.loops.fold import fold_over
from jitops._core.loops.fold_templates import Fold
from jitops._core.loops.row_steps import row_map, row_max, row_sums
from jitops._core.loops.rows import Rows
from jitops._core.rules.exponentials import below, decay, inverse, log_total, probability
from jitops._core.rules.scalar import masked
from jitops._core.rules.streaming import STACK_ITEMS, lookahead, stack_like

f32 = np.float32
KEPT = 1 << 18  # the longest row whose exponentials the CPU stores
EXP_COST = 3
_exponential = rule(lambda x, top: (decay(below(x, top)),))


def exponential_sum(finish: Any, empty: float) -> Fold:
    """A fold of ``(x, top)`` whose total is that of ``exp(x - top)``."""
    return Fold(_exponential, 1, (empty,), rule(finish))


_TOP = Fold(rule(lambda x: (x,)), 1, (-math.inf,), largest=True)
_INVERSE = exponential_sum(lambda sums, count, x, top: (inverse(sums[0]),), 0.0)
LOG_TOTAL = exponential_sum(lambda sums, count, x, top: (log_total(sums[0]),), 0.0)


def top_and(fold: Fold, x: Array, axes: Shape) -> tuple[Array, Array]:
    """Each group's maximum, and the result of an `exponential_sum` below it."""
    (top,) = fold_over(_TOP, axes, x.dtype, x)
    return top, fold_over(fold, axes, x.dtype, x, top)[0]


@rule
def _stored_exponential(j: Any, x: Any, top: Any, kept: Any) -> Any:
    kept[j] = value = decay(below(x[j], top))
    return value, f32(0)


@rule
def _scaled(x: Any, top: Any, factor: Any) -> Any:
    share = probability(x, top, factor)
    return factor if factor == 0 else share


_sum = row_sums(rule(lambda j, x, top: (decay(below(x[j], top)), f32(0))), False)
_store_and_sum = row_sums(_stored_exponential, False)
_write = row_map(rule(lambda j, x, top, factor: _scaled(x[j], top, factor)))
_scale = row_map(rule(lambda j, x, kept, factor: factor if factor == 0 else kept[j] * factor))


@rule
def top_and_total(team: Any, x: Any) -> Any:
    top = row_max(team, x, x.dtype.type(-np.inf))
    return top, _sum(team, len(x), (x, top))[0]


@rule
def _factor(total: Any, scale: Any, row: int) -> Any:
    weight: Any = scale[row] if len(scale) else f32(1)
    return scale.dtype.type(masked(weight, inverse(total)))


def _softmax_row(row: int, team: Any, x: Any, n: int, scale: Any, out: Any) -> None:
    line = x[row * n : row * n + n]
    top, total = top_and_total(team, line)
    _write(team, out[row * n : row * n + n], (line, top, _factor(total, scale, row)))


@Rows
def _stored_row(row: int, team: Any, x: Any, n: int, scale: Any, out: Any, kept: Any) -> None:
    line = x[row * n : row * n + n]
    top = row_max(team, line, x.dtype.type(-np.inf))
    total = _store_and_sum(team, n, (line, top, kept))[0]
    _scale(team, out[row * n : row * n + n], (line, kept, _factor(total, scale, row)))


_stored_body = _stored_row.body


@Rows
def _stacked_row(row: int, team: Any, x: Any, n: int, scale: Any, out: Any) -> None:
    _stored_body(row, team, x, n, scale, out, stack_like(x))


def _with_scratch(lo: int, hi: int, ahead: int, x: Array, n: int, *arrays: Array) -> None:
    _stored_row.cpu(lo, hi, ahead, x, n, *arrays, np.empty(n, x.dtype))


class _Softmax(Rows):
    def run(self, rows: int, n: int, run: int, cost: int, x: Array, *args: Any) -> None:
        """On the CPU, a second exponential costs more than a round trip through the cache."""
        if type(x) in ON_HOST and n <= STACK_ITEMS:
            _stacked_row.run(rows, n, run, cost, x, *args)
        elif type(x) in ON_HOST and n <= KEPT:
            run_ranges(_with_scratch, rows, cost * x.size, lookahead(x.nbytes, n), x, *args)
        else:
            super().run(rows, n, run, cost, x, *args)


_SOFTMAX = _Softmax(_softmax_row)


def scaled_softmax(x: Array, scale: Array, axes: Shape) -> Array:
    """The softmax times `scale`, which has a factor for each group or is None.

    A factor of 0 also hides a NaN.
    """
    x = dense(x)
    if (out := _SOFTMAX.over(axes, x.shape, x, scale)) is not None:
        return out
    top, factor = top_and(_INVERSE, x, axes)
    if scale is not None:
        factor = map_rule(masked, factor.shape, x.dtype, scale, factor)
    return map_rule(_scaled, x.shape, x.dtype, x, top, factor, cost=EXP_COST)
