"""The loops of a `Fold`, generated for each pattern of operands.

A task reduces one part of one group (of a tile of groups, in `COLUMNS`). If groups have several
parts, tasks leave their totals in `partial`, and the same loop runs again, `merging` them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jitops._core.jit.coded import takes_coded
from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.cuda import cuda_kernel
from jitops._core.jit.generate import generate
from jitops._core.loops.broadcast import offset, split
from jitops._core.loops.row_steps import BATCH, STRETCH, row_walk
from jitops._core.rules.quads import fetcher, unrolled
from jitops._core.rules.scalar import larger, plus
from jitops._core.rules.streaming import STACK_ITEMS, stack_like
from jitops._core.rules.warp import join_team, team_reducer

TILE = STACK_ITEMS // 4  # columns in one task; their totals stay in the first-level cache


@dataclass(frozen=True, eq=False)
class Fold:
    """A reduction: `width` float64 totals, at most 4, of ``term(*operands)`` over each group.

    ``finish(totals, count, *operands)``, given the operands of the group's first element, turns
    them into the results.
    """

    term: Callable[..., Any]
    width: int
    empty: tuple[float, ...]  # the results for a group with no elements
    finish: Callable[..., Any] | None = None
    largest: bool = False  # the totals are maxima, not sums
    pinned: int | None = None  # an operand that stays at each group's first element
    # For CUDA: the sums of the terms, given a tuple of values in place of the first operand.
    of_batch: Callable[..., Any] | None = None


class Moves(NamedTuple):
    """Whether an array operand moves along the last kept axis, and along the last reduced one."""

    kept: bool
    reduced: bool


# A line with $k is repeated for each array operand, with $w for each total, with $r each result.
_SIGNATURE = "merging, split, kept, kept_steps, reduced, reduced_steps, partial, {outs}, {names}"

# For groups whose last axis is the array's, so that neighbours in memory are summed.
ROWS = """
def loop(lo, hi, {signature}):
    groups, count, parts, span = split
    part, group = divmod(lo, groups)
    for _ in range(lo, hi):
        base$k = offset(group, kept, kept_steps, $k)
        total$w = float64(START)
        done, stop = part * span, 0 if merging else min(part * span + span, count)
        within = done % reduced[-1] if part else 0
        while done < stop:
            n = min(reduced[-1] - within, stop - done, STRETCH)
            at$k = base$k + offset(done, reduced, reduced_steps, $k)
            run$w = START
            for j in range(n):
                terms = term({along_row})
                run$w = combine(run$w, terms[$w])
            total$w = combine(total$w, run$w)
            done, within = done + n, within + n if within + n < reduced[-1] else 0
        for other in range(parts if merging else 0):
            total$w = combine(total$w, partial[(other * WIDTH + $w) * groups + group])
        if parts > 1 and not merging:
            partial[(part * WIDTH + $w) * groups + group] = total$w
        else:
            results = {finish}
            out$r[uint64(group)] = results[$r]
        part, group = (part, group + 1) if group + 1 < groups else (part + 1, 0)
"""

# For groups that lie side by side. Four rows at a time save most loads and stores of the totals.
COLUMNS = """
def loop(lo, hi, {signature}):
    groups, count, parts, span = split
    totals = stack_like(partial)
    tiles = (kept[-1] + TILE - 1) // TILE
    step$k = reduced_steps[($k + 1) * len(reduced) - 1]
    for task in range(lo, hi):
        part, place = divmod(task, groups // kept[-1] * tiles)
        line, tile = divmod(place, tiles)
        first, n = line * kept[-1] + tile * TILE, min(TILE, kept[-1] - tile * TILE)
        base$k = offset(first, kept, kept_steps, $k)
        for j in range(n):
            totals[$w * TILE + j] = START
        done, stop = part * span, 0 if merging else min(part * span + span, count)
        while done < stop:
            rows = min(reduced[-1] - done % reduced[-1], stop - done)
            at$k = base$k + offset(done, reduced, reduced_steps, $k)
            for block in range(rows >> 2):
                for j in range(n):
                    run$w = START
                    for below in range(4):
                        i = 4 * block + below
                        terms = term({across})
                        run$w = combine(run$w, terms[$w])
                    totals[$w * TILE + j] = combine(totals[$w * TILE + j], run$w)
            for i in range(rows & -4, rows):
                for j in range(n):
                    terms = term({across})
                    totals[$w * TILE + j] = combine(totals[$w * TILE + j], terms[$w])
            done += rows
        for other in range(parts if merging else 0):
            for j in range(n):
                left = uint64(other * WIDTH * groups + first + j)
                right$w = partial[left + uint64($w * groups)]
                totals[$w * TILE + j] = combine(totals[$w * TILE + j], right$w)
        if parts > 1 and not merging:
            for j in range(n):
                partial[uint64((part * WIDTH + $w) * groups + first + j)] = totals[$w * TILE + j]
        else:
            for j in range(n):
                total$w = totals[$w * TILE + j]
                results = {finish_column}
                out$r[uint64(first + j)] = results[$r]
"""

# A team for each task. Groups that lie side by side get teams of one, which read side by side.
TEAMS = """
@rule
def add(runs, j, values):
    terms = term({batched})
    total$w = combine(runs[$w], terms[$w])
    return {totals}

add_all = unrolled(add)

@rule
def step(totals, values):
    runs = {batch}
    total$w = combine(totals[$w], float64(runs[$w]))
    return {totals}

walk = row_walk(step, BATCH)

def loop(tasks, lanes, {signature}):
    groups, count, parts, span = split
    task, (lane, _) = join_team(tasks, lanes)
    part, group = divide(task, groups)
    base$k = offset(group, kept, kept_steps, $k)
    step$k = reduced_steps[($k + 1) * len(reduced) - 1]
    total$w = float64(START)
    done, stop = part * span, 0 if merging else min(part * span + span, count)
    within = divide(done, reduced[-1])[1]
    while done < stop:
        n = min(reduced[-1] - within, stop - done)
        at$k = base$k + offset(done, reduced, reduced_steps, $k)
{stretch}
        done, within = done + n, 0
    other = lane if merging else parts
    while other < parts:
        total$w = combine(total$w, partial[uint64(($w * groups + group) * parts + other)])
        other += lanes
    total$w = across_team(total$w, lanes)
    if lane == 0:
        if parts > 1 and not merging:
            partial[uint64(($w * groups + group) * parts + part)] = total$w
        else:
            results = {finish}
            out$r[uint64(group)] = results[$r]
"""
_NEIGHBOURS = """
        {totals} = walk((lane, lanes), n, ({rows},), {totals})
"""
_APART = """
        i = lane
        while i + (BATCH - 1) * lanes < n:
            {totals} = step({totals}, ({many},))
            i += BATCH * lanes
        while i < n:
            {totals} = step({totals}, ({one},))
            i += lanes
"""


def _team_parts(fold: Fold, pattern: tuple[Moves | None, ...], totals: str) -> dict[str, str]:
    """In this pattern, the first operand's `kept` says that a group's elements are not adjacent."""

    def operands(moving: str, held: str = "x{k}[uint64(at{k})]", number: str = "x{k}") -> str:
        forms = [(moving if how.reduced else held) if how else number for how in pattern]
        return ", ".join(form.format(k=k) for k, form in enumerate(forms))

    return {
        "batched": operands("values[{k}][j]", "values[{k}]", "values[{k}]"),
        "batch": "of_batch(*values)"
        if fold.of_batch
        else f"add_all(({'START, ' * fold.width}), values)",
        "stretch": (_APART if pattern[0] and pattern[0].kept else _NEIGHBOURS).format(
            totals=totals,
            rows=operands("x{k}[at{k}:]"),
            many=operands("spaced((x{k},), at{k} + i * step{k}, lanes * step{k})[0]"),
            one=operands("(x{k}[uint64(at{k} + i * step{k})],)"),
        ),
    }


@functools.cache
def loop_for(template: str, fold: Fold, pattern: tuple[Moves | None, ...]) -> Any:
    """The kernel of a template. In `pattern`, None stands for an operand that is a number."""

    def reads(start: str, kept: str = "", reduced: str = "") -> str:
        return ", ".join(
            f"x{k}[uint64({start}{k}{kept * how.kept}{reduced.format(k=k) * how.reduced})]"
            if how
            else f"x{k}"
            for k, how in enumerate(pattern)
        )

    def finish(operands: str) -> str:
        return f"finish({totals}, count, {operands})" if fold.finish else totals

    totals = "({})".format("".join(f"total{w}, " for w in range(fold.width)))
    results = range(len(fold.empty))
    streams = sum(bool(how and how.reduced) for how in pattern)
    batch = BATCH if streams == 1 else BATCH // 2
    source = template.format(
        signature=_SIGNATURE.format(
            outs=", ".join(f"out{r}" for r in results),
            names=", ".join(f"x{k}" for k in range(len(pattern))),
        ),
        along_row=reads("at", reduced=" + j"),
        across=reads("at", " + j", " + i * step{k}"),
        totals=totals,
        finish=finish(reads("base")),
        finish_column=finish(reads("base", " + j")),
        **_team_parts(fold, pattern, totals),
    )
    combine = larger if fold.largest else plus
    known = {
        "term": fold.term,
        "finish": fold.finish,
        "combine": combine,
        "across_team": team_reducer(combine),
        "START": np.float32(-np.inf if fold.largest else 0),  # float64 terms widen it
        "WIDTH": fold.width,
        "BATCH": batch,
        "of_batch": fold.of_batch,
        "spaced": fetcher(1, batch),
        "row_walk": row_walk,
        "rule": rule,
        "unrolled": unrolled,
        "divide": split,
        "STRETCH": STRETCH,
        "TILE": TILE,
        "offset": offset,
        "join_team": join_team,
        "stack_like": stack_like,
    }
    arrays = [k for k, how in enumerate(pattern) if how]
    loop = generate(source, known, k=arrays, w=range(fold.width), r=results)
    if template is TEAMS:
        return takes_coded(cuda_kernel(loop, min_blocks=3 if streams <= 2 else 2))
    return takes_coded(kernel(loop))
