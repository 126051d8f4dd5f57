"""Losses for metric learning and for ranking."""

from __future__ import annotations

import math

import numpy as np

from jitops._core.arrays.dtypes import as_float, cast
from jitops._core.arrays.kinds import Array, array_module, as_array, is_recorded
from jitops._core.arrays.sorting import best_first
from jitops._core.arrays.unwidened import in_full
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    EVERYWHERE,
)
from jitops._core.checks import as_finite, one_of, require_last_axis, require_shape
from jitops._core.loops.long_integers import as_logits
from jitops._core.rules.scalar import sigmoid
from jitops.autodiff.scans import exact_log_scan
from jitops.autodiff.weighted import defused, reduce
from jitops.losses.cross_entropy import softmax_cross_entropy
from jitops.losses.declarations import of_rows
from jitops.scatter import gather


@op("anchors", "positives", cpu_plans=False, results=of_rows, autocast=EVERYWHERE)
def n_pair(anchors: Array, positives: Array, l2_reg: float = 0.0) -> Array:
    r"""The multi-class N-pair loss (Sohn, 2016): each anchor should pick its own positive.

    .. math:: \frac1N \sum_i \Big(\ln \sum_j e^{a_i \cdot p_j} - a_i \cdot p_i\Big)
              + \text{l2\_reg} \, (\lVert A \rVert^2 + \lVert P \rVert^2)

    Parameters
    ----------
    anchors, positives : array of shape (N, D)
        Row i of both comes from one class, and no two rows from the same.
    l2_reg : float
        At least 0. The penalty is not divided by N.

    Examples
    --------
    >>> round(float(jo.losses.n_pair(np.eye(2), np.eye(2))), 4)
    0.3133
    """
    if anchors.ndim != 2:
        raise ValueError(f"anchors must have shape (N, D), got {anchors.shape}")
    require_shape("positives", positives, anchors.shape, "anchors")
    l2_reg = as_finite("l2_reg", l2_reg, 0)
    anchors = as_float(anchors)
    positives = cast(positives, anchors.dtype)
    if not len(anchors):
        return as_array(anchors.sum())
    own = array_module(anchors).arange(len(anchors))
    loss = softmax_cross_entropy(anchors @ positives.T, own, check=False)
    if l2_reg:
        flat_a, flat_p = anchors.ravel(), positives.ravel()
        loss = loss + l2_reg * (flat_a @ flat_a + flat_p @ flat_p)
    return as_array(loss)


@op(
    "anchor",
    "positive",
    "negative",
    "weights",
    rowwise=True,
    cpu_plans=False,
    results=of_rows,
    autocast=EVERYWHERE,
)
def softmax_triplet(
    anchor: Array,
    positive: Array,
    negative: Array,
    p: int = 2,
    *,
    weights: Array = None,
    reduction: str = "mean",
) -> Array:
    r"""The softmax-ratio triplet loss (Hoffer and Ailon, 2015).

    .. math:: \operatorname{sigmoid}\big(d(a, p) - d(a, n)\big)^2

    Its value and gradient are finite for large distances and for a distance of 0.

    Parameters
    ----------
    anchor, positive, negative : array of shape (..., D)
    p : {1, 2}
        The L1 or the Euclidean distance.
    weights : array, optional
        Broadcasts to (...).
    reduction : {"mean", "sum", "none"}

    Examples
    --------
    >>> round(float(jo.losses.softmax_triplet([[0.0]], [[100.0]], [[101.0]])), 7)
    0.0723295
    """
    require_last_axis("anchor", anchor)
    require_shape("positive", positive, anchor.shape, "anchor")
    require_shape("negative", negative, anchor.shape, "anchor")
    one_of("p", p, (1, 2))
    rows = as_float(anchor), positive, negative
    anchor, positive, negative = [defused(x, weights) for x in rows] if is_recorded(*rows) else rows
    ratio = sigmoid(_distance(anchor, positive, p=p) - _distance(anchor, negative, p=p))
    return reduce(cast(ratio * ratio, anchor.dtype), weights, reduction)


def _distance(a: Array, b: Array, *, p: int) -> Array:
    gap = a - cast(b, a.dtype)
    if p == 1:
        return abs(gap).sum(-1, dtype=np.float64)
    return np.linalg.norm(cast(gap, np.float64), axis=-1)  # float32 squares could overflow


@op(
    "predictions",
    "weights",
    targets=Role.CONSTANT,
    rowwise=True,
    cpu_plans=False,
    results=of_rows,
    autocast=EVERYWHERE,
)
def list_mle(
    predictions: Array, targets: Array, *, weights: Array = None, reduction: str = "mean"
) -> Array:
    r"""ListMLE (Xia et al., 2008): the Plackett-Luce negative log-likelihood of the true order.

    .. math:: \sum_i \Big(\ln \sum_{j \ge i} e^{s_j} - s_i\Big)

    Here :math:`s` is `predictions`, ordered by falling `targets`; ties keep their order.

    Parameters
    ----------
    predictions : array of shape (..., N)
        Scores. Pad short lists with ``-inf``: such items are ignored.
    targets : array of shape (..., N)
        Relevance.
    weights : array, optional
        One for each list: broadcasts to (...).
    reduction : {"mean", "sum", "none"}
        Over the lists.

    Examples
    --------
    >>> round(float(jo.losses.list_mle([0.0, 0.0, 0.0], [2, 1, 0])), 4)  # ln 6
    1.7918
    """
    require_last_axis("predictions", predictions)
    require_shape("targets", targets, predictions.shape, "predictions")
    shape, order = predictions.shape, best_first(targets)
    if order.size:
        order += array_module(order).arange(0, order.size, shape[-1]).reshape(*shape[:-1], 1)
    scores = in_full(as_logits(predictions, (-1,)))
    if is_recorded(scores):
        # No index is out of range, and this mode does not wait to find that out.
        scores = gather(defused(scores, weights, -math.inf).reshape(order.size), order, mode="drop")
    else:
        scores = scores.reshape(order.size)[order]
    real = scores != -math.inf
    sums, residue = exact_log_scan(scores, axes=(len(shape) - 1,), reverse=True, exclusive=False)
    terms = np.where(real, sums - np.where(real, scores, 0) + residue, 0)
    return reduce(terms.sum(-1), weights, reduction)
