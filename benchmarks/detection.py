import numpy as np

import jitops as jo
from benchmarks.boxes import objects
from benchmarks.common import DEVICES, Timed

IMAGE = (800, 1088)
SCALES = (1 / 4, 1 / 8, 1 / 16, 1 / 32)


def proposals(n, seed=0):
    """Boxes of 16 to 600 px, all over the image."""
    rng = np.random.default_rng(seed)
    sides = np.exp(rng.uniform(np.log(16), np.log(600), (n, 1))) * rng.lognormal(0, 0.25, (n, 2))
    centres = rng.random((n, 2)) * IMAGE[::-1]
    boxes = np.concatenate([centres - sides / 2, centres + sides / 2], 1)
    return boxes.clip(0, IMAGE[::-1] * 2).astype(np.float32)


def pyramid(channels=256):
    rng, shapes = np.random.default_rng(0), [[int(n * scale) for n in IMAGE] for scale in SCALES]
    return [rng.standard_normal((1, channels, *shape), np.float32) for shape in shapes]


def anchors(n):
    """Three shapes at each cell of a pyramid, the finest level first."""
    levels = [
        jo.grid_anchors(jo.base_anchors(s, [0.5, 1, 2], [8]), s, IMAGE[0] // s, IMAGE[1] // s)
        for s in (4, 8, 16, 32, 64)
    ]
    return np.concatenate(levels)[-n:].astype(np.float32)


def ellipses(n, seed=0):
    """Masks of 480 x 640, each the ellipse in a proposal."""
    x1, y1, x2, y2 = (proposals(n, seed) * 0.59).T[..., None, None]
    y, x = np.ogrid[:480, :640]
    across, down = ((2 * x - x1 - x2) / (x2 - x1)) ** 2, ((2 * y - y1 - y2) / (y2 - y1)) ** 2
    return across < 1 - down


def evaluation(images):
    """For each image, 100 detections around 7 true boxes, in 80 classes."""
    rng, found = np.random.default_rng(0), []
    for image in range(images):
        true, true_classes, which = (
            proposals(7, image),
            rng.integers(80, size=7),
            rng.integers(7, size=100),
        )
        sides = np.tile(true[:, 2:] - true[:, :2], 2)[which]
        boxes = (true[which] + sides * rng.normal(0, 0.1, (100, 4))).astype(np.float32)
        classes = np.where(rng.random(100) < 0.5, true_classes[which], rng.integers(80, size=100))
        found.append((boxes, rng.random(100, np.float32), classes, true, true_classes))
    return found


def evaluate(images):
    metric = jo.metrics.MeanAveragePrecision()
    for image in images:
        metric.update(*image)
    return metric.compute()


def focal_inputs(rows):
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((rows, 80), np.float32) * 2 - 4
    return logits, (rng.random((rows, 80)) < 0.001).astype(np.float32)


class RoiAlign(Timed):
    params = ([100, 1000], DEVICES)

    def prepare(self, size, put):
        x, boxes = put((pyramid(64)[0], proposals(size)))
        return lambda: jo.roi_align(x, boxes, 7, spatial_scale=0.25, sampling_ratio=2)


class PyramidRoiAlignGradient(Timed):
    params = ([100, 1000], DEVICES)

    def prepare(self, size, put):
        levels, boxes = put((pyramid(64), proposals(size)))
        gradient = jo.grad(lambda x: jo.pyramid_roi_align(x, boxes, 7, spatial_scales=SCALES).sum())
        return lambda: gradient(levels)


class MaskIou(Timed):
    params = ([10, 100], DEVICES)

    def prepare(self, size, put):
        a, b = put((ellipses(size), ellipses(size, 1)))
        return lambda: jo.mask_iou(a, b)


class MaskNms(Timed):
    params = ([10, 300], DEVICES)

    def prepare(self, size, put):
        masks, scores = put((ellipses(size), objects(size)[1]))
        return lambda: jo.mask_nms(masks, scores, 0.5)


class MergeBoxes(Timed):
    params = ([300, 30_000], DEVICES)

    def prepare(self, size, put):
        boxes, scores = put(objects(size))
        return lambda: jo.merge_boxes(boxes, scores, 0.5)


class MatchBoxes(Timed):
    params = ([2_000, 200_000], DEVICES)

    def prepare(self, size, put):
        grid, targets = put((anchors(size), proposals(50)))
        return lambda: jo.match_boxes(grid, targets, 0.7, 0.3, keep_best=True)


class LinearAssignment(Timed):
    params = ([100, 1000], DEVICES)

    def prepare(self, size, put):
        cost = put(np.random.default_rng(0).random((size, size)))
        return lambda: jo.linear_assignment(cost)


class MeanAveragePrecision(Timed):
    params = ([50, 500], DEVICES)

    def prepare(self, size, put):
        images = put(evaluation(size))
        return lambda: evaluate(images)


class SigmoidFocalGradient(Timed):
    params = ([1_000, 100_000], DEVICES)

    def prepare(self, size, put):
        logits, targets = put(focal_inputs(size))
        return lambda: jo.grad(jo.losses.sigmoid_focal)(logits, targets)
