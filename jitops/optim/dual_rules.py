"""The scalar mathematics of `sdca`, in float64.

An example has a label `y` (-1 or 1 for the classifiers), a linear output `z`, a dual variable `a`
and a curvature ``q = weight * |x|**2 / l2``. The loss is a number known at run time, so that all
five share one compiled kernel.
"""

from __future__ import annotations

from jitops._core.jit.compile import rule
from jitops._core.rules.scalar import exp, log, log1p, sigmoid

SQUARED, LOGISTIC, POISSON, HINGE, SMOOTH_HINGE = range(5)

_TOLERANCE = 1e-13
_NEWTON_STEPS = 1000  # at worst one for each factor of e in q


@rule(inline=False)
def _logistic_share(margin: float, share: float, q: float) -> float:
    """``sigmoid(u)`` for the root of ``u + margin + q * (sigmoid(u) - share)``."""
    # Mirrored so that the root is at most 0. There the function is convex, and Newton's method
    # comes down on it without overshooting.
    mirrored = margin + q * (0.5 - share) < 0
    if mirrored:
        margin, share = -margin, 1 - share
    u = min(0.0, log(share) - log1p(-share) if 0 < share < 1 else -margin)
    for _ in range(_NEWTON_STEPS):
        s = sigmoid(u)
        move = (u + margin + q * (s - share)) / (1 + q * s * (1 - s))
        u = min(0.0, u - move)
        if not abs(move) > _TOLERANCE * (1 + abs(u)):
            break
    return sigmoid(-u if mirrored else u)


@rule(inline=False)
def _poisson_rate(z: float, rate: float, q: float) -> float:
    """``exp(u)`` for the root of ``u - z - q * (rate - exp(u))``."""
    if q == 0:
        return exp(z)
    # With s = u + log(q) it reads s + exp(s) = t: convex, and this start is right of the root.
    t = z + q * rate + log(q)
    s = log(t) if t > 1 else t
    for _ in range(_NEWTON_STEPS):
        move = (s + exp(s) - t) / (1 + exp(s))
        s -= move
        if not abs(move) > _TOLERANCE * (1 + abs(s)):
            break
    return exp(s - log(q))


@rule(inline=False)
def best_dual(loss: int, z: float, y: float, a: float, q: float) -> float:
    """The dual variable that is best while all the others stay."""
    if loss == SQUARED:
        return a + (y - z - a) / (1 + q)
    if loss == LOGISTIC:
        return y * _logistic_share(y * z, y * a, q)
    if loss == POISSON:
        return y - _poisson_rate(z, y - a, q)
    smoothing = 1.0 if loss == SMOOTH_HINGE else 0.0
    slack = 1 - y * z - smoothing * y * a
    if q + smoothing == 0:
        return y if slack > 0 else 0.0
    return y * min(1.0, max(0.0, y * a + slack / (q + smoothing)))


@rule
def _x_log_x(x: float) -> float:
    return x * log(x) if x > 0 else 0.0


@rule
def loss_and_gap(loss: int, z: float, y: float, a: float) -> tuple[float, float]:
    """An example's loss, and its part of the duality gap: ``L(z) + L*(-a) + a * z``, at least 0."""
    margin = y * z
    if loss == SQUARED:  # the general form of the gap would cancel
        return (z - y) * (z - y) / 2, (z - y + a) * (z - y + a) / 2
    if loss == LOGISTIC:
        value = max(0.0, -margin) + log1p(exp(-abs(margin)))
        conjugate = _x_log_x(y * a) + _x_log_x(1 - y * a)
    elif loss == POISSON:
        value, conjugate = exp(z) - margin, _x_log_x(y - a) - (y - a)
    elif loss == HINGE:
        value, conjugate = max(0.0, 1 - margin), -y * a
    else:
        slack = max(0.0, 1 - margin)
        value, conjugate = slack - 0.5 if slack >= 1 else slack * slack / 2, a * a / 2 - y * a
    gap = value + (conjugate + a * z)
    return value, 0.0 if gap < 0 else gap


@rule
def shrunk(v: float, threshold: float) -> float:
    """`v` moved towards 0 by `threshold`, but not past it."""
    return v - min(threshold, max(-threshold, v))
