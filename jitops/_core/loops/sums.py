"""Sums over axes that are taken in float64, whatever float the array holds."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.kinds import ON_HOST, Array, as_array
from jitops._core.arrays.layout import unexpanded
from jitops._core.jit.compile import rule
from jitops._core.loops.axes import in_memory_order, reduction
from jitops._core.loops.broadcast import Shape
from jitops._core.loops.fold import fold_over
from jitops._core.loops.fold_templates import Fold

f64 = np.float64
FEW = 1 << 13  # elements that NumPy converts and adds in the time that it takes to start a fold


@rule
def _sum_of_batch(xs: Any, divisor: Any) -> Any:
    """In the values' own precision, unless that overflows."""
    narrow, wide = xs[0], f64(0)
    for k in range(1, len(xs)):
        narrow += xs[k]
    if abs(narrow) < np.inf:
        return (f64(narrow),)
    for k in range(len(xs)):
        wide += xs[k]
    return (wide,)


_divided = rule(lambda sums, count, x, divisor: (sums[0] / divisor,))
_SUM = Fold(rule(lambda x, divisor: (f64(x),)), 1, (0.0,), _divided, of_batch=_sum_of_batch)
_SQUARES = Fold(rule(lambda x: (f64(x) * f64(x),)), 1, (0.0,))


def _folded(x: Array, *, axes: Shape, fold: Fold, dtype: Any, numbers: Any = ()) -> Array:
    return fold_over(fold, axes, dtype, x, *numbers)[0]


def wide_sum(x: Array, axes: Shape, divisor: float = 1) -> Array:
    """The sum over `axes`, which are kept, divided and then rounded to the dtype of a float `x`."""
    if (dtype := x.dtype).kind != "f":
        return x.sum(axes, keepdims=True)
    if x.size > FEW and (once := unexpanded(x)).size < x.size:  # as is the gradient of a sum
        whole = reduction(x.shape, axes)
        out = wide_sum(once, axes, divisor * reduction(once.shape, axes).length / whole.length)
        return out if out.shape == whole.kept else np.broadcast_to(out, whole.kept).copy()
    by_numpy = type(x) in ON_HOST and (x.size <= FEW or dtype == f64)
    if by_numpy or dtype.itemsize == 2 or not x.size:
        out = x.sum(axes, f64, None, True)
        return as_array(out if divisor == 1 else out / divisor).astype(dtype, copy=False)
    return in_memory_order(_folded, x, axes=axes, fold=_SUM, dtype=dtype, numbers=[float(divisor)])


def wide_sum_of_squares(x: Array, axes: Shape) -> Array:
    """The float64 sum of the squares over `axes`, which are kept."""
    if type(x) in ON_HOST and x.size <= FEW:
        return as_array(np.square(x, dtype=f64).sum(axes, keepdims=True))
    return in_memory_order(_folded, x, axes=axes, fold=_SQUARES, dtype=f64)
