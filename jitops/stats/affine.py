"""``(x - centre) * scale + offset`` in one pass, with the centre subtracted first."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.dtypes import cast
from jitops._core.arrays.kinds import Array, is_recorded
from jitops._core.jit.compile import FUSE, rule
from jitops._core.loops.elementwise import map_rule
from jitops._core.loops.fold import fold_over
from jitops._core.loops.fold_templates import Fold
from jitops.autodiff.primitive import primitive
from jitops.autodiff.shapes import unbroadcast
from jitops.stats.affine_cpu import linear_map, suits_linear_map


@rule(fastmath=FUSE)
def _rescaled(x: Any, centre: Any, scale: Any, offset: Any) -> Any:
    return (x - centre) * scale + offset


@rule(fastmath=FUSE)
def _parameter_terms(x: Any, g: Any, centre: Any) -> Any:
    return g, g * (x - centre)


_PRODUCT = rule(lambda a, b: a * b)
_PARAMETER_SUMS = Fold(_parameter_terms, 2, (0.0, 0.0))


@primitive
def rescale(x: Array, centre: Array, scale: Array, offset: Array) -> Array:
    """The result is like `x`. The rest share one shape, of as many dimensions, that broadcasts."""
    if suits_linear_map(x, scale):
        return linear_map(x, None, centre, scale, offset)
    return map_rule(_rescaled, x.shape, x.dtype, x, centre, scale, offset)


@rescale.defvjp_joint
def _rescale_gradients(
    needed: Any, g: Array, out: Array, x: Array, centre: Array, scale: Array, offset: Array
) -> Any:
    if is_recorded(g, x, centre, scale):
        total = unbroadcast(cast(g, scale.dtype), offset)
        return cast(g * scale, x.dtype), -total * scale, unbroadcast(g * (x - centre), scale), total
    gradient = map_rule(_PRODUCT, x.shape, x.dtype, g, scale) if needed[0] else None
    if not any(needed[1:]):
        return gradient, None, None, None
    axes = tuple(axis for axis, n in enumerate(scale.shape) if n == 1)
    total, moment = fold_over(_PARAMETER_SUMS, axes, scale.dtype, x, g, centre)
    with np.errstate(invalid="ignore", over="ignore"):
        return gradient, -total * scale, moment, total
