"""Slow, obvious versions of the region ops, and images that are hard to label."""

import collections
import heapq
import itertools

import numpy as np
from scipy import ndimage, optimize


def flood(image, structure, by_value=False, background=0, wrap=False):
    """Label by flood fill from each unlabeled element, in C order."""
    wrap = np.broadcast_to(wrap, image.ndim)
    steps = (np.argwhere(structure) - 1).tolist()
    labels, count = np.zeros(image.shape, np.int32), 0
    for seed in np.ndindex(image.shape):
        if labels[seed] or image[seed] == background:
            continue
        labels[seed] = count = count + 1
        todo = [seed]
        while todo:
            here = todo.pop()
            for step in steps:
                there = tuple(
                    (h + s) % n if w else h + s
                    for h, s, n, w in zip(here, step, image.shape, wrap, strict=True)
                )
                if (
                    all(0 <= t < n for t, n in zip(there, image.shape, strict=True))
                    and not labels[there]
                    and image[there] != background
                    and (not by_value or image[there] == image[here])
                ):
                    labels[there] = count
                    todo.append(there)
    return labels, count


def label(image, connectivity=1, **options):
    return flood(image, ndimage.generate_binary_structure(image.ndim, connectivity), **options)


def serpentine(height, width):
    image = np.zeros((height, width), bool)
    image[::2] = image[1::4, -1] = image[3::4, 0] = True
    return image


def _channel_columns(values, where, spacing):
    """The columns of one region in one channel; `where` has a row for each element."""
    precise = values.astype(np.float64)
    found = {name: getattr(np, name)(precise) for name in ("sum", "mean", "var", "std", "median")}
    found |= {"min": values.min(), "max": values.max()}
    for axis in range(where.shape[1]):
        found[f"argmin-{axis}"] = where[values.argmin(), axis]
        found[f"argmax-{axis}"] = where[values.argmax(), axis]
        found[f"weighted_centroid-{axis}"] = where[:, axis] @ precise / found["sum"] * spacing[axis]
    return found


def _absent(column):
    name = column.partition("-")[0]
    return {"area": 0, "bbox": 0, "sum": 0.0, "argmin": -1, "argmax": -1}.get(name, np.nan)


def region_stats(labels, image=None, properties=None, index=None, spacing=None):
    """A label that is absent has an area, a box and a sum of 0, positions of -1, and NaN."""
    if properties is None:
        properties = ["area", "bbox", "centroid"]
        properties += [] if image is None else ["sum", "mean", "var", "std", "min", "max"]
    ids = np.setdiff1d(labels, labels.dtype.type(0)) if index is None else np.asarray(index)
    scale = np.broadcast_to(1.0 if spacing is None else spacing, labels.ndim)
    rows = []
    if empty := not labels.size:  # one element of background, so that the columns have names
        labels = np.zeros((1,) * labels.ndim, labels.dtype)
        image = None if image is None else np.ones(labels.shape + image.shape[labels.ndim :])
    for each in [*ids, None]:
        present = each is not None and each in labels and not empty
        mask = labels == each if present else np.ones(labels.shape, bool)
        where = np.argwhere(mask)
        row = {"area": len(where) if spacing is None else len(where) * scale.prod()}
        row |= {f"bbox-{k}": v for k, v in enumerate([*where.min(0), *where.max(0) + 1])}
        row |= {f"centroid-{k}": v for k, v in enumerate(where.mean(0) * scale)}
        centred = (where - where.mean(0)) * scale
        for a, b in itertools.product(range(labels.ndim), repeat=2):
            row[f"covariance-{a}-{b}"] = np.mean(centred[:, a] * centred[:, b])
        if image is not None and image.ndim == labels.ndim:
            row |= _channel_columns(image[mask], where, scale)
        elif image is not None:
            for channel, values in enumerate(image[mask].T):
                found = _channel_columns(values, where, scale)
                row |= {f"{name}-{channel}": value for name, value in found.items()}
        rows.append(row if present else {name: _absent(name) for name in row})
    names = [name for name in rows[0] if name.partition("-")[0] in properties]
    return {"label": ids} | {name: np.array([row[name] for row in rows])[:-1] for name in names}


def nuclei(rng, shape, share=0.5):
    """A mask of smooth shapes."""
    field = ndimage.gaussian_filter(rng.random(shape), 1.2)
    return field > np.quantile(field, 1 - share)


def patches(rng, shape, count=5):
    """Regions that touch, come in pieces and have holes, with some background."""
    fields = [ndimage.gaussian_filter(rng.random(shape), 1.2) for _ in range(count + 1)]
    return np.argmax(fields, 0).astype(np.int32)


def each_image(function, axes, *arrays):
    """`function` of each image of a batch, whose spatial axes are `axes` in that order."""
    last = range(-len(axes), 0)
    stacks = [np.moveaxis(x, axes, last) for x in arrays]
    batch = stacks[0].shape[: -len(axes)]
    results = np.array([function(*(x[at] for x in stacks)) for at in np.ndindex(batch)])
    return np.moveaxis(results.reshape(stacks[0].shape), last, axes)


def distances(image, spacing=None, by_value=False):
    """From every element to every other."""
    points = np.argwhere(np.ones(image.shape)) * (1 if spacing is None else np.array(spacing))
    gaps, flat = np.linalg.norm(points[:, None] - points, axis=-1), image.ravel()
    targets = flat[:, None] != flat if by_value else flat == 0
    found = np.where(targets, gaps, np.inf).min(1, initial=np.inf)
    return np.where(flat != 0, found, 0).reshape(image.shape)


def dilate(mask, radius=1, spacing=None):
    return distances(mask == 0, spacing) <= radius


def erode(mask, radius=1, spacing=None):
    return distances(mask, spacing) > radius


def local_maxima(image, min_distance=1, threshold=None, mask=None):
    found, reach = np.zeros(image.shape, bool), np.broadcast_to(min_distance, image.ndim)
    mask = np.ones(image.shape, bool) if mask is None else mask != 0
    for at in np.ndindex(image.shape):
        box = tuple(slice(max(k - r, 0), k + r + 1) for k, r in zip(at, reach, strict=True))
        high = image[at] == image[at] if threshold is None else image[at] > threshold
        found[at] = mask[at] and high and not (image[box][mask[box]] > image[at]).any()
    return found


def _neighbours(at, shape, connectivity):
    for step in itertools.product((-1, 0, 1), repeat=len(shape)):
        other = tuple(k + s for k, s in zip(at, step, strict=True))
        inside = all(0 <= k < n for k, n in zip(other, shape, strict=True))
        if inside and 0 < sum(map(abs, step)) <= connectivity:
            yield other, step


def watershed(image, markers, mask=None, connectivity=1):
    """One queue, in the order of level, steps and label. The first to reach an element takes it."""
    mask = np.ones(image.shape, bool) if mask is None else mask != 0
    labels = np.array(markers * mask)
    queue = [(image[at].item(), 0, labels[at].item(), at) for at in map(tuple, np.argwhere(labels))]
    heapq.heapify(queue)
    while queue:
        level, steps, label, at = heapq.heappop(queue)
        for other, _ in _neighbours(at, image.shape, connectivity):
            if mask[other] and not labels[other]:
                labels[other], own = label, image[other].item()
                time = (own, 0) if own > level else (level, steps + 1)
                heapq.heappush(queue, (*time, label, other))
    return labels


def _table(rows, **dtypes):
    return {
        name: np.array([row[k] for row in rows], dtype)
        for k, (name, dtype) in enumerate(dtypes.items())
    }


def label_overlap(a, b):
    shared = collections.Counter(zip(a.ravel().tolist(), b.ravel().tolist(), strict=True))
    rows = [
        (x, y, n, n / ((a == x) | (b == y)).sum())
        for (x, y), n in sorted(shared.items())
        if x and y
    ]
    return _table(rows, a=a.dtype, b=b.dtype, area=np.int64, iou=np.float64)


def match_labels(a, b, iou_threshold=0.5):
    table = label_overlap(a, b)
    rows, columns = (np.unique(table[side], return_inverse=True)[1] for side in "ab")
    gains = np.zeros((len(rows),) * 2)
    gains[rows, columns] = (table["iou"] >= iou_threshold) * (len(rows) + table["iou"])
    partners = optimize.linear_sum_assignment(gains, maximize=True)[1]
    chosen = (partners[rows] == columns) & (gains[rows, columns] > 0)
    return {name: column[chosen] for name, column in table.items()}


def contacts(labels, connectivity=1, spacing=None):
    found = collections.Counter()
    for at in np.ndindex(labels.shape):
        for other, step in _neighbours(at, labels.shape, connectivity):
            if 0 != (a := labels[at].item()) < (b := labels[other].item()) != 0:
                found[a, b] += 1 if spacing is None else np.prod(np.where(step, 1, spacing))
    rows = [(*pair, area) for pair, area in sorted(found.items())]
    return _table(rows, a=labels.dtype, b=labels.dtype, area=float if spacing else np.int64)
