"""Slow, obvious versions of the ops, in NumPy and SciPy."""

import numpy as np
from scipy import special


def moments(x, axis=None, *, weights=None, correction=0, keepdims=False, skip_nan=False):
    w = np.broadcast_to(1.0 if weights is None else weights, x.shape)
    w = np.where(np.isnan(x) & skip_nan, 0, w)
    x = np.where(w == 0, 0, x).astype(np.longdouble)
    with np.errstate(all="ignore"):
        n = w.sum(axis, keepdims=True, dtype=np.longdouble)
        mean = (w * x).sum(axis, keepdims=True) / n
        var = (w * (x - mean) ** 2).sum(axis, keepdims=True) / (n - correction)
    results = mean, np.where(n > correction, var, np.nan)
    return tuple(np.asarray(r if keepdims else r.squeeze(axis), float) for r in results)


def sufficient_statistics(x, shift, axis):
    d = x - (np.expand_dims(shift, axis) if np.ndim(shift) else shift)
    count = np.array(np.prod(np.take(x.shape, axis)))
    return count, d.sum(axis), (d * d).sum(axis), shift


def normalize_moments(counts, mean_ss, variance_ss, shift=0):
    counts, *_ = np.broadcast_arrays(np.where(counts > 0, counts, np.nan), variance_ss, shift)
    return shift + mean_ss / counts, np.maximum(variance_ss / counts - (mean_ss / counts) ** 2, 0)


def standardize(x, axis, eps=1e-5):
    mean, var = moments(x, axis, keepdims=True)
    return (x - mean) / np.sqrt(var + eps)


def along(values, x, axis):
    """`values`, which run along `axis` of `x`, ready to broadcast."""
    if values.ndim == x.ndim:
        return values
    axes = np.atleast_1d(axis) % x.ndim
    return np.expand_dims(values, tuple(a for a in range(x.ndim) if a not in axes))


def affine(y, weight, bias, axis):
    y = y if weight is None else y * along(weight, y, axis)
    return y if bias is None else y + along(bias, y, axis)


def other_axes(x, *axes):
    return tuple(a for a in range(x.ndim) if a not in [each % x.ndim for each in axes])


def layer_norm(x, weight=None, bias=None, axis=-1, eps=1e-5):
    return affine(standardize(x, axis, eps), weight, bias, axis)


def rms_norm(x, weight=None, axis=-1, eps=1e-5):
    return affine(x / np.sqrt((x * x).mean(axis, keepdims=True) + eps), weight, None, axis)


def batch_norm(x, weight=None, bias=None, mean=None, var=None, channel_axis=1, eps=1e-5):
    if mean is None:
        y = standardize(x, other_axes(x, channel_axis), eps)
    else:
        y = (x - along(mean, x, channel_axis)) / np.sqrt(along(var, x, channel_axis) + eps)
    return affine(y, weight, bias, channel_axis)


def group_norm(x, groups, weight=None, bias=None, channel_axis=1, eps=1e-5):
    parts = [standardize(p, other_axes(x, 0), eps) for p in np.split(x, groups, channel_axis)]
    return affine(np.concatenate(parts, channel_axis), weight, bias, channel_axis)


def instance_norm(x, weight=None, bias=None, channel_axis=1, eps=1e-5):
    return affine(standardize(x, other_axes(x, 0, channel_axis), eps), weight, bias, channel_axis)


def weight_norm(v, g, axis=0):
    return affine(v / np.sqrt((v * v).sum(other_axes(v, axis), keepdims=True)), g, None, axis)


def softmax(x, axis=-1):
    return special.softmax(x, axis) if x.size else x


def log_softmax(x, axis=-1):
    return special.log_softmax(x, axis) if x.size else x


def logsumexp(x, axis=-1, keepdims=False):
    return np.asarray(np.logaddexp.reduce(x, axis, keepdims=keepdims))


def logcumsumexp(x, axis=-1, reverse=False, exclusive=False):
    x = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    y = np.logaddexp.accumulate(x)
    if exclusive:
        y = np.concatenate([np.full_like(y[:1], -np.inf), y[:-1]])
    return np.moveaxis(y[:: -1 if reverse else 1], 0, axis)
