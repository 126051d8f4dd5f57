"""Reductions of a rule over any axes of broadcast operands, with no temporary of their size.

How the work is divided depends on the shapes and the GPU alone, so results repeat bit for bit.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.arrays.variants import Variants
from jitops._core.jit.cuda import BLOCK, WARP, busy_threads
from jitops._core.jit.threads import run_ranges
from jitops._core.loops.axes import reduction
from jitops._core.loops.broadcast import Shape, element_steps, flatten, merge_axes
from jitops._core.loops.fold_templates import COLUMNS, ROWS, TEAMS, TILE, Fold, Moves, loop_for
from jitops._core.loops.row_steps import BATCH
from jitops._core.loops.rows import ITEMS, lanes_for, launch_teams

PART = 1 << 16  # the fewest elements worth a CPU task of their own
PART_ROWS = 512  # and the fewest of each group, which keeps the partial totals small
ONE_PART = 128  # elements that a GPU thread adds in less time than a second launch takes
_ENOUGH_TASKS = 256
_NO_PARTIALS = np.empty(0)


class _Plan(NamedTuple):
    fold: Fold
    pattern: tuple[Moves | None, ...]
    tables: tuple[Shape, Shape, Shape, Shape]  # sizes and steps of the kept, then reduced, axes
    groups: int
    length: int
    beside: int  # how many groups lie side by side in memory
    kept: Shape
    loop: Any  # for the CPU
    whole: tuple[Any, ...]  # its tasks, and its first arguments if each group is one part


@functools.lru_cache(maxsize=1024)
def _plan(fold: Fold, axes: Shape, shapes: tuple[Shape | None, ...]) -> _Plan:
    shape = shapes[0] or ()
    steps = [element_steps(own, len(shape)) for own in shapes]
    if fold.pinned is not None:
        steps[fold.pinned] = tuple(n * (a not in axes) for a, n in enumerate(steps[fold.pinned]))
    real = [axis for axis, size in enumerate(shape) if size != 1]
    # Nearly every call fits two axes, so padding to two lets them share a compiled loop.
    kept, kept_steps = merge_axes(shape, [a for a in real if a not in axes], steps, 2)
    reduced, reduced_steps = merge_axes(shape, axes, steps, 2)
    beside = kept[-1] if real and real[-1] not in axes else 1
    pattern = tuple(
        None
        if own is None
        else Moves(
            beside > 1 and kept_steps[(k + 1) * len(kept) - 1] > 0,
            reduced_steps[(k + 1) * len(reduced) - 1] > 0,
        )
        for k, own in enumerate(shapes)
    )
    tables = kept, kept_steps, reduced, reduced_steps
    groups, length = math.prod(kept), math.prod(reduced)
    loop = loop_for(COLUMNS if beside > 1 else ROWS, fold, pattern)
    tasks = groups // beside * -(-beside // TILE)
    whole = tasks, False, (groups, length, 1, length), *tables, _NO_PARTIALS
    return _Plan(
        fold, pattern, tables, groups, length, beside, reduction(shape, axes).kept, loop, whole
    )


def _split(plan: _Plan, parts: int, unit: int = 1) -> tuple[int, int, int, int]:
    """The loops' `split` for at most so many parts of each group, none empty, of whole `unit`s."""
    span = -(-plan.length // (max(parts, 1) * unit)) * unit
    return plan.groups, plan.length, -(-plan.length // span), span


@Variants
def _run(x: Array, plan: _Plan, arrays: list[Array]) -> None:
    if x.size <= PART:
        run_ranges(plan.loop, plan.whole[0], x.size, *plan.whole[1:], *arrays)
        return
    loop, tasks = plan.loop, plan.whole[0]
    shortest = max(PART_ROWS, PART // min(plan.beside, TILE))
    split = _split(plan, min(plan.length // shortest, -(-_ENOUGH_TASKS // tasks)))
    parts = split[2]
    partial = array_module(x).empty(parts * plan.fold.width * plan.groups * (parts > 1))
    args = (split, *plan.tables, partial, *arrays)
    run_ranges(loop, tasks * parts, x.size, False, *args)
    if parts > 1:
        run_ranges(loop, tasks, partial.size, True, *args)


@_run.defcuda
def _run_cuda(x: Array, plan: _Plan, arrays: list[Array]) -> None:
    pattern = tuple(how and Moves(False, how.reduced) for how in plan.pattern[1:])
    loop = loop_for(TEAMS, plan.fold, (Moves(plan.beside > 1, True), *pattern))
    lanes = 1 if 2 * plan.beside >= WARP else min(BLOCK, lanes_for(plan.tables[2][-1]))
    if plan.length <= lanes * ONE_PART:
        wanted = 1
    else:
        wanted = min(busy_threads() // (plan.groups * lanes), plan.length // (lanes * ITEMS))
    split = _split(plan, wanted, lanes * BATCH)
    parts = split[2]
    partial = array_module(x).empty(parts * plan.fold.width * plan.groups if parts > 1 else 1)
    args = (split, *plan.tables, partial, *arrays)
    launch_teams(loop, plan.groups * parts, lanes, False, *args)
    if parts > 1:  # few threads take part, so each gets few totals to wait for
        launch_teams(loop, plan.groups, lanes_for(parts * ITEMS // 4), True, *args)


def fold_over(fold: Fold, axes: Shape, dtype: Any, x: Array, *others: Any) -> tuple[Array, ...]:
    """The results of `fold` over `axes` of `x`, as arrays of `dtype` that keep those axes.

    `others` are numbers, or arrays with as many dimensions as `x` that broadcast to it.
    """
    xp = array_module(x)
    if not x.size:
        return tuple(xp.full(reduction(x.shape, axes).kept, value, dtype) for value in fold.empty)
    _, operands, shapes = flatten((dense(x), *others))
    plan = _plan(fold, axes, shapes)
    results, outs = [], []
    for _ in fold.empty:
        results.append(out := xp.empty(plan.kept, dtype))
        outs.append(out.ravel())
    _run(x, plan, outs + operands)
    return tuple(results)


def fold_stacked(fold: Fold, axes: Shape, x: Array, *others: Any) -> Array:
    """Like `fold_over` for an `x` that is not empty: its results, stacked, in the dtype of `x`."""
    _, operands, shapes = flatten((dense(x), *others))
    plan = _plan(fold, axes, shapes)
    stack = array_module(x).empty((len(fold.empty), plan.groups), x.dtype)
    _run(x, plan, [stack[k] for k in range(len(stack))] + operands)
    return stack.reshape(-1, *plan.kept)
