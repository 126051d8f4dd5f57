"""Losses that compare each prediction with its own target."""

from __future__ import annotations

from typing import Any

from jitops._core.arrays.kinds import Array
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    EVERYWHERE,
)
from jitops._core.checks import as_finite, as_positive, require_broadcast
from jitops._core.loops.long_integers import moved_alike
from jitops.autodiff.weighted import Loss, evaluate
from jitops.losses import rules
from jitops.losses.declarations import of_elements

_SQUARED_ERROR = Loss(rules.squared_error, rules.squared_error_slopes)
_HUBER = Loss(rules.huber, rules.huber_slopes)
_LOG_LOSS = Loss(rules.log_loss, rules.log_loss_slopes)
_LOGISTIC = Loss(rules.logistic, rules.logistic_slopes)
_POISSON = Loss(rules.poisson, rules.poisson_slopes)
_HINGE = Loss(rules.hinge, rules.hinge_slopes)
_SMOOTH_HINGE = Loss(rules.smooth_hinge, rules.smooth_hinge_slopes)


def _of_errors(loss: Loss, predictions: Array, targets: Array, *rest: Any) -> Array:
    """`evaluate` a loss that depends on the difference alone."""
    require_broadcast("targets", targets.shape, predictions.shape)
    return evaluate(loss, *moved_alike(predictions, targets), *rest)


@op("predictions", "targets", "weights", results=of_elements, autocast=EVERYWHERE)
def squared_error(
    predictions: Array, targets: Array, *, weights: Array = None, reduction: str = "mean"
) -> Array:
    """The squared difference, :math:`(p - t)^2`.

    Parameters
    ----------
    predictions : array
    targets : array
        Broadcasts to the shape of `predictions`.
    weights : array, optional
        Broadcasts to the same shape. An element of weight 0 is ignored, even if its loss is NaN.
    reduction : {"mean", "sum", "none"}
        The mean divides by the sum of the weights, and is 0 if that is 0.

    Examples
    --------
    >>> jo.losses.squared_error([1.0, 5.0], [0.0, 2.0], weights=[3, 1])
    array(3.)
    """
    return _of_errors(_SQUARED_ERROR, predictions, targets, weights, reduction)


@op("predictions", "targets", "weights", results=of_elements, autocast=EVERYWHERE)
def huber(
    predictions: Array,
    targets: Array,
    *,
    delta: float = 1.0,
    weights: Array = None,
    reduction: str = "mean",
) -> Array:
    r"""Half the squared error near the target, and linear beyond `delta`.

    .. math:: e^2 / 2 \text{ if } |e| \le \delta, \text{ else } \delta (|e| - \delta / 2)

    Parameters
    ----------
    predictions, targets, weights, reduction
        As for `squared_error`.
    delta : float
        Above 0.

    Examples
    --------
    >>> jo.losses.huber([0.5, 3.0], 0.0, reduction="none")
    array([0.125, 2.5  ])
    """
    return _of_errors(_HUBER, predictions, targets, weights, reduction, as_positive("delta", delta))


@op("predictions", "targets", "weights", results=of_elements, autocast=EVERYWHERE)
def log_loss(
    predictions: Array,
    targets: Array,
    *,
    eps: float = 1e-7,
    weights: Array = None,
    reduction: str = "mean",
) -> Array:
    r"""Binary cross-entropy of probabilities. Prefer `logistic` where the logits are at hand.

    .. math:: -t \ln(p + \epsilon) - (1 - t) \ln(1 - p + \epsilon)

    A negative target counts as 0, so the labels may also be -1 and 1.

    Parameters
    ----------
    predictions, targets, weights, reduction
        As for `squared_error`.
    eps : float
        At least 0.

    Examples
    --------
    >>> jo.losses.log_loss([0.5, 1.0], [0, 1], eps=0).round(4)
    np.float64(0.3466)
    """
    return evaluate(_LOG_LOSS, predictions, targets, weights, reduction, as_finite("eps", eps, 0))


@op("predictions", "targets", "weights", results=of_elements, autocast=EVERYWHERE)
def logistic(
    predictions: Array, targets: Array, *, weights: Array = None, reduction: str = "mean"
) -> Array:
    r"""Binary cross-entropy of logits, for targets in [0, 1]. It is finite for finite logits.

    .. math:: \ln(1 + e^p) - t p

    A negative target counts as 0, so the labels may also be -1 and 1.

    Parameters
    ----------
    predictions, targets, weights, reduction
        As for `squared_error`.

    Examples
    --------
    >>> jo.losses.logistic([1000.0, -1000.0], [1, 1], reduction="none")
    array([   0., 1000.])
    """
    return evaluate(_LOGISTIC, predictions, targets, weights, reduction)


@op("predictions", "targets", "weights", results=of_elements, autocast=EVERYWHERE)
def poisson(
    predictions: Array, targets: Array, *, weights: Array = None, reduction: str = "mean"
) -> Array:
    r"""The negative log-likelihood of counts, given the logarithm of their rate.

    .. math:: e^p - t p

    The constant :math:`\ln t!` is left out.

    Parameters
    ----------
    predictions, targets, weights, reduction
        As for `squared_error`.

    Examples
    --------
    >>> jo.losses.poisson([0.0], [3])
    array(1.)
    """
    return evaluate(_POISSON, predictions, targets, weights, reduction)


@op("predictions", "targets", "weights", results=of_elements, autocast=EVERYWHERE)
def hinge(
    predictions: Array, targets: Array, *, weights: Array = None, reduction: str = "mean"
) -> Array:
    r"""The hinge loss of a linear output, for labels 0 and 1, or -1 and 1.

    .. math:: \max(0, 1 - y p), \quad y = 1 \text{ if } t > 0, \text{ else } -1

    Parameters
    ----------
    predictions, targets, weights, reduction
        As for `squared_error`.

    Examples
    --------
    >>> jo.losses.hinge([2.0, 0.5, 0.5], [1, 1, 0], reduction="none")
    array([0. , 0.5, 1.5])
    """
    return evaluate(_HINGE, predictions, targets, weights, reduction)


@op("predictions", "targets", "weights", results=of_elements, autocast=EVERYWHERE)
def smooth_hinge(
    predictions: Array,
    targets: Array,
    *,
    gamma: float = 1.0,
    weights: Array = None,
    reduction: str = "mean",
) -> Array:
    r"""`hinge` with its corner rounded.

    .. math:: h^2 / (2 \gamma) \text{ if } h \le \gamma, \text{ else } h - \gamma / 2

    Here :math:`h` is the hinge loss.

    Parameters
    ----------
    predictions, targets, weights, reduction
        As for `squared_error`.
    gamma : float
        Above 0.

    Examples
    --------
    >>> jo.losses.smooth_hinge([2.0, 0.5, 0.5], [1, 1, 0], reduction="none")
    array([0.   , 0.125, 1.   ])
    """
    return evaluate(
        _SMOOTH_HINGE, predictions, targets, weights, reduction, as_positive("gamma", gamma)
    )
