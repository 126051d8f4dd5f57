"""Accuracy, nDCG and entropy."""

from __future__ import annotations

import math

import numpy as np

from jitops._core.arrays.dtypes import float_dtype
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.arrays.sorting import best_first, sortable
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    Spec,
    floats,
)
from jitops._core.checks import as_bool, as_int, require_last_axis, require_shape
from jitops._core.jit.compile import rule
from jitops._core.loops.index import Each
from jitops._core.loops.long_integers import as_logits
from jitops._core.rules.scalar import exp, expm1, log
from jitops.autodiff.weighted import reduce
from jitops.metrics.row_entropy import row_entropy

_LN2 = math.log(2)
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
    results=lambda: Spec((), np.float64),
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
    right = predictions == labels
    if weights is None:
        return array_module(labels).asarray(np.count_nonzero(right) / max(labels.size, 1))
    return reduce(right, weights, "mean")


@rule
def _gain(grade: float, top: float) -> float:
    """``2**grade - 1``, over ``2**top``: the ratio ignores the scale, which could overflow."""
    return 0.0 if grade <= 0 else exp((grade - top) * _LN2) * -expm1(-grade * _LN2)


@Each
def _discounted_gains(
    i: int, terms: Array, grades: Array, order: Array, ideal: Array, n: int, k: int, count: int
) -> None:
    """The `count` terms of the given rankings' sums, then those of the best rankings'."""
    row = np.int64(i // np.uint64(k))
    first, place = row * n, np.int64(i) - row * k
    top, discount = ideal[first + n - 1], _LN2 / log(place + 2.0)
    terms[i] = _gain(grades[first + order[first + place]], top) * discount
    terms[count + np.int64(i)] = _gain(ideal[first + n - 1 - place], top) * discount


@Each
def _ratios(i: int, out: Array, sums: Array) -> None:
    best = sums[len(out) + np.int64(i)]
    out[i] = 1.0 if best == 0 else sums[i] / best


def _of_rows(first: Spec, /) -> Spec:
    return floats(first, first.shape[:-1])


@op(
    scores=Role.CONSTANT,
    relevance=Role.CONSTANT,
    cpu_plans=False,
    results=_of_rows,
    stacks=("scores", "relevance"),
)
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
    grades = dense(relevance, np.float64)
    order, ideal = dense(best_first(scores), np.int64), dense(np.sort(sortable(grades), axis=-1))
    terms, count = xp.empty((2, *scores.shape[:-1], k)), scores.size // n * k
    arrays = terms.ravel(), grades.ravel(), order.ravel(), ideal.ravel()
    _discounted_gains.run(count, 40, *arrays, n, k, count)
    result = xp.empty(scores.shape[:-1], dtype)
    _ratios.run(result.size, 1, result.ravel(), terms.sum(-1).ravel())
    return result


@op("logits", results=_of_rows, stacks=("logits",))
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
    return row_entropy(as_logits(logits, (-1,)), scale=scale)
