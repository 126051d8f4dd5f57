"""The calls whose results are in tests/data/torchvision.npz.

With torchvision installed, ``python -m tests.compat.torchvision_calls`` records them again.
"""

import itertools

import numpy as np

from tests.boxes.reference import REAL_SETS, detections, rotated_scene, scene
from tests.support import DATA

THRESHOLDS = (0.0, 0.3, 0.5, 0.6, 0.9)
UPRIGHT, ROTATED = ("xyxy", "xywh", "cxcywh"), ("xywhr", "cxcywhr", "xyxyxyxy")
METRICS = ("generalized_box_iou", "distance_box_iou", "complete_box_iou")


def small_calls():
    """Maps a name to a function of torchvision.ops and its arguments."""
    rng = np.random.default_rng(0)
    boxes, scores = scene(rng, 12, dtype=np.float32)
    flipped = boxes.copy()
    flipped[::5] = flipped[::5, [2, 1, 0, 3]]
    turned = rotated_scene(rng, 6, dtype=np.float32)[0] * np.float32([1, 1, 1, 1, 40])
    outline = np.float32([[0, 3, 4, 0, 10, 8, 6, 11], [2, 2, 9, 2, 9, 7, 2, 7]])
    masks = rng.random((4, 5, 7)) < np.reshape([0, 0.05, 0.2, 1], (4, 1, 1))
    calls = {
        "nms": ("nms", flipped, scores, 0.3),
        "nms at the threshold": ("nms", np.float32([[0, 0, 10, 1], [0, 0, 3, 1]]), scores[:2], 0.3),
        "batched_nms": ("batched_nms", boxes, scores, np.arange(12) % 2, 0.3),
        "remove_small_boxes": ("remove_small_boxes", flipped, 40),
        "masks_to_boxes": ("masks_to_boxes", masks),
        "box_iou flipped": ("box_iou", flipped, boxes[1:3] * 2),
        "box_iou batch": ("box_iou", boxes.reshape(2, 6, 4), boxes.reshape(2, 6, 4)[:, :2]),
        "box_iou int64": ("box_iou", boxes.astype(np.int64), boxes[:3].astype(np.int64)),
    }
    for dtype in ("float32", "int64"):
        calls[f"clip {dtype}"] = ("clip_boxes_to_image", flipped.astype(dtype), (50, 70))
        for fmt in UPRIGHT:
            calls[f"area {fmt} {dtype}"] = ("box_area", flipped.astype(dtype), fmt)
        for pair in itertools.product(UPRIGHT, repeat=2):
            calls[f"convert {' '.join(pair)} {dtype}"] = (
                "box_convert",
                flipped.astype(dtype),
                *pair,
            )
    for fmt in UPRIGHT:
        calls[f"box_iou {fmt}"] = ("box_iou", abs(boxes[:5]), abs(boxes[5:]), fmt)
    for fmt in ROTATED:
        given = outline if fmt == "xyxyxyxy" else turned
        calls[f"box_iou {fmt}"] = ("box_iou", given, given[::-1].copy(), fmt)
        for other in ROTATED:
            calls[f"convert {fmt} {other}"] = ("box_convert", given, fmt, other)
    for name in METRICS:
        calls[name] = (name, boxes[:5], boxes[5:])
        calls[f"{name}_loss tiny"] = (f"{name}_loss", boxes[:6] * 1e-5, boxes[6:] * 1e-5)
        for reduction in ("none", "mean", "sum"):
            calls[f"{name}_loss {reduction}"] = (f"{name}_loss", boxes[:6], boxes[6:], reduction)
    return calls


def record():
    import torch
    from torchvision import ops

    results = {}
    for key, (name, *args) in small_calls().items():
        args = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in args]
        if key.endswith("_loss sum"):
            getattr(ops, name)(args[0].requires_grad_(), *args[1:]).backward()
            results[f"{key} gradient"] = args[0].grad.numpy()
        results[key] = getattr(ops, name)(*args).detach().numpy()
    for name, threshold in itertools.product(REAL_SETS, THRESHOLDS):
        boxes, scores, classes = map(torch.tensor, detections(name))
        for label, t in (("", threshold), (" rounded", float(np.float32(threshold)))):
            results[f"{name} {threshold}{label}"] = ops.nms(boxes, scores, t).short().numpy()
        by_class = ops.batched_nms(boxes, scores, classes, float(np.float32(threshold)))
        results[f"{name} {threshold} by class"] = by_class.sort()[0].short().numpy()
    np.savez_compressed(DATA / "torchvision.npz", **results)


if __name__ == "__main__":
    record()
