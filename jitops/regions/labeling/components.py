"""Connected-component labeling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import may_overlap
from jitops._core.arrays.variants import Variants
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import Spec, reduced
from jitops._core.calls.transfer import after_reading, to_host
from jitops._core.checks import as_axes, as_axis, as_bool
from jitops.regions.bits.source import IMAGE, as_background, runs_backwards, source_of
from jitops.regions.labeling import label_cpu, label_cuda
from jitops.regions.labeling.links import Neighbours, plan_for, rank_of, steps_of


def _flat(out: Array) -> Array:
    return out.ravel() if out is not None and out.flags.c_contiguous else None


@Variants
def label_images(
    stack: Array,
    batch: int,
    neighbours: Neighbours,
    wrap: tuple[bool, ...],
    by_value: bool,
    background: float | None,
    dtype: np.dtype[Any] | None,
    out: Array,
    unique: bool,
) -> tuple[Array, Array]:
    """Label a stack whose first `batch` axes count images, in `out` where its layout allows."""
    order = None
    if runs_backwards(stack if out is None else out, batch):  # work in the order of the memory
        order = (*range(batch), *range(stack.ndim - 1, batch - 1, -1))
        stack, out = stack.transpose(order), None if out is None else out.transpose(order)
        wrap = wrap[::-1]
        if not isinstance(neighbours, int):
            neighbours = frozenset(step[::-1] for step in neighbours)
    shape = stack.shape
    flat, counts = label_cpu.label_stack(
        source_of(stack, background),
        plan_for(shape, batch, neighbours, wrap),
        by_value,
        dtype,
        _flat(out),
        shape[batch:] if order else None,
        unique,
    )
    labels = flat.reshape(shape)
    return labels.transpose(order) if order else labels, counts


@label_images.defcuda
def _label_images_cuda(stack: Array, batch: int, *options: Any) -> tuple[Array, Array]:
    neighbours, wrap, by_value, background, dtype, out, unique = options
    source, plan = source_of(stack, background), plan_for(stack.shape, batch, neighbours, wrap)
    flat, counts = label_cuda.label_stack(source, plan, by_value, dtype, _flat(out), unique)
    return flat.reshape(stack.shape), counts


def spatial_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    """The axes in the caller's order, which `structure` and `wrap` follow."""
    ordered = as_axes(axes, ndim, "axes")
    return tuple(as_axis(axis, ndim, "axes") for axis in axes) if len(ordered) > 1 else ordered


def _wrap_of(wrap: Any, ndim: int) -> tuple[bool, ...]:
    if not isinstance(wrap, tuple | list) and getattr(wrap, "ndim", 0) != 1:
        return (as_bool("wrap", wrap),) * ndim
    if len(wrap) != ndim:
        raise ValueError(f"wrap must be one bool or {ndim}, one for each spatial axis, got {wrap}")
    return tuple(as_bool("wrap", each) for each in wrap)


def _dtype_of(dtype: DTypeLike | None, out: Array, shape: tuple[int, ...]) -> np.dtype[Any]:
    try:
        wanted = out.dtype if dtype is None else np.dtype(dtype).newbyteorder("=")
    except TypeError:
        raise TypeError(f"dtype must be a NumPy integer dtype, got {dtype!r}") from None
    if wanted.kind not in "biu":
        raise TypeError(f"{'out' if dtype is None else 'dtype'} must be integer, got {wanted}")
    if out is not None and out.dtype != wanted:
        raise TypeError(f"out must have the given dtype {wanted}, got dtype {out.dtype}")
    if out is not None and out.shape != shape:
        raise ValueError(f"out must have the image's shape {shape}, got shape {out.shape}")
    return wanted


def _with_count(labels: Array, counts: Sequence[int]) -> tuple[Array, int]:
    return labels, counts[0]


def _label_results(image: Spec, axes: Any, dtype: Any, out: Spec | None) -> tuple[Spec, Spec]:
    labels = out or Spec(image.shape, np.int32 if dtype is None else dtype)
    return labels, Spec(reduced(image.shape, axes), np.int64)


@op(image=IMAGE, out=Role.OUT, narrow=None, results=_label_results)
def label(
    image: Array,
    structure: Array = None,
    *,
    connectivity: int | None = None,
    by_value: bool = False,
    background: float | None = 0,
    wrap: bool | Sequence[bool] = False,
    axes: int | Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    out: Array = None,
    unique: bool = False,
) -> tuple[Array, Any]:
    """Give each connected region of an image its own number.

    Regions are numbered from 1 in C order of their first elements, as ``scipy.ndimage.label``
    numbers them, whatever the device, layout or thread count. It waits for the GPU to read the
    count; with `axes`, only if the labels might not fit their dtype.

    Parameters
    ----------
    image : array
        Any number of dimensions. Every element other than `background` is foreground.
    structure : array, optional
        Which neighbours are connected: of size 3 along each spatial axis, and symmetric about its
        centre. It may be on either device, and is read on the host.
    connectivity : int, optional
        In place of `structure`: the most axes along which neighbours may differ, or a number of
        neighbours (4 or 8 in 2-D; 6, 18 or 26 in 3-D). The default, 1, connects faces.
    by_value : bool
        Connect only equal elements. A NaN equals nothing.
    background : number or None
        The value that gets label 0. It may be NaN, or None for no background.
    wrap : bool or sequence of bool
        Connect opposite borders, along all spatial axes or along each.
    axes : int or sequence of int, optional
        The spatial axes, in the order that `structure` and `wrap` follow. The other axes are a
        batch of images, and each image is numbered from 1.
    dtype : dtype, optional
        Of the labels. The default is int32, or int64 if the count needs it.
    out : array, optional
        An integer array of the image's shape to write to. It may be memory-mapped, or `image`.
    unique : bool
        With `axes`, number on from one image to the next, in C order of the batch, so that every
        other op can take the batch whole. The counts are still those of each image.

    Returns
    -------
    labels : array
        Of the image's shape.
    count : int or array
        The number of regions. With `axes`, an int64 array of the batch's shape.

    Raises
    ------
    ValueError
        If `dtype` or `out` is too narrow for the count. `out` is then unchanged.

    Examples
    --------
    >>> image = np.array([[1, 1, 0, 2], [0, 0, 2, 0]])
    >>> jo.label(image)
    (array([[1, 1, 0, 2],
            [0, 0, 3, 0]], dtype=int32), 3)
    >>> jo.label(image, connectivity=8)[1], jo.label(image, connectivity=8, by_value=True)[1]
    (1, 2)
    """
    spatial = None if axes is None else spatial_axes(axes, image.ndim)
    ndim = image.ndim if spatial is None else len(spatial)
    neighbours: Neighbours
    if structure is None:
        neighbours = rank_of(connectivity, ndim)
    elif connectivity is None:
        neighbours = steps_of(to_host("structure", structure), ndim)
    else:
        raise ValueError("structure and connectivity must not both be given, got both")
    wraps = (False,) * ndim if wrap is False else _wrap_of(wrap, ndim)
    if type(background) is not int:
        background = as_background("background", background)
    # The foreground of a mask has one value, unless nothing is background.
    by_value = as_bool("by_value", by_value) and not (image.dtype == "?" and background in (0, 1))
    wanted = None if dtype is None and out is None else _dtype_of(dtype, out, image.shape)
    unique = as_bool("unique", unique)

    stack, target, batch = image, out, image.ndim - ndim
    if spatial is not None:
        rising = sorted(range(ndim), key=spatial.__getitem__)
        wraps = tuple(wraps[k] for k in rising)
        if not isinstance(neighbours, int):
            neighbours = frozenset(tuple(step[k] for k in rising) for step in neighbours)
        order = [axis for axis in range(image.ndim) if axis not in spatial] + sorted(spatial)
        stack, target = image.transpose(order), None if out is None else out.transpose(order)
    if image.size:
        labels, counts = label_images(
            stack, batch, neighbours, wraps, by_value, background, wanted, target, unique
        )
    else:
        xp = array_module(image)
        labels = xp.zeros(stack.shape, np.int32 if wanted is None else wanted)
        counts = xp.zeros(math.prod(stack.shape[:batch]), np.int64)
    if out is not None:
        if not may_overlap(labels, target):  # its layout ruled out painting it directly
            target[...] = labels
        labels = out
    elif spatial is not None:
        labels = labels.transpose([order.index(axis) for axis in range(image.ndim)])
    if spatial is None:
        return after_reading(counts, _with_count, labels)
    return labels, counts.reshape(stack.shape[:batch]).copy()
