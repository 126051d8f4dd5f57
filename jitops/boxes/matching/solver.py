"""The assignment problem by shortest augmenting paths (Jonker and Volgenant, 1987), in float64.

Rows join one at a time, each by a search for the cheapest way to a free column, and the columns'
prices keep every step of the next search from being negative. A row that may stay unmatched has a
way out of its own, at the price `give_up`. There are no more rows than columns.

One rule serves both devices: a team of threads shares each sweep over the columns, and on the CPU
that team is one thread's vector lanes. Ties go to a free column, then to the first, so both
devices take the same steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.cuda import BLOCK, WARP, cuda, cuda_kernel
from jitops._core.jit.threads import run_ranges
from jitops._core.rules.scalar import larger, rounded_product
from jitops._core.rules.warp import power_of_two, team_reducer
from jitops.boxes.formulas.steps import i64, u64

FAILED, PAIRS = range(2)  # the words of the outcome
STUCK = -2  # a problem with no solution has ``STUCK - row`` as its first result
_VAST, _SHRINK = 1e280, 2.0**-100  # costs whose sums could overflow are scaled, which is exact
_MOST_BLOCKS = 4096


def _solver(
    team: Callable[[], Any], barrier: Callable[[], None], new_maximum: Callable[[], Any]
) -> Callable[..., None]:
    """`team` gives ``(lane, lanes)``. `new_maximum` makes a rule for the team's highest value."""
    any_flaw, team_top, team_bottom, team_nearest, team_first = (new_maximum() for _ in range(5))

    @rule
    def survey(cost: Any, sign: float, largest: float) -> Any:
        """Whether any cost is unusable, and the highest and lowest that are finite."""
        (lane, lanes), flaws, top, bottom = team(), 0, -math.inf, -math.inf
        for step in range((len(cost) - lane + lanes - 1) // lanes):
            c = sign * cost[u64(lane + step * lanes)]
            flaws += i64(not (abs(c) < largest) | (c == math.inf))
            top, bottom = larger(top, c if c < math.inf else -math.inf), larger(bottom, -c)
        return any_flaw(flaws, lanes) > 0, team_top(top, lanes), -team_bottom(bottom, lanes)

    @rule
    def relax(cost: Any, start: int, scale: float, base: float, row: int, state: Any) -> Any:
        """Try the ways through `row`; return the least distance, and the rank of its column."""
        (lane, lanes), (open_prices, distances, sources, ranks) = team(), state
        m, nearest = len(ranks), -math.inf
        steps, first = (m - lane + lanes - 1) // lanes, -2 * m
        for step in range(steps):
            j = u64(lane + step * lanes)
            way, known = base + scale * cost[u64(start) + j] - open_prices[j], distances[j]
            # Rows are numbered by their turn, so that this needs no conditional store.
            sources[j] = max(sources[j], row if way < known else 0)
            distances[j] = known = way if way < known else known
            nearest = larger(nearest, -known)
        nearest = -team_nearest(nearest, lanes)
        for step in range(steps):
            j = u64(lane + step * lanes)
            first = max(first, -ranks[j] if distances[j] == nearest else -2 * m)
        return nearest, -team_first(first, lanes)

    @rule
    def add_row(new: int, cost: Any, scale: float, give_up: float, floats: Any, ints: Any) -> bool:
        """A column's rank is its number, plus their count once it is taken."""
        prices, open_prices, distances, reached = floats[0], floats[1], floats[2], floats[3]
        owners, ranks, sources, trail = ints[0], ints[1], ints[2], ints[3]
        (lane, lanes), m = team(), len(prices)
        for step in range((m - lane + lanes - 1) // lanes):
            j = u64(lane + step * lanes)
            open_prices[j], distances[j], sources[j] = prices[j], math.inf, 0
        row, base, turn, way_out, leaver = new, 0.0, 0, give_up, 0
        while True:
            state = open_prices, distances, sources, ranks
            nearest, rank = relax(cost, row * m, scale, base, turn, state)
            if way_out < nearest or not nearest < math.inf or rank < m:
                break
            column = rank - m
            if column % lanes == lane:
                open_prices[column], distances[column] = -math.inf, math.inf
                trail[turn], reached[turn] = column, nearest
            row, turn = owners[column], turn + 1
            base = nearest - (scale * cost[row * m + column] - prices[column])
            if base + give_up < way_out:
                way_out, leaver = base + give_up, turn
        if not min(way_out, nearest) < math.inf:
            return False
        barrier()
        for k in range(lane, turn, lanes):
            prices[trail[k]] -= min(way_out, nearest) - reached[k]
        if lane == 0 and (leaver or not way_out < nearest):
            column = trail[leaver - 1] if way_out < nearest else rank
            ranks[column] = m + column
            while sources[column]:
                before = trail[sources[column] - 1]
                owners[column], column = owners[before], before
            owners[column] = new
        barrier()
        return True

    @rule
    def solve(cost: Any, options: Any, floats: Any, ints: Any, out: Any, outcome: Any) -> None:
        sign, give_up, largest, transposed = options
        (lane, lanes), m, n = team(), floats.shape[1], len(out[0])
        owners, columns = ints[0], ints[2]
        flawed, top, bottom = survey(cost, sign, largest)
        shrink = _SHRINK if max(top, -bottom) > _VAST else 1.0
        top, bottom, give_up = shrink * top, shrink * bottom, shrink * give_up
        if give_up < math.inf and bottom <= top:
            # Any higher price gives the same pairs, and would only round the costs away.
            give_up = min(give_up, top + rounded_product(abs(top) + (top - bottom), n + 1.0))
        for j in range(lane, m, lanes):
            floats[0, j], owners[j], ints[1, j] = 0.0, -1, j
        barrier()
        row = 0
        while row < n and not flawed and add_row(row, cost, sign * shrink, give_up, floats, ints):
            row += 1
        if lane == 0 and row < n:
            outcome[FAILED], out[0][0] = 1, STUCK - row
        elif lane == 0:
            columns[:n] = -1
            for j in range(0 if transposed else m):
                if owners[j] >= 0:
                    columns[owners[j]] = j
            partners, count = owners if transposed else columns[:n], 0
            for i in range(len(partners)):
                if partners[i] >= 0:
                    out[0][count], out[1][count], count = i, partners[i], count + 1
            for k in range(count, n):
                out[0][k] = out[1][k] = -1
            outcome[PAIRS] = count
        barrier()

    return solve


_solve_alone = _solver(
    rule(lambda: (0, 1)), rule(lambda: None), lambda: rule(lambda value, lanes: value)
)
_solve_in_block = _solver(
    rule(lambda: (i64(cuda.threadIdx.x), i64(cuda.blockDim.x))),
    rule(lambda: cuda.syncthreads()),
    lambda: team_reducer(rule(lambda a, b: max(a, b))),
)


@kernel
def _solve_each(lo: int, hi: int, costs: Any, options: Any, scratch: Any, out: Any) -> None:
    for b in range(lo, hi):
        _solve_alone(
            costs[b], options, scratch[0][b], scratch[1][b], (out[0][b], out[1][b]), out[2]
        )


@cuda_kernel
def _solve_by_blocks(costs: Any, options: Any, scratch: Any, out: Any) -> None:
    for b in range(i64(cuda.blockIdx.x), len(costs), i64(cuda.gridDim.x)):
        own = out[0][b], out[1][b]
        _solve_in_block(costs[b], options, scratch[0][b], scratch[1][b], own, out[2])


@Variants
def _run(costs: Array, *rest: Any) -> None:
    run_ranges(_solve_each, len(costs), 4 * costs.size, costs, *rest)


@_run.defcuda
def _run_cuda(costs: Array, options: Any, scratch: Any, out: Any) -> None:
    threads = min(BLOCK, max(WARP, power_of_two(-(-scratch[0].shape[2] // 2))))
    _solve_by_blocks.launch(min(len(costs), _MOST_BLOCKS), threads, costs, options, scratch, out)


def solve(costs: Array, options: tuple[float, float, float, bool], out: tuple[Array, ...]) -> None:
    """Fill `out`, the rows, the columns and the outcome, for dense `costs` of shape (B, N, M).

    `options` are a factor of 1 or -1 for the costs, `give_up`, a bound on the size of a finite
    cost, and whether the rows here are the caller's columns.
    """
    (problems, n, m), xp = costs.shape, array_module(costs)
    scratch = xp.empty((problems, 4, m), np.float64), xp.empty((problems, 4, m), np.int64)
    _run(costs.reshape(problems, n * m), options, scratch, out)
