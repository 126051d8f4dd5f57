"""``tf.compat.v1.losses``: labels come first, and the result is float32."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops import losses
from jitops._core.arrays.dtypes import cast
from jitops._core.arrays.kinds import Array, array_module, as_array
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    Spec,
)
from jitops._core.checks import as_finite, one_of, require_shape
from jitops.autodiff.weighted import Loss, evaluate
from jitops.losses import rules

__all__ = ["Reduction", "hinge_loss", "huber_loss", "log_loss", "mean_squared_error"]


class Reduction:
    """The values of a loss's `reduction`."""

    NONE = "none"
    SUM = "weighted_sum"
    MEAN = "weighted_mean"
    SUM_OVER_BATCH_SIZE = "weighted_sum_over_batch_size"
    SUM_BY_NONZERO_WEIGHTS = SUM_OVER_NONZERO_WEIGHTS = "weighted_sum_by_nonzero_weights"


_DEFAULT = Reduction.SUM_BY_NONZERO_WEIGHTS
_NATIVE = {
    Reduction.NONE: "none",
    Reduction.SUM: "sum",
    Reduction.MEAN: "mean",
    Reduction.SUM_OVER_BATCH_SIZE: "sum",
    Reduction.SUM_BY_NONZERO_WEIGHTS: "sum",
}


@op(
    "labels",
    "predictions",
    "weights",
    narrow=None,
    results=lambda predictions, reduction: Spec(
        predictions.shape if reduction == Reduction.NONE else (), np.float32
    ),
)
def _weighted(
    loss: str,
    labels: Array,
    predictions: Array,
    weights: Array,
    reduction: str,
    **options: float,
) -> Array:
    native = _NATIVE[one_of("reduction", reduction, _NATIVE)]
    require_shape("labels", labels, predictions.shape, "predictions")
    if weights.ndim not in (0, labels.ndim):
        raise ValueError(
            f"weights must have 0 or {labels.ndim} dimensions, got shape {weights.shape}"
        )
    function = _log_loss if loss == "log_loss" else getattr(losses, loss)
    result = function(
        cast(predictions, np.float32), labels, weights=weights, reduction=native, **options
    )
    size = math.prod(labels.shape)
    if reduction == Reduction.SUM_OVER_BATCH_SIZE:
        result = result / max(size, 1)
    elif reduction == _DEFAULT and size:
        present = array_module(labels).maximum((weights != 0).sum() * (size // weights.size), 1)
        result = result / present
    return as_array(cast(result, np.float32))


def _log_loss(
    predictions: Array, labels: Array, weights: Array, reduction: str, eps: float
) -> Array:
    """TensorFlow's formula, into which a negative label goes as it is."""
    loss = Loss(rules.bare_log_loss, rules.bare_log_loss_slopes)
    return evaluate(loss, predictions, labels, weights, reduction, as_finite("epsilon", eps, 0))


def mean_squared_error(
    labels: Array,
    predictions: Array,
    weights: Array = 1.0,
    scope: Any = None,
    loss_collection: Any = None,
    reduction: str = _DEFAULT,
) -> Array:
    """`jitops.losses.squared_error`, by default over the number of weights that are not 0."""
    return _weighted("squared_error", labels, predictions, weights, reduction)


def huber_loss(
    labels: Array,
    predictions: Array,
    weights: Array = 1.0,
    delta: float = 1.0,
    scope: Any = None,
    loss_collection: Any = None,
    reduction: str = _DEFAULT,
) -> Array:
    """`jitops.losses.huber`, reduced like `mean_squared_error`."""
    return _weighted("huber", labels, predictions, weights, reduction, delta=delta)


def log_loss(
    labels: Array,
    predictions: Array,
    weights: Array = 1.0,
    epsilon: float = 1e-7,
    scope: Any = None,
    loss_collection: Any = None,
    reduction: str = _DEFAULT,
) -> Array:
    """`jitops.losses.log_loss`, reduced like `mean_squared_error`."""
    return _weighted("log_loss", labels, predictions, weights, reduction, eps=epsilon)


def hinge_loss(
    labels: Array,
    logits: Array,
    weights: Array = 1.0,
    scope: Any = None,
    loss_collection: Any = None,
    reduction: str = _DEFAULT,
) -> Array:
    """`jitops.losses.hinge` for labels 0 and 1, reduced like `mean_squared_error`."""
    return _weighted("hinge", labels, logits, weights, reduction)
