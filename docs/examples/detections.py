"""From a detector's raw output on overlapping tiles to the final boxes."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from skimage.data import stereo_motorcycle

import jitops as jo

image = stereo_motorcycle()[0]
data = np.load(Path(__file__).resolve().parents[2] / "tests" / "data" / "detections.npz")
boxes, scores, classes = (data[f"detr_motorcycle_{x}"] for x in ("boxes", "scores", "classes"))

boxes = jo.clip_boxes(boxes, *image.shape[:2])
distinct = jo.batched_nms(boxes, scores, classes, 0.5, score_threshold=0.5)

# A fragment can score higher than the whole object, so let the larger box win this round.
areas = jo.box_area(boxes[distinct])
merged = distinct[jo.batched_nms(boxes[distinct], areas, classes[distinct], 0.7, metric="ios")]

stages = {"raw": np.arange(len(boxes)), "after NMS": distinct, "tiles merged": merged}
colours = plt.cm.tab10(np.unique(classes, return_inverse=True)[1] % 10)
figure, panels = plt.subplots(1, 3, figsize=(12, 3.1), layout="constrained")
for panel, (title, rows) in zip(panels, stages.items(), strict=True):
    panel.imshow(image)
    panel.set_title(f"{title}: {len(rows):,} boxes")
    panel.set_axis_off()
    style = {"fill": False, "linewidth": 0.3 if title == "raw" else 1.8}
    for (x, y, w, h), colour in zip(
        jo.box_convert(boxes[rows], "xyxy", "xywh"), colours[rows], strict=True
    ):
        panel.add_patch(plt.Rectangle((x, y), w, h, color=colour, **style))
plt.show()
