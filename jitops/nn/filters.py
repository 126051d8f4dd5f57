"""Convolution and its transpose, each a matrix product and one of the patch kernels."""

from __future__ import annotations

import math
from typing import Any

from jitops._core.arrays.allocation import require_memory
from jitops._core.arrays.kinds import Array
from jitops._core.arrays.layout import dense
from jitops._core.calls.op import op
from jitops.autodiff import primitive
from jitops.autodiff.reductions import total
from jitops.nn.layers import promoted
from jitops.nn.patches import Window, fold, unfold


def _matrices(x: Array, groups: int, row_axes: int) -> Array:
    """`x` as a matrix for each group. Its first `row_axes` axes count the rows of them all."""
    shape = math.prod(x.shape[:row_axes]) // groups, math.prod(x.shape[row_axes:])
    return x.reshape(shape if groups == 1 else (groups, *shape))


def _by_channel(images: Array, groups: int) -> Array:
    return _matrices(images.transpose(1, 0, 2, 3), groups, 1)


def _product(filters: Array, columns: Array) -> Array:
    shape = (*filters.shape[:-1], columns.shape[-1])
    require_memory("the result", shape, filters.dtype, filters)
    return filters @ columns


def _to_patches(rows: Array, weight: Array, size: tuple[int, ...], groups: int) -> Array:
    """The transpose of `_filtered`, for images of `size` that are given `_by_channel`."""
    patches = _product(_matrices(weight, groups, 1).mT, rows)
    return patches.reshape(weight.shape[1] * groups, *weight.shape[2:], size[0], *size[2:])


def _add_bias(images: Array, bias: Array) -> Array:
    if bias is not None:
        images += bias.reshape(images.shape[1], 1, 1)
    return images


@primitive
def _filtered(patches: Array, weight: Array, bias: Array, *, groups: int) -> Array:
    """Images in which each pixel is the product of a filter and a patch."""
    y = _product(_matrices(weight, groups, 1), _matrices(patches, groups, 3))
    return _add_bias(dense(y.reshape(len(weight), *patches.shape[3:]).transpose(1, 0, 2, 3)), bias)


@_filtered.defvjp_joint
def _filtered_rule(
    needed: Any, g: Array, out: Array, patches: Array, weight: Array, bias: Array, groups: int
) -> Any:
    rows = _by_channel(g, groups)
    return (
        needed[0] and _to_patches(rows, weight, g.shape, groups),
        needed[1] and (rows @ _matrices(patches, groups, 3).mT).reshape(weight.shape),
        needed[2] and total(rows, -1).reshape(bias.shape),
    )


@primitive
def _spread(x: Array, weight: Array, bias: Array, *, window: Window, groups: int) -> Array:
    patches = _to_patches(_by_channel(x, groups), weight, x.shape, groups)
    return _add_bias(fold(patches, window=window), bias)


@_spread.defvjp_joint
def _spread_rule(
    needed: Any, g: Array, out: Array, *args: Array, window: Window, groups: int
) -> Any:
    (x, weight, bias), patches = args, unfold(g, window=window)
    columns = _matrices(patches, groups, 3)
    return (
        needed[0] and _filtered(patches, weight, None, groups=groups),
        needed[1] and (_by_channel(x, groups) @ columns.mT).reshape(weight.shape),
        needed[2] and total(g, (0, 2, 3)).reshape(bias.shape),
    )


@op("x", "weight", "bias", nullable=("bias",))
def convolve(x: Array, weight: Array, bias: Array, window: Window, groups: int) -> Array:
    x, weight, bias = promoted(x, weight, bias)
    return _filtered(unfold(x, window=window), weight, bias, groups=groups)


@op("x", "weight", "bias", nullable=("bias",))
def spread(x: Array, weight: Array, bias: Array, window: Window, groups: int) -> Array:
    """The transpose of `convolve`."""
    return _spread(*promoted(x, weight, bias), window=window, groups=groups)
