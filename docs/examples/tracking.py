"""From a detector's raw output on the frames of a video to tracks and an mAP."""

import matplotlib.pyplot as plt
import numpy as np

import jitops as jo

# The video: six objects of two classes, in rows (cx, cy, w, h), whose paths cross.
FRAMES, rng = 30, np.random.default_rng(0)
first = [[60, 60], [580, 70], [70, 300], [570, 290], [320, 40], [200, 320]]
last = [[560, 250], [90, 230], [540, 60], [120, 110], [400, 320], [260, 50]]
paths = np.linspace(first, last, FRAMES)
paths += 18 * np.sin(np.arange(FRAMES)[:, None, None] / 5 + rng.uniform(0, 6, (6, 2)))
objects = np.dstack([paths, np.broadcast_to(rng.uniform(50, 80, (6, 2)), paths.shape)])
true_boxes, true_classes = jo.box_convert(objects, "cxcywh", "xyxy"), np.arange(6) % 2

# A stand-in for a YOLO head: 20 candidates on each object, some objects missed, and clutter.
error = rng.normal(0, 2.5, (FRAMES, 6, 20, 4))
seen = rng.random((FRAMES, 6, 1)) > 0.08
quality = seen * np.exp(-(error**2).mean(-1) / 12)
hits = [objects[:, :, None] + error, quality[..., None] * np.eye(2)[true_classes, None]]
clutter = rng.uniform([0, 0, 20, 20, 0, 0], [640, 360, 80, 80, 0.31, 0.31], (FRAMES, 200, 6))
raw = np.hstack([np.concatenate(hits, -1).reshape(FRAMES, -1, 6), clutter])

# Detections, for all frames in one call.
candidates = jo.clip_boxes(jo.box_convert(raw[..., :4], "cxcywh", "xyxy"), 360, 640)
*padded, _, counts = jo.multiclass_nms(
    candidates, raw[..., 4:], 0.5, score_threshold=0.3, max_output=50, multi_label=False
)
detections = [[x[frame, :count] for x in padded] for frame, count in enumerate(counts)]

metric = jo.metrics.MeanAveragePrecision()
for found, truth in zip(detections, true_boxes, strict=True):
    metric.update(*found, truth, true_classes)
figures = metric.compute()


class Track:
    def __init__(self, label, frame, box):
        self.label, self.frames, self.boxes = label, [frame], [box]

    def predict(self, frame):
        """Go on at the mean speed of the last few sightings."""
        frames, boxes = self.frames[-5:], self.boxes[-5:]
        speed = (boxes[-1] - boxes[0]) / max(frames[-1] - frames[0], 1)
        return boxes[-1] + speed * (frame - frames[-1])


tracks = []
for frame, (boxes, scores, classes) in enumerate(detections):
    boxes, classes = boxes[scores > 0.5], classes[scores > 0.5]
    live = [track for track in tracks if frame - track.frames[-1] <= 4]
    cost = 1 - jo.box_iou([track.predict(frame) for track in live], boxes)
    cost[np.not_equal.outer([track.label for track in live], classes)] = np.inf
    rows, columns = jo.linear_assignment(cost, max_cost=0.9)
    for row, column in zip(rows, columns, strict=True):
        live[row].frames.append(frame)
        live[row].boxes.append(boxes[column])
    for column in np.setdiff1d(np.arange(len(boxes)), columns):
        tracks.append(Track(classes[column], frame, boxes[column]))

_, (left, right) = plt.subplots(1, 2, figsize=(11, 3.5), layout="constrained")
for (x, y, w, h), score in zip(raw[-1, :, :4], raw[-1, :, 4:].max(1), strict=True):
    left.add_patch(plt.Rectangle((x - w / 2, y - h / 2), w, h, fill=False, alpha=score**2))
for track in tracks:
    (line,) = right.plot(*jo.box_convert(track.boxes, "xyxy", "cxcywh")[:, :2].T, ".-")
    x, y, w, h = jo.box_convert(track.boxes[-1], "xyxy", "xywh")
    right.add_patch(plt.Rectangle((x, y), w, h, fill=False, color=line.get_color(), linewidth=2))
left.set_title(f"the last frame's {raw.shape[1]} candidates")
right.set_title(f"{len(tracks)} tracks over {FRAMES} frames; mAP {figures['map']:.3f}")
for panel in (left, right):
    panel.set(xlim=(0, 640), ylim=(360, 0), xticks=[], yticks=[], aspect=1)
plt.show()
