"""Slow, obvious versions of the box ops, and scenes to try them on."""

import functools
import json

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from tests.support import DATA

REAL_SETS = ("detr_motorcycle", "haar_astronaut", "template_coins")


def upright(boxes):
    low, high = np.split(boxes, 2, -1)
    return np.concatenate([np.minimum(low, high), np.maximum(low, high)], -1)


def divide(a, b):
    return np.where(b == 0, 0, a / np.where(b == 0, 1, b))


def area(boxes, offset=0, ndim=None):
    return np.prod(abs(np.subtract(*np.split(boxes, 2, -1))) + offset, -1)


def overlap(a, b, metric="iou", aligned=False, offset=0, ndim=2):
    """Computed in the dtype of the boxes."""
    if not aligned:
        a, b = a[..., :, None, :], b[..., None, :, :]
    a, b = upright(a), upright(b)
    sides = (
        np.minimum(a[..., ndim:], b[..., ndim:]) - np.maximum(a[..., :ndim], b[..., :ndim]) + offset
    )
    shared = np.prod(np.maximum(sides, 0), -1)
    if metric == "intersection":
        return np.where(np.isnan(area(a) + area(b)), np.nan, shared)
    if metric == "ios":
        return divide(shared, np.minimum(area(a, offset), area(b, offset)))
    if metric == "ioa":
        return divide(shared, area(a, offset) + 0 * area(b))
    union = area(a, offset) + area(b, offset) - shared
    iou = divide(shared, union)
    if metric == "iou":
        return iou
    hull = (
        np.maximum(a[..., ndim:], b[..., ndim:]) - np.minimum(a[..., :ndim], b[..., :ndim]) + offset
    )
    if metric == "giou":
        return iou - divide(hull.prod(-1) - union, hull.prod(-1))
    apart = (a[..., :ndim] + a[..., ndim:] - b[..., :ndim] - b[..., ndim:]) / 2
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


def merge_boxes(boxes, scores, iou_threshold, groups=None, metric="iou"):
    kept = nms(boxes, scores, iou_threshold, groups, metric=metric)
    claims = overlap(boxes[kept], boxes, metric) > iou_threshold
    if groups is not None:
        claims &= groups[kept, None] == groups
    claims[np.arange(len(kept)), kept] = True
    owner = np.array([column.argmax() for column in claims.T], np.int64)
    members = [upright(boxes[owner == k]) for k in range(len(kept))]
    merged = [[*each[:, :2].min(0), *each[:, 2:].max(0)] for each in members]
    return np.array(merged, boxes.dtype).reshape(-1, 4), scores[kept], owner


def match_boxes(anchors, targets, high, low=None, keep_best=False):
    if not (len(targets) and len(anchors)):
        return np.full(len(anchors), -1)
    values = overlap(anchors, targets)
    best, low = values.max(1), high if low is None else low
    matched = (best >= high) | (keep_best & ((values == values.max(0)) & (values > 0)).any(1))
    return np.where(matched, values.argmax(1), np.where(best >= low, -2, -1))


def mask_iou(a, b, metric="iou", aligned=False):
    a, b = (a != 0, b != 0) if aligned else (a[:, None] != 0, b[None] != 0)
    first, second, shared, union = (x.sum((-2, -1)) for x in (a, b, a & b, a | b))
    return divide(shared, {"iou": union, "ios": np.minimum(first, second), "ioa": first}[metric])


def mask_nms(
    masks, scores, iou_threshold, groups=None, score_threshold=None, max_output=None, metric="iou"
):
    close, kept = mask_iou(masks, masks, metric) > iou_threshold, []
    if groups is not None:
        close &= groups[:, None] == groups
    for i in np.argsort(-scores, kind="stable"):
        if (score_threshold is None or scores[i] > score_threshold) and not close[i, kept].any():
            kept.append(i)
    return np.array(kept[:max_output], np.int64)


def ellipses(rng, n, height, width):
    """Masks that overlap, touch the edges, or are empty."""
    y, x = np.mgrid[:height, :width]
    cy, cx, ry, rx = rng.random((4, n, 1, 1))
    inside = ((y / height - cy) / ry) ** 2 + ((x / width - cx) / rx) ** 2 < 0.25
    inside[2::7] = False
    return inside


def roi_align(
    features,
    boxes,
    output_size,
    batch_index=None,
    spatial_scale=1.0,
    sampling_ratio=None,
    aligned=True,
    rotated=False,
    deterministic=False,
):
    """Each sample is a sum over the whole map, with weights in the shape of a tent."""
    (rows, columns), (_, channels, height, width) = np.broadcast_to(output_size, 2), features.shape
    out = np.zeros((len(boxes), channels, rows, columns))

    def tents(at, size):
        weights = np.maximum(1 - abs(np.clip(at, 0, size - 1)[..., None] - np.arange(size)), 0)
        return weights * ((at >= -1) & (at <= size))[..., None]

    for k, box in enumerate(boxes.astype(float)):
        origin = (box if rotated else upright(box))[:2] * spatial_scale - aligned / 2
        sides = abs(box[2:4] if rotated else box[2:] - box[:2]) * spatial_scale
        w, h = sides if aligned else np.maximum(sides, 1)
        down, across = (sampling_ratio or int(np.ceil(x)) for x in (h / rows, w / columns))
        if down * across:
            v = (np.arange(rows * down)[:, None] + 0.5) / (rows * down) * h
            points = (np.arange(columns * across) + 0.5) / (columns * across) * w + 1j * v
            if rotated:
                points = (points - complex(w, h) / 2) * np.exp(1j * box[4])
            points = points + complex(*origin)
            image = features[0 if batch_index is None else batch_index[k]]
            weights = tents(points.imag, height), tents(points.real, width)
            samples = np.einsum("cyx,ijy,ijx->cij", image, *weights, optimize=True)
            out[k] = samples.reshape(channels, rows, down, columns, across).mean((2, 4))
    return out


def pyramid_roi_align(
    levels,
    boxes,
    output_size,
    spatial_scales,
    batch_index=None,
    canonical_size=224,
    canonical_level=4,
    **options,
):
    with np.errstate(divide="ignore"):
        wanted = np.floor(canonical_level + np.log2(np.sqrt(area(boxes)) / canonical_size))
    chosen = np.clip(wanted + np.log2(spatial_scales[0]), 0, len(levels) - 1).astype(int)
    pooled = [
        roi_align(x, boxes, output_size, batch_index, scale, **options)
        for x, scale in zip(levels, spatial_scales, strict=True)
    ]
    return np.array(pooled)[chosen, np.arange(len(boxes))]


def linear_assignment(cost, maximize=False, max_cost=None):
    """SciPy's, on a matrix with a column for each row to stay unmatched in."""
    if cost.ndim == 3:
        out = np.full((2, len(cost), min(cost.shape[1:])), -1)
        for b, each in enumerate(cost):
            pairs = np.array(linear_assignment(each, maximize, max_cost))
            out[:, b, : pairs.shape[1]] = pairs
        return tuple(out)
    if max_cost is None:
        return linear_sum_assignment(cost, maximize)
    rows, columns = linear_sum_assignment(np.hstack([cost, np.full((len(cost),) * 2, max_cost)]))
    return rows[columns < cost.shape[1]], columns[columns < cost.shape[1]]


def multiclass_nms(
    boxes,
    scores,
    iou_threshold,
    max_output,
    class_agnostic=False,
    multi_label=True,
    pre_nms_top_k=None,
    max_per_class=None,
    **options,
):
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
        pairs = np.arange(n * classes)
        if not multi_label and n * classes:
            pairs = np.arange(n) * classes + np.nan_to_num(scores[i], nan=-np.inf).argmax(1)
        pairs = pairs[np.argsort(-flat[1][pairs], kind="stable")][:pre_nms_top_k]
        groups = None if class_agnostic else groups[pairs]
        most = max_output if max_per_class is None else None
        kept = pairs[
            nms(flat[0][pairs], flat[1][pairs], iou_threshold, groups, max_output=most, **options)
        ]
        if max_per_class is not None:
            labels = kept % classes
            kept = kept[np.tril(labels[:, None] == labels).sum(1) <= max_per_class][:max_output]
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
        (float(s) * weight, upright(box.astype(float)), int(c), float(s))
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
        share = min(len(values), np.count_nonzero(weights)) / weights.sum()
        return min(np.mean(values) * share, max(m[3] for m in members))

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
