"""The sum of each group's exponentials, and the softmax, on the row and fold templates."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import ON_HOST, Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.jit.coded import takes_coded
from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.threads import run_ranges
from jitops._core.loops.axes import SHORT, reduction
from jitops._core.loops.broadcast import Shape
from jitops._core.loops.elementwise import map_rule
from jitops._core.loops.fold import fold_over
from jitops._core.loops.fold_templates import Fold
from jitops._core.loops.row_steps import row_map, row_max, row_sums
from jitops._core.loops.rows import Rows
from jitops._core.rules.exponentials import below, decay, inverse, log_total, probability
from jitops._core.rules.scalar import larger, masked
from jitops._core.rules.streaming import STACK_ITEMS, drain, lookahead, stack_like

f32, u64 = np.float32, np.uint64
_TILE, _WIDEST = 1 << 16, 1024  # elements and columns of a tile that stays in a core's cache
KEPT = 1 << 18  # the longest row whose exponentials the CPU stores
EXP_COST = 3
_exponential = rule(lambda x, top: (decay(below(x, top)),))


def exponential_sum(finish: Any, empty: float) -> Fold:
    """A fold of ``(x, top)`` whose total is that of ``exp(x - top)``."""
    return Fold(_exponential, 1, (empty,), rule(finish))


_TOP = Fold(rule(lambda x: (x,)), 1, (-math.inf,), largest=True)
INVERSE = exponential_sum(lambda sums, count, x, top: (inverse(sums[0]),), 0.0)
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
_scaled_term = rule(lambda term, factor: factor if factor == 0 else term * factor)
_scale = row_map(rule(lambda j, x, kept, factor: _scaled_term(kept[j], factor)))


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


@rule
def _stored_row(row: int, team: Any, x: Any, n: int, scale: Any, out: Any, kept: Any) -> None:
    line = x[row * n : row * n + n]
    top = row_max(team, line, x.dtype.type(-np.inf))
    total = _store_and_sum(team, n, (line, top, kept))[0]
    _scale(team, out[row * n : row * n + n], (line, kept, _factor(total, scale, row)))


@Rows
def _stacked_row(row: int, team: Any, x: Any, n: int, scale: Any, out: Any) -> None:
    _stored_row(row, team, x, n, scale, out, stack_like(x))


@takes_coded
@kernel(allocates=True)
def _with_scratch(lo: int, hi: int, ahead: int, x: Any, n: int, scale: Any, out: Any) -> None:
    kept = np.empty(n, x.dtype)
    for row in range(lo, hi):
        _stored_row(row, (0, ahead), x, n, scale, out, kept)
    drain()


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


@takes_coded
@kernel(allocates=True)
def _softmax_columns(lo: int, hi: int, x: Any, n: int, inner: int, width: int, out: Any) -> None:
    """Over the middle axis of ``(outer, n, inner)``, in tiles of so many columns.

    A tile is copied first: its rows often lie a power of two apart, and would evict each other.
    """
    kept, tops, totals = np.empty(n * width, x.dtype), stack_like(x), stack_like(0.0)
    tiles = (inner + width - 1) // width
    for task in range(lo, hi):
        plane, tile = divmod(task, tiles)
        first, count = plane * n * inner + tile * width, min(width, inner - tile * width)
        for j in range(count):
            tops[j], totals[j] = -np.inf, 0
        for i in range(n):
            for j in range(count):
                kept[u64(i * width + j)] = value = x[u64(first + i * inner + j)]
                tops[j] = larger(tops[j], value)
        for i in range(n):
            for j in range(count):
                _stored_exponential(u64(i * width + j), kept, tops[j], kept)
            for j in range(count):  # apart, or float64 would halve the width of the exponentials
                totals[j] += kept[u64(i * width + j)]
        for j in range(count):
            tops[j] = inverse(totals[j])
        for i in range(n):
            for j in range(count):
                out[u64(first + i * inner + j)] = _scaled_term(kept[u64(i * width + j)], tops[j])


def _by_columns(x: Array, axes: Shape) -> Array:
    """The CPU's softmax over neighbouring axes with a long stretch after them; else None."""
    if type(x) not in ON_HOST or not axes or axes[-1] - axes[0] >= len(axes):
        return None
    n, inner = reduction(x.shape, axes).length, math.prod(x.shape[axes[-1] + 1 :])
    if not x.size or min(inner, _TILE // n) < SHORT:
        return None
    out, width = array_module(x).empty(x.shape, x.dtype), min(inner, _TILE // n & -SHORT, _WIDEST)
    tasks = x.size // (n * inner) * -(-inner // width)
    run_ranges(_softmax_columns, tasks, EXP_COST * x.size, x.ravel(), n, inner, width, out.ravel())
    return out


def scaled_softmax(x: Array, scale: Array, axes: Shape) -> Array:
    """The softmax times `scale`, which has a factor for each group or is None.

    A factor of 0 also hides a NaN.
    """
    x = dense(x)
    if (out := _SOFTMAX.over(axes, x.shape, x, scale)) is not None:
        return out
    if scale is None and (out := _by_columns(x, axes)) is not None:
        return out
    top, factor = top_and(INVERSE, x, axes)
    if scale is not None:
        factor = map_rule(masked, factor.shape, x.dtype, scale, factor)
    return map_rule(_scaled, x.shape, x.dtype, x, top, factor, cost=EXP_COST)
