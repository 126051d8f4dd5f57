"""torchvision's RoIAlign, whose boxes carry their image's number or come in a list by image."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import Spec
from jitops._core.checks import as_bool, as_int, as_positive
from jitops.boxes.arguments import as_box_list
from jitops.boxes.pooling.align import (
    align,
    as_bins,
    as_ratio,
    least_areas,
    named_levels,
    pooled_results,
)
from jitops.boxes.pooling.frames import AS_GIVEN, Sampling
from jitops.boxes.pooling.onnx_form import align_in_onnx

_BOXES = Role.CONSTANT | Role.SEQUENCE


def _with_images(boxes: Any, like: Array) -> tuple[Array, Array]:
    """All the boxes, and the image of each."""
    xp = array_module(like)
    if isinstance(boxes, tuple | list):
        if not (boxes and all(x.shape == (5,) for x in boxes)):  # else the rows of a nested list
            parts = [as_box_list(f"boxes[{i}]", x) for i, x in enumerate(boxes)]
            parts = parts or [xp.empty((0, 4))]
            images = [xp.full(len(x), i, np.int64) for i, x in enumerate(parts)]
            return np.concatenate(parts), np.concatenate(images)
        boxes = np.stack(boxes)
    rows = as_box_list("boxes", boxes, 5)
    return rows[:, 1:], np.where(abs(rows[:, 0]) < 2.0**62, rows[:, 0], -1).astype(np.int64)


def _align(levels: dict[str, Array], boxes: Any, sampling: Sampling) -> Array:
    torch = sys.modules.get("torch")
    deterministic = torch is not None and torch.are_deterministic_algorithms_enabled()
    rows, images = _with_images(boxes, next(iter(levels.values())))
    return align(levels, rows, images, sampling, deterministic, "the batch index of boxes")


def _ratio(sampling_ratio: Any) -> int:
    return as_ratio(sampling_ratio if as_int("sampling_ratio", sampling_ratio) > 0 else None)


def _sampling(output_size: Any, spatial_scale: Any, sampling_ratio: Any, aligned: Any) -> Sampling:
    scales, aligned = (as_positive("spatial_scale", spatial_scale),), as_bool("aligned", aligned)
    return Sampling(as_bins(output_size), scales, (0.0,), _ratio(sampling_ratio), aligned, AS_GIVEN)


def _count(boxes: Any) -> Any:
    return boxes.shape[0] if isinstance(boxes, Spec) else sum(x.shape[0] for x in boxes)


def _with_images_in_onnx(graph: Any, boxes: Any) -> tuple[Array, Array]:
    if not isinstance(boxes, tuple | list):
        return boxes[:, 1:], boxes[:, 0]
    images = [
        graph.torch.full_like(x[:, 0], i, dtype=graph.torch.int64) for i, x in enumerate(boxes)
    ]
    return graph.torch.cat(list(boxes)), graph.torch.cat(images)


def _in_onnx(
    graph: Any,
    input: Array,
    boxes: Any,
    output_size: Any,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Array:
    sampling = _sampling(output_size, spatial_scale, sampling_ratio, aligned)
    return align_in_onnx(graph, [input], *_with_images_in_onnx(graph, boxes), sampling)


@op(
    input=Role.DIRECT,
    boxes=_BOXES,
    results=lambda input, boxes, output_size: pooled_results([input], _count(boxes), output_size),
    onnx=_in_onnx,
)
def roi_align(
    input: Array,
    boxes: Array | Sequence[Array],
    output_size: int | tuple[int, int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Array:
    """Pool rows ``(image, x1, y1, x2, y2)``, or a list with the (L, 4) boxes of each image.

    The gradient on CUDA is deterministic if ``torch.use_deterministic_algorithms`` is on.

    Examples
    --------
    >>> from jitops.compat import torchvision as ops
    >>> ops.roi_align(np.arange(16.0).reshape(1, 1, 4, 4), np.array([[0, 0, 0, 2, 2]]), 1)
    array([[[[5.]]]])
    """
    sampling = _sampling(output_size, spatial_scale, sampling_ratio, aligned)
    return _align({"input": input}, boxes, sampling)


def _multi_scale_sampling(
    output_size: Any, scales: Any, sampling_ratio: Any, canonical_scale: Any, canonical_level: Any
) -> Sampling:
    """The levels are numbered on from that of the first scale."""
    first = round(-math.log2(scales[0]))
    size = as_positive("canonical_scale", canonical_scale) * 2**-1e-6  # its allowance for rounding
    areas = least_areas(range(first, first + len(scales)), size, canonical_level)
    return Sampling(as_bins(output_size), scales, areas, _ratio(sampling_ratio), False, AS_GIVEN)


def _multi_scale_in_onnx(graph: Any, levels: Sequence[Array], boxes: Any, options: Any) -> Array:
    sampling = _multi_scale_sampling(*options)
    return align_in_onnx(graph, levels, *_with_images_in_onnx(graph, boxes), sampling)


@op(
    levels=Role.SEQUENCE | Role.DIRECT,
    boxes=_BOXES,
    results=lambda levels, boxes, options: pooled_results(levels, _count(boxes), options[0]),
    onnx=_multi_scale_in_onnx,
)
def multi_scale_roi_align(
    levels: Sequence[Array], boxes: Sequence[Array], options: tuple[Any, ...]
) -> Array:
    """What `MultiScaleRoIAlign` computes, with the `options` of `_multi_scale_sampling`."""
    return _align(named_levels(levels), boxes, _multi_scale_sampling(*options))
