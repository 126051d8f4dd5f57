"""Slow, obvious versions of the box ops, and scenes to try them on."""

import functools
import json

import numpy as np
import pytest

from tests.support import DATA

REAL_SETS = ("detr_motorcycle", "haar_astronaut", "template_coins")


def upright(boxes):
    low, high = boxes[..., :2], boxes[..., 2:]
    return np.concatenate([np.minimum(low, high), np.maximum(low, high)], -1)


def divide(a, b):
    return np.where(b == 0, 0, a / np.where(b == 0, 1, b))


def area(boxes, offset=0):
    return np.prod(abs(boxes[..., 2:] - boxes[..., :2]) + offset, -1)


def overlap(a, b, metric="iou", aligned=False, offset=0):
    """Computed in the dtype of the boxes."""
    if not aligned:
        a, b = a[..., :, None, :], b[..., None, :, :]
    a, b = upright(a), upright(b)
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]) + offset
    shared = np.prod(np.maximum(sides, 0), -1)
    if metric == "intersection":
        return np.where(np.isnan(area(a) + area(b)), np.nan, shared)
    if metric == "ios":
        return divide(shared, np.minimum(area(a, offset), area(b, offset)))
    union = area(a, offset) + area(b, offset) - shared
    iou = divide(shared, union)
    if metric == "iou":
        return iou
    hull = np.maximum(a[..., 2:], b[..., 2:]) - np.minimum(a[..., :2], b[..., :2]) + offset
    if metric == "giou":
        return iou - divide(hull.prod(-1) - union, hull.prod(-1))
    apart = (a[..., :2] + a[..., 2:] - b[..., :2] - b[..., 2:]) / 2
    diou = iou - divide((apart**2).sum(-1), (hull**2).sum(-1))
    if metric == "diou":
        return diou
    first, second = (
        np.arctan2(x[..., 2] - x[..., 0] + offset, x[..., 3] - x[..., 1] + offset) for x in (a, b)
    )
    v = 4 / np.pi**2 * (first - second) ** 2
    return diou - divide(v * v, 1 - iou + v)


def polygon(box):
    x, y, w, h, turn = map(float, box)
    corners = [complex(abs(w) * i, abs(h) * j) / 2 for i, j in ((1, 1), (-1, 1), (-1, -1), (1, -1))]
    return [complex(x, y) + corner * np.exp(1j * turn) for corner in corners]


def edges(points):
    return zip(points, points[1:] + points[:1], strict=True)


def clipped_iou(a, b):
    """Sutherland-Hodgman clipping, with points as complex numbers."""
    if not np.isfinite([a, b]).all():
        return np.nan
    points = polygon(a)
    for start, end in edges(polygon(b)):
        inside = []
        for p, q in edges(points):
            dp, dq = (((x - start) * (end - start).conjugate()).imag for x in (p, q))
            inside += [p] * int(dp >= 0) + ([p + (q - p) * dp / (dp - dq)] if dp * dq < 0 else [])
        points = inside
    shared = sum((p.conjugate() * q).imag for p, q in edges(points)) / 2
    first, second = (abs(float(x[2]) * float(x[3])) for x in (a, b))
    return shared / (first + second - shared) if first and second else 0.0


def rotated_overlap(a, b, aligned=False):
    if aligned:
        return np.array([clipped_iou(p, q) for p, q in zip(a, b, strict=True)])
    if a.ndim > 2 or b.ndim > 2:
        a, b = np.broadcast_arrays(a[..., None, :], b[..., None, :, :])
        return rotated_overlap(a.reshape(-1, 5), b.reshape(-1, 5), True).reshape(a.shape[:-1])
    return np.array([clipped_iou(p, q) for p in a for q in b]).reshape(len(a), len(b))


def nms(
    boxes,
    scores,
    iou_threshold,
    groups=None,
    score_threshold=None,
    max_output=None,
    inclusive=False,
    **measure,
):
    scores = np.zeros(len(boxes)) if scores is None else scores
    groups = np.zeros(len(boxes)) if groups is None else groups
    left = np.argsort(-scores, kind="stable")
    if score_threshold is not None:
        left = left[scores[left] > score_threshold]
    kept = []
    while len(left) and len(kept) != max_output:
        best, left = left[0], left[1:]
        kept.append(best)
        function = rotated_overlap if boxes.shape[1] == 5 else overlap
        with np.errstate(all="ignore"):
            values = function(boxes[best, None], boxes[left], **measure)[0]
        above = values >= iou_threshold if inclusive else values > iou_threshold
        left = left[~(above & (groups[left] == groups[best]))]
    return np.array(kept, np.int64)


def multiclass_nms(boxes, scores, iou_threshold, max_output, class_agnostic=False, **options):
    images, n, classes = scores.shape
    boxes = boxes if boxes.ndim == 4 else boxes[:, :, None].repeat(classes, 2)
    out = [
        np.zeros((images, max_output, 4), boxes.dtype),
        np.zeros((images, max_output), scores.dtype),
    ]
    out += [
        np.full((images, max_output), -1),
        np.full((images, max_output), -1),
        np.zeros(images, int),
    ]
    if not options.pop("check", True):
        scores = np.where(np.isnan(boxes).any(-1), np.nan, scores)
    for i in range(images):
        groups = None if class_agnostic else np.tile(np.arange(classes), n)
        flat = boxes[i].reshape(-1, 4), scores[i].ravel()
        kept = nms(*flat, iou_threshold, groups, max_output=max_output, **options)
        found = flat[0][kept], flat[1][kept], kept % max(classes, 1), kept // max(classes, 1)
        for array, values in zip(out, found, strict=False):
            array[i, : len(kept)] = values
        out[4][i] = len(kept)
    return tuple(out)


def soft_nms(
    boxes,
    scores,
    method="gaussian",
    sigma=0.5,
    iou_threshold=0.3,
    score_threshold=0.001,
    groups=None,
    max_output=None,
    **measure,
):
    scores, kept = scores.copy(), []
    groups = np.zeros(len(boxes)) if groups is None else groups
    left = np.flatnonzero(scores > score_threshold)
    while len(left) and len(kept) != max_output:
        kept.append(left[scores[left].argmax()])
        left = left[left != kept[-1]]
        x = overlap(boxes[kept[-1], None], boxes[left], **measure)[0]
        x = np.nan_to_num(x) * (groups[left] == groups[kept[-1]])
        scores[left] *= (
            np.exp(-x * x / sigma) if method == "gaussian" else 1 - x * (x > iou_threshold)
        )
        left = left[scores[left] > score_threshold]
    return np.array(kept, np.int64), scores[kept]


def fuse_boxes(
    boxes_list,
    scores_list,
    classes_list,
    weights=None,
    iou_threshold=0.55,
    score_threshold=0.0,
    score="mean",
):
    weights = np.ones(len(boxes_list)) if weights is None else np.asarray(weights, float)
    rows = [
        (float(s) * weight, upright(box.astype(float)), int(c))
        for *columns, weight in zip(boxes_list, scores_list, classes_list, weights, strict=True)
        for box, s, c in zip(*columns, strict=True)
        if s > score_threshold and weight
    ]

    def mean_box(members):
        assert np.isfinite([m[0] for m in members]).all()
        return np.average([m[1] for m in members], 0, [m[0] for m in members])

    def confidence(members):
        values = [m[0] for m in members]
        if score == "max":
            return max(values) / weights.max()
        return np.mean(values) * min(len(values), np.count_nonzero(weights)) / weights.sum()

    clusters = []
    for row in sorted(rows, key=lambda row: (row[2], -row[0])):
        mine = [c for c in clusters if c[0][2] == row[2]]
        values = np.nan_to_num([overlap(mean_box(c), row[1], aligned=True) for c in mine])
        if mine and max(values) > iou_threshold:
            mine[np.argmax(values)].append(row)
        else:
            clusters.append([row])
    clusters.sort(key=confidence, reverse=True)
    return (
        np.array([mean_box(c) for c in clusters]).reshape(-1, 4),
        np.array([confidence(c) for c in clusters], float),
        np.array([c[0][2] for c in clusters], np.int64),
    )


def scene(rng, n, per_object=5, dtype=np.float64):
    """Jittered candidates around objects that sometimes touch, and their scores."""
    objects = max(n // per_object, 1)
    which = rng.integers(objects, size=n)
    centres = rng.uniform(0, 60 * objects**0.5, (objects, 2))[which] + rng.normal(0, 5, (n, 2))
    sizes = rng.uniform(30, 60, (objects, 2))[which] * rng.uniform(0.8, 1.2, (n, 2))
    boxes = np.concatenate([centres - sizes / 2, centres + sizes / 2], 1)
    return boxes.astype(dtype), rng.random(n).astype(dtype)


def rotated_scene(rng, n, per_object=5, dtype=np.float64):
    boxes, scores = scene(rng, n, per_object)
    low, high = boxes[:, :2], boxes[:, 2:]
    boxes = np.column_stack([(low + high) / 2, high - low, rng.uniform(-4, 4, n)])
    return boxes.astype(dtype), scores.astype(dtype)


def published(kind):
    """The cases of one kind in box_vectors.json, as test parameters."""
    cases = json.loads((DATA / "box_vectors.json").read_text())[kind]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["name"])


def detections(name):
    with np.load(DATA / "detections.npz") as data:
        return [data[f"{name}_{part}"] for part in ("boxes", "scores", "classes")]


@functools.cache
def torchvision_results():
    with np.load(DATA / "torchvision.npz") as data:
        return dict(data)
