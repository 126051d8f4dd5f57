"""The overlap of masks."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.allocation import empty
from jitops._core.arrays.dtypes import float_dtype
from jitops._core.arrays.kinds import Array
from jitops._core.arrays.variants import Variants
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import Spec
from jitops._core.checks import as_bool, one_of
from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.cuda import WARP, cuda, cuda_kernel
from jitops._core.jit.threads import run_ranges
from jitops._core.loops.broadcast import split
from jitops._core.rules.scalar import plus
from jitops._core.rules.warp import team_reducer, thread_count, thread_index
from jitops.boxes.formulas.steps import i64, u64
from jitops.boxes.masks.packing import AREA, common_extent, pack, shared_pixels
from jitops.boxes.precision import promotes

METRICS = ("iou", "ios", "ioa")
MASKS = Role.CONSTANT | Role.KEEP_HALF | Role.DIRECT
_warp_sum = team_reducer(plus, within_warp=True)


def as_masks(name: str, masks: Array, size: tuple[int, ...] = (0, 0)) -> Array:
    """``[]`` is no masks, of the given `size`."""
    if masks.shape == (0,):
        return masks.reshape(0, *size)
    if masks.ndim != 3:
        raise ValueError(f"{name} must have shape (N, H, W), got shape {masks.shape}")
    return masks


@rule
def overlap(shared: int, first: int, second: int, metric: int) -> Any:
    """From the areas, for the position of a metric in `METRICS`."""
    whole = first + second - shared if metric == 0 else min(first, second) if metric == 1 else first
    return np.float64(shared) / np.float64(whole) if shared else np.float64(0)


@rule
def extents_meet(a: Any, i: int, b: Any, j: int) -> bool:
    top, bottom, left, right = common_extent(a, i, b, j)
    return (top < bottom) & (left < right)


@rule
def overlap_by_warp(a: Any, i: int, b: Any, j: int, metric: int) -> Any:
    """All the lanes of a warp must call it, for the same pair."""
    shared = _warp_sum(shared_pixels(a, i, b, j, i64(cuda.laneid), WARP), WARP)
    return overlap(shared, a[1][i, AREA], b[1][j, AREA], metric)


@kernel
def _measure_pairs(lo: int, hi: int, out: Any, a: Any, b: Any, columns: int, metric: int) -> None:
    """With no `columns`, the pairs are aligned."""
    for pair in range(lo, hi):
        i, j = split(pair, columns) if columns else (pair, pair)
        shared = shared_pixels(a, i, b, j, 0, 1)
        out[u64(pair)] = overlap(shared, a[1][i, AREA], b[1][j, AREA], metric)


@cuda_kernel
def _measure_by_warps(out: Any, a: Any, b: Any, columns: int, metric: int) -> None:
    for pair in range(thread_index() // WARP, len(out), thread_count() // WARP):
        i, j = split(pair, columns) if columns else (pair, pair)
        value = overlap_by_warp(a, i, b, j, metric) if extents_meet(a, i, b, j) else 0.0
        if cuda.laneid == 0:
            out[u64(pair)] = value


@Variants
def _measure(out: Array, a: Any, *rest: Any) -> None:
    _, words, height = a[0].shape
    run_ranges(_measure_pairs, out.size, out.size * (8 + words * height // 16), out, a, *rest)


_measure.defcuda(lambda out, *rest: _measure_by_warps.cover(out.size * WARP, out, *rest))


def _overlap_results(a: Spec, b: Spec, aligned: bool) -> Spec:
    return Spec(a.shape[:1] if aligned else (a.shape[0], b.shape[0]), float_dtype(a.dtype, b.dtype))


@promotes
@op(a=MASKS, b=MASKS, results=_overlap_results)
def mask_iou(a: Array, b: Array, *, metric: str = "iou", aligned: bool = False) -> Array:
    """Measure the overlap of every mask in `a` with every mask in `b`.

    The masks are packed into bits, and a pair is compared only where their bounding boxes meet.
    It takes no memory beyond those bits and the result. Never waits for the GPU.

    Parameters
    ----------
    a, b : array, shapes (N, H, W) and (M, H, W)
        Of any dtype. A pixel that is not 0 is inside, so threshold probabilities first.
    metric : {"iou", "ios", "ioa"}
        The intersection over the union, over the smaller area, or over the area of `a`. 0 / 0 is 0.
    aligned : bool
        Measure mask i of `a` against mask i of `b` only.

    Returns
    -------
    array, shape (N, M), or (N,) if `aligned`
        float64, unless the masks are floats.

    Examples
    --------
    >>> a, b = [[[1, 1, 0, 0]]], [[[0, 1, 1, 1]], [[1, 1, 1, 1]]]
    >>> jo.mask_iou(a, b)
    array([[0.25, 0.5 ]])
    >>> jo.mask_iou(a, b, metric="ioa")
    array([[0.5, 1. ]])
    """
    code, same = METRICS.index(one_of("metric", metric, METRICS)), a is b
    a = as_masks("a", a, b.shape[1:] if b.ndim == 3 else (0, 0))
    b = as_masks("b", b, a.shape[1:])
    if a.shape[1:] != b.shape[1:]:
        raise ValueError(f"b must hold masks of the size of a's, {a.shape[1:]}, got {b.shape[1:]}")
    if as_bool("aligned", aligned) and len(a) != len(b):
        raise ValueError(f"b must hold as many masks as a if aligned, {len(a)}, got {len(b)}")
    dtype = float_dtype(a.dtype, b.dtype)
    out = empty(a, (len(a),) if aligned else (len(a), len(b)), np.promote_types(dtype, np.float32))
    if out.size:
        first = tuple(pack(a))
        _measure(
            out.ravel(), first, first if same else tuple(pack(b)), len(b) * (not aligned), code
        )
    return out if out.dtype == dtype else out.astype(dtype)
