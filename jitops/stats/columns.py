"""A CPU loop for linear maps whose coefficients run along the last axes, as with channels last.

The coefficients are repeated until they span a long row, so the loop is as fast for three
channels as for a thousand.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

from jitops._core.compile import FUSE, kernel, rule
from jitops._core.dispatch import Variants
from jitops._core.kinds import Array
from jitops._core.layout import dense
from jitops._core.threads import run_ranges
from jitops.stats.arrange import Shape
from jitops.stats.memory import drain, lookahead
from jitops.stats.teams import row_map

WIDTH = 512
SMALL = 1 << 12  # up to this many elements, the table costs more than it saves


@rule(fastmath=FUSE)
def _of_one(j: Any, x: Any, g: Any, centre: Any, scale: Any, offset: Any, gain: Any) -> Any:
    return (x[j] - centre[j]) * scale[j] + offset[j]


@rule(fastmath=FUSE)
def _of_two(j: Any, x: Any, g: Any, centre: Any, scale: Any, offset: Any, gain: Any) -> Any:
    return g[j] * gain[j] + _of_one(j, x, g, centre, scale, offset, gain)


@functools.cache
def _loop(inputs: int) -> Any:
    write = row_map(_of_two if inputs == 2 else _of_one, inputs)

    @kernel
    def map_rows(lo: int, hi: int, ahead: int, table: Any, x: Any, g: Any, out: Any) -> None:
        samples, count, width = table.shape
        length = len(x) // samples
        sample, start = divmod(lo, (length + width - 1) // width)
        start *= width
        for _ in range(lo, hi):
            at, own = sample * length + start, table[sample]
            args = x[at:], g[at:], own[0], own[1], own[2], own[count - 1]
            write((0, ahead), out[at : at + min(width, length - start)], args)
            sample, start = (sample, start + width) if start + width < length else (sample + 1, 0)
        drain()

    return map_rows


@functools.lru_cache(maxsize=256)
def _sizes(shape: Shape, coefficients: Shape) -> Shape | None:
    """(samples, rows, channels), if there are many rows and they share their coefficients."""
    axes = [(own != 1, n) for n, own in zip(shape, coefficients, strict=True) if n != 1]
    runs = [math.prod(n for _, n in same) for _, same in itertools.groupby(axes, lambda a: a[0])]
    if len(runs) in (2, 3) and axes[-1][0] and runs[-2] >= 16:
        return (1, *runs)[-3:]
    return None


@Variants
def suits_columns(x: Array, *coefficients: Array) -> bool:
    """Whether `map_columns` takes coefficients that broadcast like these."""
    if x.size <= SMALL or not x.flags.c_contiguous:
        return False
    return _sizes(x.shape, np.broadcast_shapes(*(c.shape for c in coefficients))) is not None


suits_columns.defcuda(lambda x, *coefficients: False)  # a GPU's threads need no long rows


def map_columns(x: Array, g: Array, *coefficients: Array) -> Array:
    """``(x - centre) * scale + offset``, plus ``g * gain`` unless `g` is None."""
    stacked = np.stack(np.broadcast_arrays(*coefficients))
    samples, rows, channels = _sizes(x.shape, stacked.shape[1:]) or ()
    table = stacked.reshape(-1, samples, channels).swapaxes(0, 1)
    table = dense(np.tile(table, max(1, min(WIDTH // channels, rows // 16))))
    out, flat = np.empty(x.shape, x.dtype), dense(x).ravel()
    tasks = samples * -(-rows * channels // table.shape[2])
    arrays = table, flat, flat if g is None else dense(g).ravel(), out.ravel()
    run_ranges(_loop(1 if g is None else 2), tasks, x.size, lookahead(out, 0), *arrays)
    return out
