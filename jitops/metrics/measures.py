"""Accuracy, nDCG and entropy."""

from __future__ import annotations

import math

import numpy as np

from jitops._core.boundary import Role
from jitops._core.checks import as_bool, as_int, require_last_axis, require_shape
from jitops._core.dispatch import op
from jitops._core.kinds import Array, array_module, as_array
from jitops._core.layout import as_float, best_first, cast, float_dtype
from jitops.losses.reduction import reduce
from jitops.stats import log_softmax

_KINDS = {"b": "booleans", "i": "integers", "u": "integers", "f": "floats", "S": "bytes"}


def _kind(name: str, x: Array) -> str:
    if x.dtype.kind == "O" and not all(isinstance(item, str) for item in x.flat):  # pandas' strings
        raise TypeError(f"{name} must hold numbers or strings, got other objects")
    return _KINDS.get(x.dtype.kind, "strings")


@op(
    predictions=Role.CONSTANT | Role.TEXT,
    labels=Role.CONSTANT | Role.TEXT,
    weights=Role.CONSTANT,
    narrow=None,
)
def accuracy(predictions: Array, labels: Array, weights: Array = None) -> Array:
    """The weighted share of predictions that equal their label.

    Parameters
    ----------
    predictions, labels : array
        Of one shape, and both booleans, integers, floats or (on the CPU) strings. For logits, pass
        their ``argmax``.
    weights : array, optional
        Broadcasts to that shape.

    Returns
    -------
    0-d float64 array
        0 if there are no elements, or no weight.

    Examples
    --------
    >>> jo.metrics.accuracy(["cat", "dog"], ["cat", "cat"], weights=[3, 1])
    array(0.75)
    """
    require_shape("labels", labels, predictions.shape, "predictions")
    kinds = _kind("predictions", predictions), _kind("labels", labels)
    if kinds[0] != kinds[1] and labels.size:
        raise TypeError(
            f"predictions and labels must be of one kind, got {kinds[0]} and {kinds[1]}"
        )
    return reduce(predictions == labels, weights, "mean")


@op(scores=Role.CONSTANT, relevance=Role.CONSTANT)
def ndcg(scores: Array, relevance: Array, k: int | None = None) -> Array:
    r"""The normalized discounted cumulative gain of each list on the last axis.

    .. math:: \text{DCG} = \sum_{i=1}^{k} (2^{r_i} - 1) / \log_2(i + 1)

    Items are ranked by falling score, ties in their given order and NaN last; the sum is divided by
    that of the best ranking. An empty list gives 0, and one with no relevant item gives 1.

    Parameters
    ----------
    scores, relevance : array of shape (..., N)
        Negative relevance counts as 0, so it can mark padding.
    k : int, optional
        How many of the top items count. By default all.

    Returns
    -------
    array of shape (...)

    Examples
    --------
    >>> jo.metrics.ndcg([[0.9, 0.1], [0.1, 0.9]], [[1, 0], [1, 0]]).round(3)
    array([1.   , 0.631])
    """
    require_last_axis("scores", scores)
    require_shape("relevance", relevance, scores.shape, "scores")
    xp, dtype, n = array_module(scores), float_dtype(scores.dtype), scores.shape[-1]
    k = n if k is None else min(n, as_int("k", k, minimum=1))
    if not scores.size:
        return xp.zeros(scores.shape[:-1], dtype)
    grades = np.maximum(cast(relevance, np.float64), 0)
    top = grades.max(-1, keepdims=True)
    gains = np.exp2(grades - top) - np.exp2(
        -top
    )  # the ratio ignores the scale, which could overflow
    discounts = 1 / np.log2(xp.arange(2, k + 2, dtype=np.float64))
    found = (np.take_along_axis(gains, best_first(scores)[..., :k], -1) * discounts).sum(-1)
    best = (-np.sort(-gains, axis=-1)[..., :k] * discounts).sum(-1)
    return as_array(cast(np.where(best == 0, 1, found / np.where(best == 0, 1, best)), dtype))


@op("logits")
def entropy(logits: Array, normalize: bool = False) -> Array:
    """The entropy, in nats, of the softmax of each row on the last axis. It is differentiable.

    Parameters
    ----------
    logits : array of shape (..., C)
        ``-inf`` masks a class.
    normalize : bool
        Divide by ``ln C``, for a result in [0, 1].

    Returns
    -------
    array of shape (...)

    Examples
    --------
    >>> jo.metrics.entropy([[0.0, 0.0], [0.0, -np.inf]], normalize=True)
    array([1., 0.])
    """
    require_last_axis("logits", logits, minimum=1)
    classes = logits.shape[-1]
    scale = math.log(classes) if as_bool("normalize", normalize) and classes > 1 else 1.0
    logs = log_softmax(as_float(logits))
    terms = np.exp(logs) * np.where(logs == -math.inf, 0, logs)
    return as_array(0 - terms.sum(-1) / scale)
