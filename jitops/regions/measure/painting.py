"""From regions back to their elements: painting a value over each, and listing its positions."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.threads import run_ranges
from jitops.regions.bits.planes import U
from jitops.regions.bits.words import fill_run
from jitops.regions.measure.geometry import areas
from jitops.regions.measure.runs import Runs
from jitops.regions.measure.sweep import sweep


def _paint_step(add: Any, lower: Any) -> Any:
    @rule
    def step(
        tables: Any, row: int, slot: int, start: int, end: int, out: Any, values: Any, channels: int
    ) -> None:
        for channel in range(channels):
            value = values[U(slot * channels + channel)]
            for at in range(start, end):
                out[U(at * channels + channel)] = value

    return step


@kernel
def _paint_in_order(
    lo: int, hi: int, out: Any, starts: Any, ends: Any, slots: Any, values: Any, zero: Any
) -> None:
    at, limit = ends[lo - 1] if lo else 0, ends[hi - 1] if hi < len(ends) else len(out)
    for run in range(lo, hi):
        fill_run(out, at, starts[U(run)], limit, zero)
        at = ends[U(run)]
        fill_run(out, starts[U(run)], at, limit, values[U(slots[U(run)])])
    fill_run(out, at, limit, limit, zero)


def _on_zeros(values: Array, runs: Runs) -> Array:
    trailing = values.shape[1:]
    out = array_module(values).zeros(runs.shape + trailing, values.dtype)
    table, channels = (dense(values).ravel(), trailing[0]) if trailing else (values, 1)
    sweep(_paint_step, runs, data=out.ravel(), given=table, numbers=channels)
    return out


@Variants
def _painted(values: Array, runs: Runs) -> Array:
    """The CPU writes single values and the gaps between them in one pass."""
    if values.ndim > 1 or not len(runs.starts):
        return _on_zeros(values, runs)
    out, zero = np.empty(runs.shape, values.dtype), values.dtype.type(0)
    run_ranges(_paint_in_order, len(runs.starts), out.size, out.ravel(), *runs[:3], values, zero)
    return out


_painted.defcuda(_on_zeros)


def paint(runs: Runs, values: Array) -> Array:
    """An image with ``values[slot]``, a number or a row of them, over each run; else zeros."""
    out, ndim = _painted(values, runs), len(runs.shape)
    return out.transpose(*range(ndim)[::-1], *range(ndim, out.ndim)) if runs.backwards else out


def _position_step(add: Any, lower: Any) -> Any:
    @rule
    def step(
        tables: Any, row: int, offset: int, start: int, end: int, out: Any, given: Any, numbers: Any
    ) -> None:
        for k in range(end - start):
            out[U(offset + k)] = start + k

    return step


def grouped(runs: Runs) -> tuple[Array, Array]:
    """The flat positions of the elements, slot by slot, and the edges of the slots among them."""
    xp = array_module(runs.starts)
    order = xp.argsort(runs.slots, kind="stable")
    starts, ends = runs.starts[order], runs.ends[order]
    lengths = ends - starts
    edges = xp.zeros(runs.ids.size + 1, np.int64)
    edges[1:] = areas(runs).cumsum()
    positions = xp.empty(int(edges[-1]), np.int64)
    placed = runs._replace(starts=starts, ends=ends, slots=lengths.cumsum() - lengths)
    sweep(_position_step, placed, data=positions)
    return positions, edges
