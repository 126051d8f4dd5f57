"""The primitive behind every norm, and its gradients."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.allocation import filled
from jitops._core.arrays.dtypes import cast
from jitops._core.arrays.kinds import Array, array_module, detach, is_recorded
from jitops._core.loops.axes import in_memory_order
from jitops._core.loops.broadcast import Shape
from jitops.autodiff.primitive import primitive
from jitops.autodiff.shapes import unbroadcast
from jitops.stats.norms import passes
from jitops.stats.norms.passes import Style
from jitops.stats.variance import kept_moments


class Norm(NamedTuple):
    axes: Shape  # of a group
    style: Style
    aligned: Shape  # the shape in which the parameters broadcast


@primitive
def _normalize(x: Array, weight: Array, bias: Array, *, norm: Norm) -> Any:
    axes, style, aligned = norm
    weight = filled(x, aligned, 1, x.dtype) if weight is None else weight.reshape(aligned)
    bias = array_module(x).zeros(aligned, x.dtype) if bias is None else bias.reshape(aligned)
    return passes.forward(x, weight, bias, axes, style)


def _composed_gradients(
    needed: Any, g: Array, x: Array, weight: Array, norm: Norm
) -> tuple[Array, ...]:
    axes, style, _ = norm

    def average(values: Array) -> Array:
        return values.sum(axes, keepdims=True) / style.divisor

    unit = _normalize(x, None, None, norm=norm._replace(aligned=(1,) * x.ndim))[0]
    if style.centred:
        var = kept_moments(x, None, axes, False, 0.0, np.float64)[1] + style.eps
    else:
        var = average(np.square(cast(x, np.float64))) + style.eps
    scale = cast(np.where(var == 0, 0, np.where(var == 0, 1, var) ** -0.5), x.dtype)
    scaled = g * weight
    level = average(scaled) if style.centred else 0
    dx = (scaled - level - unit * average(scaled * unit)) * scale
    return dx, needed[2] and unbroadcast(g, weight), needed[1] and unbroadcast(g * unit, weight)


@_normalize.defvjp_joint
def _normalize_gradients(
    needed: Any, g: Any, out: Any, x: Array, weight: Array, bias: Array, *, norm: Norm
) -> Any:
    axes, style, aligned = norm
    factor = filled(x, aligned, 1, x.dtype) if weight is None else weight.reshape(aligned)
    if is_recorded(g[0], x, weight, bias):
        dx, dbias, dweight = _composed_gradients(needed, g[0], x, factor, norm)
    else:
        wanted = any(needed[1:])
        dx, dbias, dweight = passes.backward(x, g[0], factor, out[1], axes, style, wanted)
    return dx, needed[1] and dweight.reshape(weight.shape), needed[2] and dbias.reshape(bias.shape)


def normalize(x: Array, weight: Array, bias: Array, norm: Norm) -> Array:
    """Each parameter is None, or has the dtype of `x` and as many elements as ``norm.aligned``."""
    if detach(x).flags.c_contiguous:
        return _normalize(x, weight, bias, norm=norm)[0]

    def in_order(x: Array, weight: Array, bias: Array, *, axes: Shape) -> Array:
        shapes = [each.shape for each in (weight, bias) if each is not None]
        aligned = shapes[0] if shapes else norm.aligned
        return _normalize(x, weight, bias, norm=Norm(axes, norm.style, aligned))[0]

    parameters = [None if each is None else each.reshape(norm.aligned) for each in (weight, bias)]
    return in_memory_order(in_order, x, *parameters, axes=norm.axes)
