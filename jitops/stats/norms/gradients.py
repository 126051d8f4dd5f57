"""The primitive behind every norm, and its gradients."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.allocation import filled
from jitops._core.arrays.dtypes import cast
from jitops._core.arrays.kinds import Array, is_recorded
from jitops.autodiff.primitive import primitive
from jitops.autodiff.shapes import unbroadcast
from jitops.stats.norms import passes
from jitops.stats.norms.passes import Norm
from jitops.stats.variance import kept_moments

normalize = primitive(passes.normalize)
normalize._reads = lambda args, out: (args, out[1])


def _composed_gradients(
    needed: Any, g: Array, x: Array, weight: Array, norm: Norm
) -> tuple[Array, ...]:
    axes, style, _ = norm

    def average(values: Array) -> Array:
        return values.sum(axes, keepdims=True) / style.divisor

    unit = normalize(x, None, None, norm=norm._replace(aligned=(1,) * x.ndim))[0]
    if style.centred:
        var = kept_moments(x, None, axes, False, 0.0, np.float64)[1] + style.eps
    else:
        var = average(np.square(cast(x, np.float64))) + style.eps
    scale = cast(np.where(var == 0, 0, np.where(var == 0, 1, var) ** -0.5), x.dtype)
    scaled = g * weight
    level = average(scaled) if style.centred else 0
    dx = (scaled - level - unit * average(scaled * unit)) * scale
    return dx, needed[2] and unbroadcast(g, weight), needed[1] and unbroadcast(g * unit, weight)


@normalize.defvjp_joint
def _normalize_gradients(
    needed: Any, g: Any, out: Any, x: Array, weight: Array, bias: Array, *, norm: Norm
) -> Any:
    aligned = norm.aligned
    factor = filled(x, aligned, 1, x.dtype) if weight is None else weight.reshape(aligned)
    if is_recorded(g[0], x, weight, bias):
        dx, dbias, dweight = _composed_gradients(needed, g[0], x, factor, norm)
    else:
        wanted = any(needed[1:])
        dx, dbias, dweight = passes.backward(x, g[0], factor, out[1], norm, wanted)
    return dx, needed[1] and dweight.reshape(weight.shape), needed[2] and dbias.reshape(bias.shape)
