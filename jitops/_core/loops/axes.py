"""Axes and memory order: how the ops of this family see an array of any layout."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jitops._core.arrays.kinds import Array, detach, memory_order
from jitops._core.loops.broadcast import Shape

SHORT = 16  # a stretch of memory below this length is not worth a loop of its own


class Reduction(NamedTuple):
    """What reducing some axes of a shape leaves. Elements that are reduced together are a group."""

    kept: Shape  # with the reduced axes left in, of length 1
    dropped: Shape  # without them
    length: int  # of one group
    trailing: bool  # whether each group is one stretch of a C-contiguous array


@functools.lru_cache(maxsize=1024)
def reduction(shape: Shape, axes: Shape) -> Reduction:
    reduced = [axis in axes for axis, n in enumerate(shape) if n != 1]
    return Reduction(
        tuple(1 if axis in axes else n for axis, n in enumerate(shape)),
        tuple(n for axis, n in enumerate(shape) if axis not in axes),
        math.prod(shape[axis] for axis in axes),
        reduced == sorted(reduced),
    )


def in_memory_order(
    function: Callable[..., Any], x: Array, *others: Array, axes: Shape, **options: Any
) -> Any:
    """Call `function` with the axes of its arrays sorted as they lie in the memory of `x`.

    A Fortran-ordered or channels-last `x` is then C-contiguous, and needs no copy. `others` and the
    results, which are permuted back, have as many dimensions as `x` or are None.
    """
    raw = detach(x)
    if raw.flags.c_contiguous:
        return function(x, *others, axes=axes, **options)
    order = memory_order(raw)
    back = tuple(map(order.index, range(x.ndim)))
    arrays = [None if a is None else a.transpose(order) for a in (x, *others)]
    result = function(*arrays, axes=tuple(sorted(back[axis] for axis in axes)), **options)
    if isinstance(result, tuple):
        return tuple(each.transpose(back) for each in result)
    return result.transpose(back)


def with_ndim(x: Array, ndim: int) -> Array:
    """`x` with leading axes of length 1 added, as broadcasting would."""
    return x if x.ndim == ndim else x.reshape((1,) * (ndim - x.ndim) + x.shape)
