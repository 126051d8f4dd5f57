"""The focal loss."""

from __future__ import annotations

import functools
from typing import Any

from jitops._core.arrays.kinds import Array
from jitops._core.calls.op import op
from jitops._core.calls.results import EVERYWHERE
from jitops._core.checks import as_finite, as_real
from jitops._core.jit.compile import rule
from jitops._core.rules.scalar import exp, like, log, log1p, masked, select
from jitops.autodiff.weighted import Loss, evaluate
from jitops.losses.declarations import of_elements


@rule
def _parts(logit: Any, target: Any) -> Any:
    """The cross-entropy, its slope, the chance of a mistake, and the slope of the sigmoid.

    All come from the smaller of the two probabilities, since one close to 1 has lost its tail.
    """
    one, size = like(logit, 1), select(logit > 0, logit, -logit)
    small, wrong = exp(-size), select(logit > 0, one - target, target)
    major = one / (one + small)
    minor = small * major
    slope = select(logit > 0, wrong - minor, minor - wrong)
    mistake = wrong * major + (one - wrong) * minor
    return masked(wrong, size) + log1p(small), slope, mistake, major * minor


@rule
def _squared(x: Any, gamma: Any) -> Any:
    return x * x, x + x


@rule
def _raised(x: Any, gamma: Any) -> Any:
    """``x ** gamma`` and its derivative. At 0 the loss is flat, so that may as well be 0."""
    zero, one = like(x, 0), like(x, 1)
    base = select(x > like(x, 1e-37), x, one)
    power = select((x > like(x, 1e-37)) | (gamma == 0), exp(gamma * log(base)), zero)
    return power, gamma * power / base


@functools.cache
def _focal(power: Any) -> Loss:
    @rule
    def value(logit: Any, label: Any, yes: Any, no: Any, gamma: Any) -> Any:
        target = select(label < 0, like(label, 0), label)
        entropy, _, mistake, _ = _parts(logit, target)
        return masked(no + (yes - no) * target, entropy * power(mistake, gamma)[0])

    @rule
    def slopes(logit: Any, label: Any, yes: Any, no: Any, gamma: Any) -> Any:
        target, one = select(label < 0, like(label, 0), label), like(label, 1)
        entropy, slope, mistake, spread = _parts(logit, target)
        (focus, rise), balance = power(mistake, gamma), no + (yes - no) * target
        by_logit = slope * focus + masked(spread * (one - target - target), entropy) * rise
        # How the chance of a mistake follows the target.
        lean = one - (slope + target) * like(one, 2)
        by_target = (yes - no) * entropy * focus + balance * (entropy * rise * lean - logit * focus)
        return balance * by_logit, select(label < 0, like(one, 0), by_target)

    return Loss(value, slopes)


@op("predictions", "targets", "weights", results=of_elements, autocast=EVERYWHERE)
def sigmoid_focal(
    predictions: Array,
    targets: Array,
    *,
    alpha: float | None = 0.25,
    gamma: float = 2.0,
    weights: Array = None,
    reduction: str = "mean",
) -> Array:
    r"""The focal loss of logits (Lin et al., 2017): `logistic`, with easy examples counting less.

    .. math:: \alpha_t \, (1 - p_t)^\gamma \, \mathrm{logistic}(p, t)

    Here :math:`p_t` is the probability given to the target, and :math:`\alpha_t` is `alpha` for a
    target of 1 and ``1 - alpha`` for 0. A negative target counts as 0.

    Parameters
    ----------
    predictions, targets, weights, reduction
        As for `squared_error`.
    alpha : float or None
        In [0, 1]. None turns the balancing off.
    gamma : float
        At least 0.

    Examples
    --------
    >>> jo.losses.sigmoid_focal([0.0, 0.0, 4.0], [1, 0, 1], reduction="none").round(4)
    array([0.0433, 0.13  , 0.    ])
    """
    yes = 1.0 if alpha is None else as_real("alpha", alpha, 0, 1)
    no, gamma = 1.0 if alpha is None else 1 - yes, as_finite("gamma", gamma, 0)
    loss = _focal(_squared if gamma == 2 else _raised)
    return evaluate(loss, predictions, targets, weights, reduction, yes, no, gamma)
