"""Slow, obvious versions of the scatters and segment reductions."""

import numpy as np
from scipy import special

SCATTERS = {
    "update": lambda old, new: new,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
}
# name -> the reduction, and the default for an empty segment
SEGMENTS = {
    "sum": (np.sum, 0),
    "prod": (np.prod, 1),
    "min": (np.min, np.inf),
    "max": (np.max, -np.inf),
    "argmin": (np.argmin, -1),
    "argmax": (np.argmax, -1),
    "mean": (np.mean, np.nan),
    "var": (np.var, np.nan),
    "logsumexp": (special.logsumexp, -np.inf),
    "softmax": (special.softmax, 0),
}


def slot(index, n, mode):
    """Where `index` goes, or None."""
    index = int(index)
    if mode == "clip":
        return min(max(index, 0), n - 1)
    if mode == "wrap":
        return index % n
    assert 0 <= index < n or mode == "drop"
    return index if 0 <= index < n else None


def pairs(shape, indices, axis, mode):
    """The items' shape, and the keys of the item and the slot for each index that has one."""
    axis %= len(shape)
    parts = np.broadcast_arrays(*(indices if isinstance(indices, tuple) else (indices,)))
    before, found = (slice(None),) * axis, []
    for position in np.ndindex(parts[0].shape):
        where = [slot(part[position], shape[axis + k], mode) for k, part in enumerate(parts)]
        if None not in where:
            found.append((before + position, (*before, *where)))
    return shape[:axis] + parts[0].shape + shape[axis + len(parts) :], found


def scatter(name, target, indices, updates, axis=0, mode="raise", **_):
    shape, found = pairs(target.shape, indices, axis, mode)
    out, updates = target.copy(), np.broadcast_to(updates, shape).astype(target.dtype)
    with np.errstate(all="ignore"):
        for item, where in found:
            out[where] = SCATTERS[name](out[where], updates[item])
    return out


def gather(x, indices, axis=0, mode="raise", fill_value=0):
    shape, found = pairs(x.shape, indices, axis, mode)
    out = np.full(shape, fill_value, x.dtype)
    for item, where in found:
        out[item] = x[where]
    return out


def segment(name, data, ids, n, axis=0, mode="raise", fill_value=None, **_):
    function, default = SEGMENTS[name]
    axis %= data.ndim or 1
    before, after = data.shape[:axis], data.shape[axis + ids.ndim :]
    items = np.moveaxis(data.reshape((*before, ids.size, *after)), axis, 0)
    slots = [slot(i, n, mode) for i in ids.ravel()]
    dtype = function(np.ones((1, 1), data.dtype), axis=0).dtype
    shape = items.shape if name == "softmax" else (n, *items.shape[1:])
    if name in ("min", "max") and dtype.kind in "iu":
        default = np.iinfo(dtype).max if name == "min" else np.iinfo(dtype).min
    out = np.full(shape, default if fill_value is None else fill_value, dtype)
    for k in set(slots) - {None}:
        members = np.flatnonzero([s == k for s in slots])
        with np.errstate(all="ignore"):
            value = function(items[members], axis=0)
        out[members if name == "softmax" else k] = members[value] if "arg" in name else value
    out = np.moveaxis(out, 0, axis)
    return out.reshape(data.shape) if name == "softmax" else out
