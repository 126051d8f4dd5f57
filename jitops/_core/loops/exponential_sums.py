"""The softmax family's rules, and its fused kernels for groups that are rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import FUSE, kernel, rule
from jitops._core.jit.threads import run_ranges
from jitops._core.loops.rows import (
    join_team,
    lanes_for,
    launch_teams,
    row_map,
    row_max,
    row_sums,
    team_kernel,
)
from jitops._core.rules.exponentials import decay
from jitops._core.rules.scalar import log
from jitops._core.rules.streaming import drain, lookahead

f32, f64 = np.float32, np.float64
KEPT = 1 << 18  # the longest row whose exponentials the CPU stores


@rule
def below(x: Any, top: Any) -> Any:
    """``x - top``, where `top` is the group's maximum: 0 at inf, and -inf for a masked entry."""
    top = top if top > f32(-np.inf) else f32(0)
    return f32(0) if x == top else x - top


@rule
def inverse(total: Any) -> Any:
    """What turns exponentials into probabilities; 0 for a group that is masked throughout."""
    return f64(0) if total == 0 else 1 / f64(total)


@rule
def log_total(total: Any) -> Any:
    """What turns differences into log-probabilities; those of a masked group stay -inf."""
    return f64(0) if total == 0 else log(f64(total))


@rule
def probability(x: Any, top: Any, factor: Any) -> Any:
    return decay(below(x, top)) * factor


@rule
def log_probability(x: Any, top: Any, logarithm: Any) -> Any:
    return below(x, top) - logarithm


@rule(fastmath=FUSE)
def softmax_term(y: Any, g: Any) -> Any:
    # The gradient that arrives for a probability of 0 is often infinite, as from a logarithm.
    return (f32(0) if y == 0 else g * y,)


@rule
def softmax_gradient(y: Any, g: Any, total: Any) -> Any:
    return f32(0) if y == 0 else y * (g - total)


@rule
def log_softmax_term(y: Any, g: Any) -> Any:
    return (g,)


@rule(fastmath=FUSE)
def log_softmax_gradient(y: Any, g: Any, total: Any) -> Any:
    return g - decay(y) * total


@rule
def _exponential(j: Any, x: Any, top: Any) -> Any:
    return decay(below(x[j], top)), f32(0)


@rule
def _stored_exponential(j: Any, x: Any, top: Any, kept: Any) -> Any:
    kept[j] = value = decay(below(x[j], top))
    return value, f32(0)


@rule
def _scaled(j: Any, x: Any, kept: Any, factor: Any) -> Any:
    return kept[j] * factor


@rule
def _probability(j: Any, x: Any, top: Any, factor: Any) -> Any:
    return probability(x[j], top, factor)


@rule
def _log_probability(j: Any, x: Any, top: Any, logarithm: Any) -> Any:
    return log_probability(x[j], top, logarithm)


_sum, _store_and_sum = row_sums(_exponential, False), row_sums(_stored_exponential, False)
_scale, _write, _write_log = row_map(_scaled), row_map(_probability), row_map(_log_probability)


@rule
def top_and_total(team: Any, x: Any) -> Any:
    top = row_max(team, x, x.dtype.type(-np.inf))
    return top, _sum(team, len(x), (x, top))[0]


# A row's algorithm takes (row, team, n, x, extra, out), where the arrays are flat.


@rule
def logsumexp_row(row: int, team: Any, n: int, x: Any, extra: Any, out: Any) -> None:
    top, total = top_and_total(team, x[row * n : row * n + n])
    if team[0] == 0:
        out[row] = top + log(total)


@rule
def log_softmax_row(row: int, team: Any, n: int, x: Any, extra: Any, out: Any) -> None:
    line = x[row * n : row * n + n]
    top, total = top_and_total(team, line)
    _write_log(team, out[row * n : row * n + n], (line, top, x.dtype.type(log_total(total))))


@rule
def softmax_row(row: int, team: Any, n: int, x: Any, extra: Any, out: Any) -> None:
    """`extra` has a factor for each row, or is empty."""
    line = x[row * n : row * n + n]
    top, total = top_and_total(team, line)
    factor = x.dtype.type(inverse(total) * (extra[row] if len(extra) else f32(1)))
    _write(team, out[row * n : row * n + n], (line, top, factor))


@kernel
def _stored_softmax_rows(
    lo: int, hi: int, ahead: int, n: int, x: Any, extra: Any, out: Any, kept: Any
) -> None:
    """On the CPU, a second exponential costs more than a round trip through the cache."""
    team = 0, ahead
    for row in range(lo, hi):
        line = x[row * n : row * n + n]
        top = row_max(team, line, x.dtype.type(-np.inf))
        total = _store_and_sum(team, n, (line, top, kept))[0]
        factor = x.dtype.type(inverse(total) * (extra[row] if len(extra) else f32(1)))
        _scale(team, out[row * n : row * n + n], (line, kept, factor))
    drain()


def _with_scratch(lo: int, hi: int, ahead: int, n: int, x: Array, *arrays: Array) -> None:
    _stored_softmax_rows(lo, hi, ahead, n, x, *arrays, np.empty(n, x.dtype))


@functools.cache
def gradient_row(term: Callable[..., Any], gradient: Callable[..., Any]) -> Callable[..., None]:
    """The algorithm that fills a row with ``gradient(y, g, sum of term(y, g))``."""

    @rule
    def term_at(j: Any, y: Any, g: Any) -> Any:
        return term(y[j], g[j])[0], f32(0)

    @rule
    def gradient_at(j: Any, y: Any, g: Any, total: Any) -> Any:
        return gradient(y[j], g[j], total)

    add, write = row_sums(term_at, False, streams=2), row_map(gradient_at, (1,))

    @rule
    def body(row: int, team: Any, n: int, y: Any, g: Any, out: Any) -> None:
        args = y[row * n :], g[row * n :]
        total = y.dtype.type(add(team, n, args)[0])
        write(team, out[row * n : row * n + n], (*args, total))

    return body


@functools.cache
def _kernels(body: Callable[..., None]) -> tuple[Any, Any]:
    @kernel
    def softmax_rows(lo: int, hi: int, ahead: int, n: int, x: Any, extra: Any, out: Any) -> None:
        for row in range(lo, hi):
            body(row, (0, ahead), n, x, extra, out)
        drain()

    @team_kernel
    def softmax_teams(rows: int, lanes: int, n: int, x: Any, extra: Any, out: Any) -> None:
        row, team = join_team(rows, lanes)
        body(row, team, n, x, extra, out)

    return softmax_rows, softmax_teams


@Variants
def each_row(x: Array, extra: Array, out: Array, n: int, body: Callable[..., None]) -> None:
    """Run a row's algorithm on each `n` elements of `x`."""
    loop = _with_scratch if body is softmax_row and n <= KEPT else _kernels(body)[0]
    run_ranges(loop, x.size // n, 3 * x.size, lookahead(x.nbytes, n), n, x, extra, out)


@each_row.defcuda
def _each_row_cuda(x: Array, extra: Array, out: Array, n: int, body: Callable[..., None]) -> None:
    launch_teams(_kernels(body)[1], x.size // n, lanes_for(n), n, x, extra, out)
