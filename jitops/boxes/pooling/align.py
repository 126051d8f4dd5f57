"""RoIAlign, on one feature map or on a pyramid of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from jitops._core.arrays.dtypes import float_dtype
from jitops._core.arrays.kinds import Array, detach
from jitops._core.arrays.unwidened import alike, seen_as
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import Spec, length
from jitops._core.checks import as_bool, as_int, as_positive, require_integers
from jitops.boxes.arguments import as_box_list, one_per_box
from jitops.boxes.pooling.frames import ORDERED, ROTATED, Sampling, lay_frames
from jitops.boxes.pooling.onnx_form import align_in_onnx
from jitops.boxes.pooling.passes import Layout, is_channels_last, pool

_MOST_SAMPLES = 1024  # along one side of a bin


def as_bins(output_size: Any) -> tuple[int, int]:
    sides = output_size if isinstance(output_size, tuple | list) else (output_size, output_size)
    if len(sides) != 2:
        raise ValueError(f"output_size must be an integer or a pair of them, got {output_size!r}")
    rows, columns = (as_int("output_size", side, minimum=1) for side in sides)
    return rows, columns


def as_ratio(sampling_ratio: Any) -> int:
    if sampling_ratio is None:
        return 0
    return as_int("sampling_ratio", sampling_ratio, minimum=1, maximum=_MOST_SAMPLES)


def least_areas(depths: Sequence[int], canonical_size: Any, canonical_level: Any) -> Any:
    """The area from which a box goes to each of the levels `depths`."""
    size = as_positive("canonical_size", canonical_size)
    level = as_int("canonical_level", canonical_level, minimum=-64, maximum=64)
    return tuple(size * size * 4.0 ** min(depth - level, 256) for depth in depths)


def require_maps(levels: dict[str, Array]) -> None:
    first = next(iter(levels))
    for name, x in levels.items():
        if x.ndim != 4 or 0 in x.shape[2:]:
            raise ValueError(
                f"{name} must have shape (B, C, H, W), with H and W above 0, got shape {x.shape}"
            )
        if x.shape[:2] != levels[first].shape[:2]:
            raise ValueError(
                f"{name} must have the images and channels of {first}, "
                f"{levels[first].shape[:2]}, got shape {x.shape}"
            )


def align(
    levels: dict[str, Array],
    boxes: Array,
    images: Array,
    sampling: Sampling,
    deterministic: bool,
    index_name: str = "batch_index",
) -> Array:
    """Pool from the `levels`, given by name. `images` has the image of each box, or is None."""
    require_maps(levels)
    boxes = as_box_list("boxes", boxes, 5 if sampling.form == ROTATED else 4)
    dtype = float_dtype(*(x.dtype for x in levels.values()))
    maps = alike([seen_as(x, dtype) for x in levels.values()])
    first = detach(maps[0])
    if images is not None:
        require_integers(index_name, one_per_box(index_name, images, boxes))
    elif len(first) != 1 and len(boxes):
        raise ValueError(f"{index_name} must be given unless there is one image, got {len(first)}")
    layout = Layout(
        tuple(x.shape for x in maps),
        sampling.bins,
        is_channels_last(first),
        sampling.form == ROTATED,
        as_bool("deterministic", deterministic),
    )
    return pool(*lay_frames(boxes, images, first, sampling, index_name), *maps, layout=layout)


def pooled_results(levels: Sequence[Spec], count: Any, output_size: Any) -> Spec:
    sides = output_size if isinstance(output_size, tuple | list) else (output_size, output_size)
    shape = count, levels[0].shape[1], *(length("output_size", side) for side in sides)
    return Spec(shape, float_dtype(*(x.dtype for x in levels)))


def _sampling(
    output_size: Any, spatial_scale: Any, sampling_ratio: Any, aligned: Any, rotated: Any
) -> Sampling:
    return Sampling(
        as_bins(output_size),
        (as_positive("spatial_scale", spatial_scale),),
        (0.0,),
        as_ratio(sampling_ratio),
        as_bool("aligned", aligned),
        ROTATED if as_bool("rotated", rotated) else ORDERED,
    )


def _in_onnx(
    graph: Any,
    features: Array,
    boxes: Array,
    output_size: Any,
    batch_index: Array,
    spatial_scale: float,
    sampling_ratio: int | None,
    aligned: bool,
    rotated: bool,
) -> Array:
    sampling = _sampling(output_size, spatial_scale, sampling_ratio, aligned, rotated)
    return align_in_onnx(graph, [features], boxes, batch_index, sampling)


@op(
    features=Role.DIRECT,
    boxes=Role.CONSTANT,
    batch_index=Role.CONSTANT,
    results=lambda features, boxes, output_size: pooled_results(
        [features], boxes.shape[0], output_size
    ),
    onnx=_in_onnx,
)
def roi_align(
    features: Array,
    boxes: Array,
    output_size: int | tuple[int, int],
    *,
    batch_index: Array | None = None,
    spatial_scale: float = 1.0,
    sampling_ratio: int | None = None,
    aligned: bool = True,
    rotated: bool = False,
    deterministic: bool = False,
) -> Array:
    """Cut each box out of a feature map, resampled to a fixed size.

    This is RoIAlign (He et al., 2017), with torchvision's samples. A box is divided into bins, and
    a bin is the mean of a regular grid of bilinear samples. A sample more than one cell off the map
    counts as 0. Differentiable in `features` alone, to any order. Waits for the GPU once, to check
    the boxes.

    Parameters
    ----------
    features : array, shape (B, C, H, W)
    boxes : array, shape (K, 4), or (K, 5) if `rotated`
        Rows ``(x1, y1, x2, y2)`` with the corners in either order, or ``(cx, cy, w, h, radians)``
        as in `rotated_box_iou`.
    output_size : int, or a pair of them
        The numbers of bins, (h, w).
    batch_index : array of integers, shape (K,)
        The image of each box. It may be left out if B is 1.
    spatial_scale : float
        Cells of `features` for each unit of `boxes`: 1 / 16 for a stride of 16.
    sampling_ratio : int, optional
        Samples along each side of a bin, up to 1024. By default it is that side's length in cells,
        rounded up, so that a box with no area gives zeros.
    aligned : bool
        Put the centre of cell i at i + 0.5. False is the legacy convention, with the centre at i
        and no side under one cell.
    rotated : bool
    deterministic : bool
        On CUDA, add up the gradient in a fixed order, which is slower. The CPU always does.

    Returns
    -------
    array, shape (K, C, h, w)
        In the dtype of `features`, and channels-last in memory if that is.

    Raises
    ------
    ValueError, IndexError
        For a box that is not finite, and for an image outside the batch. They name the row.

    Examples
    --------
    >>> features = np.arange(16.0).reshape(1, 1, 4, 4)
    >>> jo.roi_align(features, [[0, 0, 4, 4]], 2)[0, 0]
    array([[ 2.5,  4.5],
           [10.5, 12.5]])
    """
    sampling = _sampling(output_size, spatial_scale, sampling_ratio, aligned, rotated)
    return align({"features": features}, boxes, batch_index, sampling, deterministic)


def named_levels(levels: Any) -> dict[str, Array]:
    if not isinstance(levels, tuple | list):
        raise TypeError(f"levels must be a list of arrays, got an array of shape {levels.shape}")
    if not levels:
        raise ValueError("levels must hold at least one array, got none")
    return {f"levels[{i}]": x for i, x in enumerate(levels)}


def _as_depths(spatial_scales: Any, count: int) -> list[int]:
    if not hasattr(spatial_scales, "__len__") or len(spatial_scales) != count:
        raise ValueError(
            f"spatial_scales must have a number for each of {count} levels, got {spatial_scales!r}"
        )
    parts = [math.frexp(as_positive("spatial_scales", scale)) for scale in spatial_scales]
    if any(part[0] != 0.5 for part in parts) or any(a <= b for a, b in itertools.pairwise(parts)):
        raise ValueError(f"spatial_scales must be falling powers of two, got {spatial_scales!r}")
    return [1 - exponent for _, exponent in parts]


def _pyramid_sampling(
    count: int,
    output_size: Any,
    spatial_scales: Any,
    sampling_ratio: Any,
    aligned: Any,
    canonical_size: Any,
    canonical_level: Any,
) -> Sampling:
    depths = _as_depths(spatial_scales, count)
    return Sampling(
        as_bins(output_size),
        tuple(2.0**-depth for depth in depths),
        least_areas(depths, canonical_size, canonical_level),
        as_ratio(sampling_ratio),
        as_bool("aligned", aligned),
        ORDERED,
    )


def _pyramid_in_onnx(
    graph: Any,
    levels: Sequence[Array],
    boxes: Array,
    output_size: Any,
    spatial_scales: Sequence[float],
    batch_index: Array,
    sampling_ratio: int | None,
    aligned: bool,
    canonical_size: float,
    canonical_level: int,
) -> Array:
    options = spatial_scales, sampling_ratio, aligned, canonical_size, canonical_level
    sampling = _pyramid_sampling(len(named_levels(levels)), output_size, *options)
    return align_in_onnx(graph, levels, boxes, batch_index, sampling)


@op(
    levels=Role.SEQUENCE | Role.DIRECT,
    boxes=Role.CONSTANT,
    batch_index=Role.CONSTANT,
    results=lambda levels, boxes, output_size: pooled_results(levels, boxes.shape[0], output_size),
    onnx=_pyramid_in_onnx,
)
def pyramid_roi_align(
    levels: Sequence[Array],
    boxes: Array,
    output_size: int | tuple[int, int],
    *,
    spatial_scales: Sequence[float],
    batch_index: Array | None = None,
    sampling_ratio: int | None = None,
    aligned: bool = True,
    canonical_size: float = 224,
    canonical_level: int = 4,
    deterministic: bool = False,
) -> Array:
    """Like `roi_align`, with each box taken from the level of a pyramid that suits its size.

    Level k has the scale ``2**-k``. A box goes to level ``floor(canonical_level + log2(sqrt(area)
    / canonical_size))`` (Lin et al., 2017); if that is missing, to the next finer one, or else to
    the finest. One kernel pools all the levels. Differentiable in `levels`. Waits for the GPU once.
    The other parameters and the result are those of `roi_align`.

    Parameters
    ----------
    levels : sequence of arrays, shapes (B, C, H, W)
        The finest first. They share B and C.
    spatial_scales : sequence of float
        Falling powers of two, one for each level, such as ``(1 / 4, 1 / 8, 1 / 16, 1 / 32)``.
    canonical_size : float
    canonical_level : int
        A square with a side of `canonical_size` goes to this level.

    Examples
    --------
    >>> levels = [np.full((1, 1, 64, 64), 3.0), np.full((1, 1, 32, 32), 4.0)]
    >>> boxes = [[0, 0, 223, 223], [0, 0, 224, 224]]
    >>> jo.pyramid_roi_align(levels, boxes, 1, spatial_scales=(1 / 8, 1 / 16)).ravel().round(6)
    array([3., 4.])
    """
    named = named_levels(levels)
    options = spatial_scales, sampling_ratio, aligned, canonical_size, canonical_level
    sampling = _pyramid_sampling(len(named), output_size, *options)
    return align(named, boxes, batch_index, sampling, deterministic)
