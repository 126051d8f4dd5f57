"""Upright RoIAlign in ONNX's own operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitops._core.arrays.kinds import Array
from jitops.boxes.pooling.frames import AS_GIVEN, ROTATED, Sampling


def _one_level(
    graph: Any, features: Array, boxes: Array, images: Array, sampling: Sampling, level: int
) -> Array:
    return graph.node(
        "RoiAlign",
        features.to(boxes.dtype),
        boxes,
        images,
        dtype=boxes.dtype,
        shape=[boxes.shape[0], features.shape[1], *sampling.bins],
        coordinate_transformation_mode="half_pixel" if sampling.aligned else "output_half_pixel",
        mode="avg",
        output_height=sampling.bins[0],
        output_width=sampling.bins[1],
        sampling_ratio=sampling.ratio,
        spatial_scale=sampling.scales[level],
    )


def align_in_onnx(
    graph: Any, levels: Sequence[Array], boxes: Array, images: Array, sampling: Sampling
) -> Array:
    """The operator takes one map, so a pyramid's boxes are dealt out and put back in order."""
    torch, dtype = graph.torch, levels[0].dtype
    graph.require(sampling.form != ROTATED, "it has no rotated boxes")
    graph.require(
        dtype.is_floating_point and all(x.dtype == dtype for x in levels),
        "it pools only floats of one dtype",
    )
    boxes = boxes.to(torch.float64 if dtype == torch.float64 else torch.float32)
    if sampling.form != AS_GIVEN:
        first, second = boxes[:, :2], boxes[:, 2:]
        boxes = torch.cat([first.minimum(second), first.maximum(second)], 1)
    if images is None:
        alone = levels[0].shape[0] == 1
        graph.require(alone, "batch_index must be given unless there is one image")
    images = (torch.zeros_like(boxes[:, 0]) if images is None else images).long()
    if len(levels) == 1:
        return _one_level(graph, levels[0], boxes, images, sampling, 0).to(dtype)
    sides = boxes[:, 2:].double() - boxes[:, :2].double()
    bounds = torch.tensor(sampling.least_areas[1:], dtype=torch.float64, device=boxes.device)
    chosen = (sides[:, :1] * sides[:, 1:] >= bounds).long().sum(1)
    rows = [(chosen == level).nonzero()[:, 0] for level in range(len(levels))]
    parts = [
        _one_level(graph, levels[level], boxes[own], images[own], sampling, level)
        for level, own in enumerate(rows)
    ]
    order = torch.cat(rows)
    places = torch.zeros_like(order).scatter(0, order, torch.ones_like(order).cumsum(0))
    return torch.cat(parts)[places - 1].to(dtype)
