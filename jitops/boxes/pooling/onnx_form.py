"""Upright RoIAlign in ONNX's own operator."""

from __future__ import annotations

from typing import Any

from jitops._core.arrays.kinds import Array
from jitops.boxes.pooling.frames import AS_GIVEN, ROTATED, Sampling


def roi_align_node(
    graph: Any, features: Array, boxes: Array, images: Array, sampling: Sampling
) -> Array:
    torch = graph.torch
    graph.require(sampling.form != ROTATED, "it has no rotated boxes")
    graph.require(features.is_floating_point(), "it pools only floats")
    dtype = torch.float64 if features.dtype == torch.float64 else torch.float32
    boxes = boxes.to(dtype)
    if sampling.form != AS_GIVEN:
        first, second = boxes[:, :2], boxes[:, 2:]
        boxes = torch.cat([first.minimum(second), first.maximum(second)], 1)
    if images is None:
        graph.require(features.shape[0] == 1, "batch_index must be given unless there is one image")
        images = torch.zeros_like(boxes[:, 0])
    pooled = graph.node(
        "RoiAlign",
        features.to(dtype),
        boxes,
        images.long(),
        dtype=dtype,
        shape=[boxes.shape[0], features.shape[1], *sampling.bins],
        coordinate_transformation_mode="half_pixel" if sampling.aligned else "output_half_pixel",
        mode="avg",
        output_height=sampling.bins[0],
        output_width=sampling.bins[1],
        sampling_ratio=sampling.ratio,
        spatial_scale=sampling.scales[0],
    )
    return pooled.to(features.dtype)
