"""The gradient of a box formula as one kernel, with no memory beyond its inputs and results."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.arrays.variants import Variants
from jitops._core.jit.coded import reads_coded, takes_coded
from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.cuda import BLOCK, cuda, cuda_kernel
from jitops._core.jit.threads import run_ranges
from jitops._core.loops.broadcast import split
from jitops._core.loops.index import Each
from jitops._core.loops.rows import lanes_for
from jitops._core.rules.scalar import like, lowest_bit, plus
from jitops._core.rules.warp import team_reducer, thread_index
from jitops.autodiff.symbolic import gradient_rule
from jitops.boxes.formulas.formula import Formula, reader
from jitops.boxes.formulas.steps import i64, u64

_RUN = 64  # terms added in their own precision before they join a float64 total
_COST = 8  # of a gradient, in values

_slopes = functools.cache(gradient_rule)


@rule
def _write(out: Any, row: int, values: Any) -> None:
    for k in range(len(values)):
        out[u64(len(values) * row + k)] = values[k]


@functools.cache
def _by_rows(formula: Formula, options: int | None, of_a: bool, of_b: bool) -> Each:
    """Which gradients are wanted is compiled in: a store under a test would not vectorize."""
    slopes, width = _slopes(formula.function, formula.width, options), formula.width
    read = reader(width)
    read_seed, seeds = (reader(4), 4) if formula.gives_box else (rule(lambda g, i, _: (g[i],)), 1)

    @takes_coded
    @Each
    def pull_back(i: Any, a: Any, b: Any, options: Any, g: Any, da: Any, db: Any) -> None:
        row = i64(i)
        seed = read_seed(g, seeds * row, 1)
        by_a, by_b = slopes(read(a, width * row, 1), read(b, width * row, 1), options, seed)
        if of_a:
            _write(da, row, by_a)
        if of_b:
            _write(db, row, by_b)

    return pull_back


def _sum_of_pairs(slopes: Callable[..., Any], width: int, side: int) -> Callable[..., Any]:
    """A rule: a thread's share of the gradient of one box of `a` (side 0) or of `b` (side 1).

    It gives six sums, and repeats the last of a box with fewer values.
    """
    read, (c2, c3, c4, c5) = reader(width), (min(k, width - 1) for k in range(2, 6))

    @rule
    def share(row: int, team: Any, sizes: Any, a: Any, b: Any, options: Any, g: Any) -> Any:
        (k, lanes), (n, m), count = team, sizes, sizes[1 - side]
        batch, own = split(row, sizes[side])
        t0 = t1 = t2 = t3 = t4 = t5 = np.float64(0)
        while k < count:
            r0 = r1 = r2 = r3 = r4 = r5 = like(a[0], 0)
            for step in range(min(_RUN, split(count - k + lanes - 1, lanes)[0])):
                i, j = (k + step * lanes, own) if side else (own, k + step * lanes)
                i += batch * n
                boxes = read(a, width * i, 1), read(b, width * (batch * m + j), 1)
                s = slopes(boxes[0], boxes[1], options, (g[u64(i * m + j)],))[side]
                r0, r1, r2 = plus(r0, s[0]), plus(r1, s[1]), plus(r2, s[c2])
                r3, r4, r5 = plus(r3, s[c3]), plus(r4, s[c4]), plus(r5, s[c5])
            t0, t1, t2, t3, t4, t5 = t0 + r0, t1 + r1, t2 + r2, t3 + r3, t4 + r4, t5 + r5
            k += _RUN * lanes
        return t0, t1, t2, t3, t4, t5

    return share


@functools.cache
def _by_pairs(formula: Formula, options: int | None) -> tuple[Any, Any]:
    """A task sums the gradient of one box. Those of `a` come first."""
    slopes, width = _slopes(formula.function, formula.width, options), formula.width
    of_a, of_b = (_sum_of_pairs(slopes, width, side) for side in (0, 1))
    team_sum = team_reducer(plus)

    @reads_coded
    @kernel
    def pair_gradients(lo: int, hi: int, da: Any, db: Any, *args: Any) -> None:
        rows = len(da) // width
        for task in range(lo, hi):
            out, row = (da, task) if task < rows else (db, task - rows)
            sums = of_a(row, (0, 1), *args) if task < rows else of_b(row, (0, 1), *args)
            for k in range(width):
                out[width * row + k] = sums[k]

    @reads_coded
    @cuda_kernel(min_blocks=1)
    def pair_gradient_teams(first_b: int, sizes: Any, da: Any, db: Any, args: Any) -> None:
        """A block has teams of one size, for `a` or, from the block `first_b` on, for `b`."""
        is_a = cuda.blockIdx.x < first_b
        out, lanes = (da, sizes[0]) if is_a else (db, sizes[1])
        index = thread_index() - (0 if is_a else first_b * BLOCK)
        row = min(index >> lowest_bit(lanes), len(out) // width - 1)
        team = index & lanes - 1, lanes
        sums = of_a(row, team, *args) if is_a else of_b(row, team, *args)
        for k in range(width):
            total = team_sum(sums[k], lanes)
            if team[0] == 0:
                out[width * row + k] = total

    return pair_gradients, pair_gradient_teams


@Variants
def _pull_back_pairs(da: Array, db: Array, kernels: Any, formula: Formula, args: Any) -> None:
    tasks, work = (da.size + db.size) // formula.width, args[-1].size * formula.cost * _COST
    run_ranges(kernels[0], tasks, work, da, db, *args)


@_pull_back_pairs.defcuda
def _pull_back_pairs_cuda(da: Array, db: Array, kernels: Any, formula: Formula, args: Any) -> None:
    lanes = tuple(min(BLOCK, lanes_for(4 * count)) for count in args[0][::-1])
    blocks = [
        -(-out.size // formula.width * n // BLOCK) for out, n in zip((da, db), lanes, strict=True)
    ]
    kernels[1].launch(sum(blocks), BLOCK, blocks[0], lanes, da, db, args)


def gradients(
    formula: Formula, a: Array, b: Array, options: Any, g: Array, needed: Any, pairwise: bool
) -> list[Array]:
    """The gradients of `a` and `b` that are `needed`, given `g`, that of the formula's values."""
    xp = array_module(a)
    make = xp.empty if g.size else xp.zeros
    found = [make(x.shape if need else 0, x.dtype) for x, need in zip((a, b), needed, strict=True)]
    if g.size:
        count, outs = len(options) if type(options) is tuple else None, [x.ravel() for x in found]
        args = dense(a).ravel(), dense(b).ravel(), options, dense(g).ravel()
        if pairwise:
            _pull_back_pairs(*outs, _by_pairs(formula, count), formula, (g.shape[-2:], *args))
        else:
            rows = a.size // formula.width
            _by_rows(formula, count, *map(bool, needed)).run(
                rows, formula.cost * _COST, *args, *outs
            )
    return found
