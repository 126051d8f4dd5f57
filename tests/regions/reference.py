"""Slow, obvious versions of the region ops, and images that are hard to label."""

import itertools

import numpy as np
from scipy import ndimage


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
