"""Each schedule's formula, as a function of one step. A negative step counts as 0.

Integer steps stay integers until the position within a cycle is known, so every boundary is exact.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitops._core.jit.compile import rule

__all__ = [
    "cosine_decay",
    "cosine_restarts",
    "exponential_decay",
    "inverse_time_decay",
    "one_cycle",
    "piecewise_constant",
    "polynomial_decay",
    "warmup",
]


@rule
def polynomial_decay(
    step: float,
    initial: float,
    decay_steps: int,
    end: float = 0.0,
    power: float = 1.0,
    cycle: bool = False,
) -> float:
    """The value of `jitops.schedules.polynomial_decay` at `step`."""
    if step <= 0:
        return initial
    if cycle:
        left = -step % decay_steps
        remaining = left / (float(step) + left)
    else:
        remaining = (decay_steps - step) / decay_steps if step < decay_steps else 0.0
    weight = remaining if power == 1 else remaining**power
    return initial * weight + end * (1 - weight)


@rule
def _periods(step: float, decay_steps: int, staircase: bool) -> float:
    if step <= 0:
        return 0.0
    return float(step // decay_steps) if staircase else step / decay_steps


@rule
def exponential_decay(
    step: float, initial: float, decay_steps: int, decay_rate: float, staircase: bool = False
) -> float:
    """The value of `jitops.schedules.exponential_decay` at `step`."""
    return initial * decay_rate ** _periods(step, decay_steps, staircase)


@rule
def inverse_time_decay(
    step: float, initial: float, decay_steps: int, decay_rate: float, staircase: bool = False
) -> float:
    """The value of `jitops.schedules.inverse_time_decay` at `step`."""
    return initial / (1 + decay_rate * _periods(step, decay_steps, staircase))


@rule
def piecewise_constant(step: float, boundaries: Sequence[int], values: Sequence[float]) -> float:
    """The value of `jitops.schedules.piecewise_constant` at `step`, given two tuples or arrays."""
    piece = 0
    for boundary in boundaries:
        if step > boundary:
            piece += 1
    return values[piece]


@rule
def _half_cosine(start: float, end: float, fraction: float) -> float:
    weight = 0.5 + 0.5 * math.cos(math.pi * fraction)
    return start * weight + end * (1 - weight)


@rule
def cosine_decay(step: float, initial: float, decay_steps: int, end: float = 0.0) -> float:
    """The value of `jitops.schedules.cosine_decay` at `step`."""
    if step >= decay_steps:
        return end
    return initial if step <= 0 else _half_cosine(initial, end, step / decay_steps)


@rule
def cosine_restarts(
    step: float,
    initial: float,
    decay_steps: int,
    end: float = 0.0,
    period_factor: float = 2.0,
    peak_factor: float = 1.0,
) -> float:
    """The value of `jitops.schedules.cosine_restarts` at `step`."""
    if step <= 0:
        return initial
    if period_factor == 1:
        restarts, fraction = float(step // decay_steps), step % decay_steps / decay_steps
    else:
        # Walked period by period, which is exact up to 2**53: a logarithm misplaces some restarts.
        restarts, period, position = 0.0, 1.0 * decay_steps, 1.0 * step
        if period_factor < 1 and position >= period / (1 - period_factor):
            return end  # the periods have a finite sum
        while position >= period > 1e-300:
            position -= period
            period *= period_factor
            restarts += 1.0
        fraction = position / period
    height = peak_factor**restarts
    return _half_cosine(initial * height + end * (1 - height), end, fraction)


@rule
def one_cycle(
    step: float, peak: float, total_steps: int, warmup_steps: float, initial: float, end: float
) -> float:
    """The value of `jitops.schedules.one_cycle` at `step`."""
    if step >= total_steps:
        return end
    if step >= warmup_steps:
        return _half_cosine(peak, end, (step - warmup_steps) / (total_steps - warmup_steps))
    if step <= 0:
        return initial if warmup_steps > 0 else peak
    return _half_cosine(initial, peak, step / warmup_steps)


@rule
def warmup(step: float, target: float, warmup_steps: int, initial: float = 0.0) -> float:
    """A straight line from `initial` to `target` over `warmup_steps`, then `target`."""
    return polynomial_decay(step, initial, warmup_steps, target, 1.0, False)
