"""The normalization layers' functions. All are one primitive, over different axes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jitops._core.broadcast import Shape
from jitops._core.checks import as_axes, as_axis, as_finite, as_int
from jitops._core.dispatch import op
from jitops._core.kinds import Array, array_module, detach, is_recorded
from jitops._core.layout import as_float, cast, filled
from jitops.autodiff.primitive import primitive
from jitops.autodiff.shapes import unbroadcast
from jitops.stats import norm_passes
from jitops.stats.affine import rescale
from jitops.stats.arrange import in_memory_order, reduction
from jitops.stats.norm_passes import Style
from jitops.stats.variance import Axes, kept_moments

_UNIT_LENGTH = Style(eps=0.0, divisor=1.0, centred=False)


def _or_neutral(x: Array, weight: Array, bias: Array) -> tuple[Array, Array]:
    """The parameters, with ones for a missing weight and zeros for a missing bias."""
    if weight is None:
        weight = filled(x, (1,) * x.ndim if bias is None else bias.shape, 1, x.dtype)
    return weight, array_module(x).zeros(weight.shape, x.dtype) if bias is None else bias


@primitive
def _normalize(x: Array, weight: Array, bias: Array, *, axes: Shape, style: Style) -> Any:
    return norm_passes.forward(x, *_or_neutral(x, weight, bias), axes, style)


def _composed_gradients(
    g: Array, x: Array, weight: Array, bias: Array, axes: Shape, style: Style
) -> tuple[Array, Array, Array]:
    def average(values: Array) -> Array:
        return values.sum(axes, keepdims=True) / style.divisor

    unit = _normalize(x, None, None, axes=axes, style=style)[0]
    if style.centred:
        var = kept_moments(x, None, axes, False, 0.0, np.float64)[1] + style.eps
    else:
        var = average(np.square(cast(x, np.float64))) + style.eps
    scale = cast(np.where(var == 0, 0, np.where(var == 0, 1, var) ** -0.5), x.dtype)
    scaled = g if weight is None else g * weight
    level = average(scaled) if style.centred else 0
    return (
        (scaled - level - unit * average(scaled * unit)) * scale,
        None if weight is None else unbroadcast(g * unit, weight),
        None if bias is None else unbroadcast(g, bias),
    )


@_normalize.defvjp_joint
def _normalize_gradients(
    needed: Any,
    g: Any,
    out: Any,
    x: Array,
    weight: Array,
    bias: Array,
    *,
    axes: Shape,
    style: Style,
) -> Any:
    if is_recorded(g[0], x, weight, bias):
        return _composed_gradients(g[0], x, weight, bias, axes, style)
    weight = _or_neutral(x, weight, bias)[0] if weight is None else weight
    dx, dbias, dweight = norm_passes.backward(x, g[0], weight, out[1], axes, style, any(needed[1:]))
    return dx, dweight, dbias


def _result(x: Array, weight: Array, bias: Array, *, axes: Shape, style: Style) -> Array:
    return _normalize(x, weight, bias, axes=axes, style=style)[0]


@functools.lru_cache(maxsize=1024)
def _style(shape: Shape, axes: Shape, eps: float, centred: bool) -> Style:
    return Style(as_finite("eps", eps, 0), float(reduction(shape, axes).length or 1), centred)


def _norm(x: Array, weight: Array, bias: Array, axes: Shape, eps: float, centred: bool) -> Array:
    style = _style(x.shape, axes, eps if type(eps) is float else as_finite("eps", eps), centred)
    if detach(x).flags.c_contiguous:
        return _normalize(x, weight, bias, axes=axes, style=style)[0]
    return in_memory_order(_result, x, weight, bias, axes=axes, style=style)


@functools.lru_cache(maxsize=1024)
def _aligned(name: str, given: Shape, shape: Shape, axes: Shape) -> Shape:
    aligned, expected, *_ = reduction(shape, _other_axes(len(shape), axes))
    if given not in (expected, aligned):
        along = f"axis {axes[0]}" if len(axes) == 1 else f"axes {axes}"
        raise ValueError(
            f"{name} must have shape {expected}, to match {along} of an array of shape {shape}, "
            f"got shape {given}"
        )
    return aligned


def _parameter(name: str, value: Array, x: Array, axes: Shape, shape: Shape = ()) -> Array:
    """`value`, which has an element for each position along `axes` of `x`, ready to broadcast."""
    if value is None:
        return None
    aligned = _aligned(name, value.shape, x.shape, axes)
    return cast(value, x.dtype).reshape(shape or aligned)


@functools.lru_cache(maxsize=256)
def _other_axes(ndim: int, axes: Shape) -> Shape:
    return tuple(axis for axis in range(ndim) if axis not in axes)


@functools.lru_cache(maxsize=256)
def _grouped(shape: Shape, channel: int, groups: int) -> tuple[Shape, Shape, Shape]:
    """With the channel axis split in two: the shapes of `x` and a parameter; a group's axes."""
    pair, after = (groups, shape[channel] // groups), shape[channel + 1 :]
    return (
        shape[:channel] + pair + after,
        (1,) * channel + pair + (1,) * len(after),
        _other_axes(len(shape) + 1, (0, channel)),
    )


def _channel_of_samples(x: Array, channel_axis: int) -> int:
    if x.ndim < 2:
        raise ValueError(f"x must have a batch axis and a channel axis, got shape {x.shape}")
    channel = as_axis(channel_axis, x.ndim, "channel_axis")
    if channel == 0:
        raise ValueError(f"channel_axis must not be the batch axis, 0, got {channel_axis}")
    return channel


@op("x")
def standardize(x: Array, axis: Axes, *, eps: float = 1e-5) -> Array:
    """Return ``(x - mean) / sqrt(var + eps)``, with the moments taken over some axes.

    It does not wait for the GPU.

    Parameters
    ----------
    x : array
    axis : int, sequence of int or None
        None means all axes.
    eps : float
        At least 0. With 0, constant data gives zeros.

    Examples
    --------
    >>> jo.standardize(np.array([[1.0, 10.0], [3.0, 10.0]]), axis=0, eps=0)
    array([[-1.,  0.],
           [ 1.,  0.]])
    """
    return _norm(as_float(x), None, None, as_axes(axis, x.ndim), eps, True)


@op("x", "weight", "bias")
def layer_norm(
    x: Array, weight: Array = None, bias: Array = None, *, axis: Axes = -1, eps: float = 1e-5
) -> Array:
    """Standardize `x` over some axes, then scale and shift each position along them.

    It does not wait for the GPU.

    Parameters
    ----------
    x : array
    weight, bias : array, optional
        Their shape is that of `x` along `axis`, in the order of the axes of `x`.
    axis : int or sequence of int
    eps : float
        Added to the variance.

    Examples
    --------
    >>> jo.layer_norm(np.array([[1.0, 3.0], [8.0, 4.0]]), [2.0, 3.0], [0.0, 10.0], eps=0)
    array([[-2., 13.],
           [ 2.,  7.]])
    """
    x, axes = as_float(x), as_axes(axis, x.ndim)
    weight, bias = _parameter("weight", weight, x, axes), _parameter("bias", bias, x, axes)
    return _norm(x, weight, bias, axes, eps, True)


@op("x", "weight")
def rms_norm(x: Array, weight: Array = None, *, axis: Axes = -1, eps: float = 1e-5) -> Array:
    """Return ``x / sqrt(mean(x**2) + eps) * weight``, with the mean taken over some axes.

    It does not wait for the GPU.

    Parameters
    ----------
    x : array
    weight : array, optional
        Its shape is that of `x` along `axis`.
    axis : int or sequence of int
    eps : float

    Examples
    --------
    >>> jo.rms_norm(np.array([1.0, -7.0]), eps=0)
    array([ 0.2, -1.4])
    """
    x, axes = as_float(x), as_axes(axis, x.ndim)
    return _norm(x, _parameter("weight", weight, x, axes), None, axes, eps, False)


def _apply_statistics(x: Array, mean: Array, scale: Array, bias: Array, *, axes: Shape) -> Array:
    return rescale(x, mean, scale, bias)


@op("x", "weight", "bias", "mean", "var")
def batch_norm(
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    mean: Array = None,
    var: Array = None,
    channel_axis: int = 1,
    eps: float = 1e-5,
) -> Array:
    """Standardize each channel over all other axes, then scale and shift it.

    It keeps no running averages, and does not wait for the GPU.

    Parameters
    ----------
    x : array
    weight, bias : array, shape (channels,), optional
    mean, var : array, shape (channels,), optional
        Both or neither. They take the place of the batch's own moments, as at inference.
    channel_axis : int
        -1 for channels last.
    eps : float
        Added to the variance.

    Examples
    --------
    >>> x = np.array([[1.0, 20.0], [3.0, 40.0]])
    >>> jo.batch_norm(x, eps=0)
    array([[-1., -1.],
           [ 1.,  1.]])
    >>> jo.batch_norm(x, mean=[1.0, 0.0], var=[4.0, 100.0], eps=0)
    array([[0., 2.],
           [1., 4.]])
    """
    x, channel = as_float(x), (as_axis(channel_axis, x.ndim, "channel_axis"),)
    weight, bias = _parameter("weight", weight, x, channel), _parameter("bias", bias, x, channel)
    axes = _other_axes(x.ndim, channel)
    if mean is None and var is None:
        return _norm(x, weight, bias, axes, eps, True)
    if mean is None or var is None:
        raise ValueError(
            f"mean and var must be given together, got only {'var' if mean is None else 'mean'}"
        )
    centre, var = _parameter("mean", mean, x, channel), _parameter("var", var, x, channel)
    bias = np.zeros_like(centre) if bias is None else bias
    with np.errstate(divide="ignore", invalid="ignore"):
        scale = (1 if weight is None else weight) / np.sqrt(var + as_finite("eps", eps, 0))
        if mean.dtype.itemsize > x.dtype.itemsize:  # keep the digits that the cast has dropped
            bias = bias - cast(mean.reshape(centre.shape) - centre, x.dtype) * scale
    return in_memory_order(_apply_statistics, x, centre, scale, bias, axes=axes)


@op("x", "weight", "bias")
def group_norm(
    x: Array,
    groups: int,
    weight: Array = None,
    bias: Array = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
) -> Array:
    """Standardize each sample's groups of neighbouring channels, then scale and shift each channel.

    It does not wait for the GPU.

    Parameters
    ----------
    x : array
        Axis 0 is the batch.
    groups : int
        Divides the number of channels.
    weight, bias : array, shape (channels,), optional
    channel_axis : int
        -1 for channels last.
    eps : float
        Added to the variance.

    Examples
    --------
    >>> jo.group_norm(np.array([[1.0, 3.0, 50.0, 10.0]]), 2, eps=0)
    array([[-1.,  1.,  1., -1.]])
    """
    x, channel = as_float(x), _channel_of_samples(x, channel_axis)
    shape, groups = x.shape, as_int("groups", groups, minimum=1)
    if shape[channel] % groups:
        raise ValueError(f"groups must divide the {shape[channel]} channels, got {groups}")
    grouped, aligned, axes = _grouped(shape, channel, groups)
    weight = _parameter("weight", weight, x, (channel,), aligned)
    bias = _parameter("bias", bias, x, (channel,), aligned)
    return _norm(x.reshape(grouped), weight, bias, axes, eps, True).reshape(shape)


@op("x", "weight", "bias")
def instance_norm(
    x: Array, weight: Array = None, bias: Array = None, *, channel_axis: int = 1, eps: float = 1e-5
) -> Array:
    """Standardize each channel of each sample, then scale and shift it.

    It does not wait for the GPU.

    Parameters
    ----------
    x : array
        Axis 0 is the batch. There is at least one axis besides that and the channels.
    weight, bias : array, shape (channels,), optional
    channel_axis : int
        -1 for channels last.
    eps : float
        Added to the variance.

    Examples
    --------
    >>> jo.instance_norm(np.array([[[1.0, 3.0], [50.0, 10.0]]]), eps=0)
    array([[[-1.,  1.],
            [ 1., -1.]]])
    """
    if x.ndim < 3:
        raise ValueError(f"x must have batch, channel and spatial axes, got shape {x.shape}")
    x, channel = as_float(x), (_channel_of_samples(x, channel_axis),)
    weight, bias = _parameter("weight", weight, x, channel), _parameter("bias", bias, x, channel)
    return _norm(x, weight, bias, _other_axes(x.ndim, (0, *channel)), eps, True)


@op("v", "g")
def weight_norm(v: Array, g: Array, *, axis: int | None = 0) -> Array:
    """Return ``g * v / norm(v)``, with the Euclidean norm taken over every axis but one.

    A slice of zeros stays zero. It does not wait for the GPU.

    Parameters
    ----------
    v : array
        The directions.
    g : array, shape (v.shape[axis],)
        The lengths. It may also have the other axes of `v`, with length 1, as in torch.
    axis : int or None
        With None, the norm is that of the whole of `v`, and `g` is a single number.

    Examples
    --------
    >>> jo.weight_norm(np.array([[3.0, 4.0], [0.0, 2.0]]), [10.0, 1.0])
    array([[6., 8.],
           [0., 1.]])
    """
    v, kept = as_float(v), () if axis is None else (as_axis(axis, v.ndim),)
    g, axes = _parameter("g", g, v, kept), _other_axes(v.ndim, kept)
    return in_memory_order(_result, v, g, None, axes=axes, style=_UNIT_LENGTH)
