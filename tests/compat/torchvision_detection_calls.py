"""The calls whose results are in tests/data/torchvision_detection.npz.

With torchvision installed, ``python -m tests.compat.torchvision_detection_calls`` records them.
"""

import itertools

import numpy as np

from jitops._core import tree
from tests.boxes.reference import REAL_SETS, detections, scene
from tests.compat.torchvision_calls import METRICS
from tests.support import DATA

RECORDED = DATA / "torchvision_detection.npz"


def detection_calls():
    """Maps a name to a function or a class of torchvision.ops and its arguments.

    Those of a class start with a tuple of what it is made with.
    """
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 3, 6, 7), np.float32)
    rois = np.column_stack([rng.integers(2, size=8), rng.uniform(-6, 20, (8, 4))])
    rois = np.float32([*rois, [0, 3, 3, 3, 9], [1, -3, -3, 17, 15], [0, 2, 2, 2.2, 2.2]])
    calls = {"roi_align of a list": ("roi_align", x, [rois[:2, 1:], rois[5:, 1:]], 2)}
    for ratio, aligned in itertools.product((-1, 3), (False, True)):
        # Its CPU op counts a negative number of samples in an aligned box that is flipped.
        chosen = rois[(rois[:, 3:] >= rois[:, 1:3]).all(1)] if aligned and ratio < 0 else rois
        calls[f"roi_align {ratio} {aligned}"] = (
            "roi_align",
            x,
            chosen,
            (2, 3),
            0.5,
            ratio,
            aligned,
        )
    calls["RoIAlign"] = ("RoIAlign", (2, 0.25, 2, True), x, rois)
    levels = {
        k: rng.standard_normal((2, 2, n, n), np.float32)
        for k, n in zip("abcd", (8, 4, 2, 1), strict=True)
    }
    squares = np.float32([[1, 1, 1 + side, 1 + side] for side in (0, 223, 223.9999, 224, 448, 999)])
    boxes = [squares, scene(rng, 3, dtype=np.float32)[0] * 4]
    for names in ("abc", "b"):
        made = list(names), 2, 2
        calls[f"levels {names}"] = ("MultiScaleRoIAlign", made, levels, boxes, [(60, 70), (66, 50)])

    logits, labels = rng.normal(0, 4, (2, 4, 5)).astype(np.float32)
    calls["focal"] = ("sigmoid_focal_loss", logits, np.float32(labels > 0))
    calls["focal soft"] = (
        "sigmoid_focal_loss",
        logits,
        rng.random((4, 5), np.float32),
        -1,
        1.5,
        "mean",
    )

    a, b = np.split(scene(rng, 16, 16, np.float32)[0], 2)
    a[::2], b[::3] = a[::2, [2, 1, 0, 3]], b[::3, [2, 3, 0, 1]]
    a[-1], b[-1] = [3, 1, 1, 3], [0, 0, 4, 5]
    for name in ("box_iou", *METRICS):
        calls[f"{name} flipped"] = (name, a, b[1::3])
        calls[f"{name} beside integers"] = (name, abs(a[1:2]), b[1:3].astype(np.int64))
    for name in METRICS:
        calls[f"{name}_loss flipped"] = (f"{name}_loss", a, b)
        calls[f"{name}_loss half"] = (f"{name}_loss", *np.float16([a * 30, b * 30]), "sum")
        calls[f"{name}_loss of one pair"] = (f"{name}_loss", a[1], b[1])
    scored = np.float32([[0, 0, 4, 4, 0.9], [0, 0, 1, 4, 0.8]])
    calls["clip points"] = ("clip_boxes_to_image", np.float32([[-1, -1, 9, 9, 2, 2, 7, 7]]), (5, 6))
    calls["area with a score"] = ("box_area", scored)
    calls["small with a score"] = ("remove_small_boxes", scored, 2)
    calls["no rows of five"] = ("batched_nms", scored[:0], scored[:0, 0], np.zeros(0, int), 0.5)
    return calls


def run(ops, tensor, name, *args):
    """The result, and the gradient of a weighted sum of it in each array of the first argument."""
    import torch

    function, args = (
        (getattr(ops, name)(*args[0]), args[1:])
        if name[0].isupper()
        else (getattr(ops, name), args)
    )
    args = tree.map_leaves(lambda x: tensor(x) if isinstance(x, np.ndarray) else x, args)
    leaves = [x.requires_grad_() for x in tree.leaves(args[0])]
    found = [result := function(*args)]
    if result.requires_grad:
        seed = torch.arange(result.numel()).cos().reshape(result.shape).to(result)
        found += torch.autograd.grad(result, leaves, seed, materialize_grads=True)
    return [x.detach().cpu().numpy() for x in found]


def training_sets():
    for name in REAL_SETS:
        boxes = detections(name)[0]
        yield name, np.delete(boxes, np.s_[::9], 0), boxes[::9]


def record():
    import torch
    from torchvision import ops
    from torchvision.models.detection._utils import Matcher

    results = {}
    for key, call in detection_calls().items():
        results |= {f"{key} {k}": x for k, x in enumerate(run(ops, torch.tensor, *call))}
    for (name, anchors, targets), keep_best in itertools.product(training_sets(), (False, True)):
        overlaps = ops.box_iou(torch.tensor(targets), torch.tensor(anchors))
        assert overlaps.amax(1).all()  # else it would match every anchor
        results[f"match {name} {keep_best}"] = (
            Matcher(0.7, 0.3, keep_best)(overlaps).short().numpy()
        )
    np.savez_compressed(RECORDED, **results)


if __name__ == "__main__":
    record()
