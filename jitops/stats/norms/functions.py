"""The normalization layers' functions. All are one primitive, over different axes."""

from __future__ import annotations

import functools

import numpy as np

from jitops._core.arrays.allocation import filled
from jitops._core.arrays.dtypes import cast, float_dtype
from jitops._core.arrays.kinds import Array, detach
from jitops._core.arrays.unwidened import seen_as
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    FLOATS,
    ON_CUDA,
)
from jitops._core.checks import as_axes, as_axis, as_finite, as_int
from jitops._core.loops.axes import in_memory_order, reduction
from jitops._core.loops.broadcast import Shape
from jitops._core.loops.long_integers import near_zero
from jitops.stats.affine import rescale
from jitops.stats.norms.gradients import normalize
from jitops.stats.norms.passes import Norm, Style
from jitops.stats.variance import Axes


@functools.lru_cache(maxsize=256)
def _aligned(x: Shape, along: Shape, **parameters: Shape | None) -> Shape:
    """The shape in which `parameters` broadcast, which have a value for each place `along` axes."""
    aligned, expected, *_ = reduction(x, _other_axes(len(x), along))
    for name, given in parameters.items():
        if given not in (None, expected, aligned):
            which = f"axis {along[0]}" if len(along) == 1 else f"axes {along}"
            raise ValueError(
                f"{name} must have shape {expected}, to match {which} of an array of shape {x}, "
                f"got shape {given}"
            )
    return aligned if any(given is not None for given in parameters.values()) else (1,) * len(x)


@functools.lru_cache(maxsize=1024)
def _plan(
    x: Shape,
    weight: Shape | None,
    bias: Shape | None,
    along: Shape,
    axes: Shape,
    eps: float,
    centred: bool,
) -> Norm:
    style = Style(as_finite("eps", eps, 0), float(reduction(x, axes).length or 1), centred)
    return Norm(axes, style, _aligned(x, along, weight=weight, bias=bias))


def _checked(
    x: Array,
    weight: Array,
    bias: Array,
    along: Shape,
    axes: Shape,
    eps: float,
    centred: bool = True,
) -> tuple[Array, Array, Array, Norm]:
    """The arguments of `_normalized` over `axes`, with parameters that vary `along` some axes."""
    weight_shape = bias_shape = None
    dtype = float_dtype(x.dtype)
    if weight is not None:
        weight, weight_shape = cast(weight, dtype), weight.shape
    if bias is not None:
        bias, bias_shape = cast(bias, dtype), bias.shape
    eps = eps if type(eps) is float else as_finite("eps", eps)
    return x, weight, bias, _plan(x.shape, weight_shape, bias_shape, along, axes, eps, centred)


def _normalized(x: Array, weight: Array, bias: Array, norm: Norm) -> Array:
    """The result of `normalize`, which gets the axes in the order of their memory."""
    if x.dtype.kind != "f":
        x = seen_as(near_zero(x, norm.axes) if norm.style.centred else x)
    if detach(x).flags.c_contiguous:
        return normalize(x, weight, bias, norm=norm)[0]

    def in_order(x: Array, weight: Array, bias: Array, *, axes: Shape) -> Array:
        shapes = [each.shape for each in (weight, bias) if each is not None]
        aligned = shapes[0] if shapes else norm.aligned
        return normalize(x, weight, bias, norm=Norm(axes, norm.style, aligned))[0]

    parameters = [None if each is None else each.reshape(norm.aligned) for each in (weight, bias)]
    return in_memory_order(in_order, x, *parameters, axes=norm.axes)


@functools.lru_cache(maxsize=256)
def _other_axes(ndim: int, axes: Shape) -> Shape:
    return tuple(axis for axis in range(ndim) if axis not in axes)


@functools.lru_cache(maxsize=256)
def _grouped(x: Shape, norm: Norm, channel: int, groups: int) -> tuple[Shape, Norm]:
    """The shape of `x` with its channel axis split in two, and `norm` over each group of them."""
    pair, after = (groups, x[channel] // groups), x[channel + 1 :]
    shape, axes = x[:channel] + pair + after, _other_axes(len(x) + 1, (0, channel))
    aligned = (1,) * channel + (pair if norm.aligned[channel] != 1 else (1, 1)) + (1,) * len(after)
    style = norm.style._replace(divisor=float(reduction(shape, axes).length or 1))
    return shape, Norm(axes, style, aligned)


def _channel_of_samples(x: Array, channel_axis: int) -> int:
    if x.ndim < 2:
        raise ValueError(f"x must have a batch axis and a channel axis, got shape {x.shape}")
    channel = as_axis(channel_axis, x.ndim, "channel_axis")
    if channel == 0:
        raise ValueError(f"channel_axis must not be the batch axis, 0, got {channel_axis}")
    return channel


@op("x", results=FLOATS, stacks=("x",), autocast=ON_CUDA)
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
    return _normalized(*_checked(x, None, None, (), as_axes(axis, x.ndim), eps))


@op("x", "weight", "bias", results=FLOATS, stacks=("x",), autocast=ON_CUDA)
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
    axes = as_axes(axis, x.ndim)
    return _normalized(*_checked(x, weight, bias, axes, axes, eps))


@op("x", "weight", results=FLOATS, stacks=("x",), autocast=ON_CUDA)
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
    axes = as_axes(axis, x.ndim)
    return _normalized(*_checked(x, weight, None, axes, axes, eps, False))


def _apply_statistics(x: Array, mean: Array, scale: Array, bias: Array, *, axes: Shape) -> Array:
    return rescale(x, mean, scale, bias)


@op("x", "weight", "bias", "mean", "var", results=FLOATS)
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
    channel = (as_axis(channel_axis, x.ndim, "channel_axis"),)
    x, weight, bias, norm = _checked(x, weight, bias, channel, _other_axes(x.ndim, channel), eps)
    if mean is None and var is None:
        return _normalized(x, weight, bias, norm)
    x = seen_as(x)
    if mean is None or var is None:
        raise ValueError(
            f"mean and var must be given together, got only {'var' if mean is None else 'mean'}"
        )
    aligned = _aligned(x.shape, channel, mean=mean.shape, var=var.shape)
    centre, var = cast(mean, x.dtype).reshape(aligned), cast(var, x.dtype).reshape(aligned)
    bias = filled(x, aligned, 0, x.dtype) if bias is None else bias.reshape(aligned)
    with np.errstate(divide="ignore", invalid="ignore"):
        scale = (1 if weight is None else weight.reshape(aligned)) / np.sqrt(var + norm.style.eps)
        if mean.dtype.itemsize > x.dtype.itemsize:  # keep the digits that the cast has dropped
            bias = bias - cast(mean.reshape(aligned) - centre, x.dtype) * scale
    return in_memory_order(_apply_statistics, x, centre, scale, bias, axes=norm.axes)


@op("x", "weight", "bias", results=FLOATS, autocast=ON_CUDA)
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
    channel = _channel_of_samples(x, channel_axis)
    shape, groups = x.shape, as_int("groups", groups, minimum=1)
    if shape[channel] % groups:
        raise ValueError(f"groups must divide the {shape[channel]} channels, got {groups}")
    x, weight, bias, norm = _checked(x, weight, bias, (channel,), (), eps)
    grouped, norm = _grouped(shape, norm, channel, groups)
    return _normalized(x.reshape(grouped), weight, bias, norm).reshape(shape)


@op("x", "weight", "bias", results=FLOATS)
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
    channel = _channel_of_samples(x, channel_axis)
    return _normalized(
        *_checked(x, weight, bias, (channel,), _other_axes(x.ndim, (0, channel)), eps)
    )


@functools.lru_cache(maxsize=256)
def _unit_length(v: Shape, g: Shape, kept: Shape) -> Norm:
    style = Style(eps=0.0, divisor=1.0, centred=False)
    return Norm(_other_axes(len(v), kept), style, _aligned(v, kept, g=g))


@op("v", "g", results=FLOATS)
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
    v, kept = seen_as(v), () if axis is None else (as_axis(axis, v.ndim),)
    return _normalized(v, cast(g, v.dtype), None, _unit_length(v.shape, g.shape, kept))
