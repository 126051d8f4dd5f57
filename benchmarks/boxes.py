from pathlib import Path

import numpy as np

import jitops as jo
from benchmarks.common import DEVICES, Timed


def objects(n, per_object=20, seed=0):
    """Jittered candidates around objects about 48 px wide and 90 px apart, and their scores."""
    rng = np.random.default_rng(seed)
    count = max(n // per_object, 1)
    which = rng.permutation(n) % count
    sizes = 48 * rng.lognormal(0, 0.25, (count, 2))[which]
    centres = rng.uniform(0, 90 * count**0.5, (count, 2))[which] + sizes * rng.normal(
        0, 0.08, (n, 2)
    )
    sizes *= rng.lognormal(0, 0.1, (n, 2))
    boxes = np.concatenate([centres - sizes / 2, centres + sizes / 2], 1)
    return (boxes - boxes.min()).astype(np.float32), rng.random(n, np.float32)


def far_away(n):
    boxes, scores = objects(n)
    boxes[0] += 1e7
    return boxes, scores


def chained(n):
    """Each box overlaps only the next enough, so every decision depends on the one before."""
    boxes = np.float32([0, 0, 10, 10]) + np.arange(n, dtype=np.float32)[:, None] * np.float32(
        [2, 0, 2, 0]
    )
    return boxes, np.linspace(1, 0.1, n, dtype=np.float32)


def two_scales(n):
    """Every other box is 30 times as large, on the same canvas."""
    boxes, scores = objects(n)
    boxes[::2, 2:] += 29 * (boxes[::2, 2:] - boxes[::2, :2])
    return boxes, scores


SCENES = {
    "one far away": far_away,
    "crowded": lambda n: objects(n, 1000),
    "sparse": lambda n: objects(n, 1),
    "chained": chained,
    "two scales": two_scales,
}


def detections(name):
    with np.load(Path(__file__).parents[1] / "tests" / "data" / "detections.npz") as data:
        return [data[f"{name}_{part}"] for part in ("boxes", "scores", "classes")]


def yolo_batch(images, rows=8400, classes=80):
    """Low scores, except for one class in the 20 candidates of each of 100 objects."""
    rng = np.random.default_rng(0)
    scores = rng.random((images, rows, classes), np.float32) * np.float32(0.05)
    boxes = np.empty((images, rows, 4), np.float32)
    for image in range(images):
        boxes[image] = objects(rows, seed=image)[0]
        owner = np.random.default_rng(image).permutation(rows) % (
            rows // 20
        )  # as `objects` draws it
        seen = np.flatnonzero(owner < 100)
        scores[image, seen, rng.integers(classes, size=100)[owner[seen]]] = rng.random(len(seen))
    return boxes, scores


def rotated(n):
    boxes, scores = objects(n)
    turns = np.random.default_rng(0).normal(0, 0.2, (n, 1)).astype(np.float32)
    return np.hstack([jo.box_convert(boxes, "xyxy", "cxcywh"), turns]), scores


class Nms(Timed):
    params = ([10, 300, 3_000, 30_000, 1_000_000], DEVICES)

    def prepare(self, size, put):
        boxes, scores = put(objects(size))
        return lambda: jo.nms(boxes, scores, 0.5)


class NmsScenes(Timed):
    params = (list(SCENES), DEVICES)
    param_names = ("scene", "device")

    def prepare(self, scene, put):
        boxes, scores = put(SCENES[scene](30_000))
        return lambda: jo.nms(boxes, scores, 0.5)


class BatchedNms(Timed):
    params = ([300, 30_000], DEVICES)

    def prepare(self, size, put):
        args = put((*objects(size), np.arange(size) % 80))
        return lambda: jo.batched_nms(*args, 0.5)


class MulticlassNms(Timed):
    params = ([1, 16], DEVICES)

    def prepare(self, size, put):
        args = put(yolo_batch(size))
        return lambda: jo.multiclass_nms(*args, 0.5, score_threshold=0.25, max_output=300)


class SoftNms(Timed):
    params = ([300, 30_000], DEVICES)

    def prepare(self, size, put):
        args = put(objects(size))
        return lambda: jo.soft_nms(*args)


class RotatedNms(Timed):
    params = ([300, 30_000], DEVICES)

    def prepare(self, size, put):
        args = put(rotated(size))
        return lambda: jo.rotated_nms(*args, 0.5)


class FuseBoxes(Timed):
    params = ([300, 30_000], DEVICES)

    def prepare(self, size, put):
        args = put([np.split(x, 3) for x in (*objects(size), np.arange(size) % 5)])
        return lambda: jo.fuse_boxes(*args)


class BoxIou(Timed):
    params = ([4, 200, 2_000], DEVICES)

    def prepare(self, size, put):
        boxes = put(objects(size)[0])
        return lambda: jo.box_iou(boxes, boxes)


class RotatedBoxIou(Timed):
    params = ([4, 2_000], DEVICES)

    def prepare(self, size, put):
        boxes = put(rotated(size)[0])
        return lambda: jo.rotated_box_iou(boxes, boxes)


class DecodeBoxes(Timed):
    params = ([10, 1_000_000], DEVICES)

    def prepare(self, size, put):
        args = put((objects(size)[0], np.full((size, 4), 0.1, np.float32)))
        return lambda: jo.decode_boxes(*args)
