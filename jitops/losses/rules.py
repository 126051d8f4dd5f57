"""Each elementwise loss as a scalar rule, followed by its derivatives.

The derivatives have no branches, so the same code runs in the fused backward kernel and, when a
higher order is wanted, on Variables.
"""

from __future__ import annotations

import math

from jitops._core.jit.compile import rule
from jitops._core.rules.scalar import clamp, exp, like, log, log1p, masked, select

__all__ = ["hinge", "huber", "log_loss", "logistic", "poisson", "smooth_hinge", "squared_error"]


@rule
def squared_error(prediction: float, target: float) -> float:
    """``(prediction - target) ** 2``."""
    error = prediction - target
    return error * error


@rule
def squared_error_slopes(prediction: float, target: float) -> tuple[float, float]:
    slope = like(prediction, 2) * (prediction - target)
    return slope, -slope


@rule
def huber(prediction: float, target: float, delta: float = 1.0) -> float:
    """Half the squared error up to `delta`, and linear beyond."""
    error = abs(prediction - target)
    inner = select(error > like(error, delta), like(error, delta), error)
    return inner * (error - like(error, 0.5) * inner)


@rule
def huber_slopes(prediction: float, target: float, delta: float) -> tuple[float, float]:
    slope = clamp(prediction - target, -delta, delta)
    return slope, -slope


@rule
def _label(target: float) -> float:
    """A negative label, as in the convention of -1 and 1, means 0."""
    return select(target < 0, like(target, 0), target)


@rule
def bare_log_loss(prediction: float, target: float, eps: float) -> float:
    one, tiny = like(prediction, 1), like(prediction, eps)
    return -masked(target, log(prediction + tiny)) - masked(
        one - target, log(one - prediction + tiny)
    )


@rule
def bare_log_loss_slopes(prediction: float, target: float, eps: float) -> tuple[float, float]:
    one = like(prediction, 1)
    yes, no = prediction + eps, one - prediction + eps
    return masked(one - target, one / no) - masked(target, one / yes), log(no) - log(yes)


@rule
def log_loss(prediction: float, target: float, eps: float = 1e-7) -> float:
    """Binary cross-entropy of a probability, with `eps` added inside each logarithm."""
    return bare_log_loss(prediction, _label(target), eps)


@rule
def log_loss_slopes(prediction: float, target: float, eps: float) -> tuple[float, float]:
    slope, by_label = bare_log_loss_slopes(prediction, _label(target), eps)
    return slope, select(target < 0, like(slope, 0), by_label)


@rule
def bare_logistic(prediction: float, target: float) -> float:
    wrong = select(prediction > 0, like(prediction, 1) - target, target)
    return masked(wrong, abs(prediction)) + log1p(exp(-abs(prediction)))


@rule
def bare_logistic_slopes(prediction: float, target: float) -> tuple[float, float]:
    # From the nearer end, since a sigmoid close to 1 has lost its tail.
    one, small = like(prediction, 1), exp(select(prediction > 0, -prediction, prediction))
    tail = small / (one + small)
    return select(prediction > 0, (one - target) - tail, tail - target), -prediction


@rule
def logistic(prediction: float, target: float) -> float:
    """Binary cross-entropy of a logit."""
    return bare_logistic(prediction, _label(target))


@rule
def logistic_slopes(prediction: float, target: float) -> tuple[float, float]:
    slope, by_label = bare_logistic_slopes(prediction, _label(target))
    return slope, select(target < 0, like(slope, 0), by_label)


@rule
def poisson(prediction: float, target: float) -> float:
    """``exp(prediction) - target * prediction``."""
    rate = exp(prediction)
    return select(rate == math.inf, rate, rate - masked(target, prediction))


@rule
def poisson_slopes(prediction: float, target: float) -> tuple[float, float]:
    return exp(prediction) - target, -prediction


@rule
def _signed(x: float, target: float) -> float:
    return select(target > 0, x, -x)


@rule
def _shortfall(prediction: float, target: float) -> float:
    gap = like(prediction, 1) - _signed(prediction, target)
    return select(target != target, like(gap, math.nan), select(gap <= 0, like(gap, 0), gap))


@rule
def hinge(prediction: float, target: float) -> float:
    """``max(0, 1 - y * prediction)``, where y is 1 for a positive target and -1 otherwise."""
    return _shortfall(prediction, target)


@rule
def hinge_slopes(prediction: float, target: float) -> tuple[float, float]:
    gap = _shortfall(prediction, target)
    return _signed(-select(gap > 0, like(gap, 1), gap), target), like(gap, 0)


@rule
def smooth_hinge(prediction: float, target: float, gamma: float = 1.0) -> float:
    """`hinge` with its corner replaced by a parabola of width `gamma`."""
    gap = _shortfall(prediction, target)
    return huber(gap, like(gap, 0), gamma) / like(gap, gamma)


@rule
def smooth_hinge_slopes(prediction: float, target: float, gamma: float) -> tuple[float, float]:
    gap = _shortfall(prediction, target)
    return _signed(-clamp(gap, -gamma, gamma) / gamma, target), like(gap, 0)
