"""The schedules, and two ways to combine them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from jitops._core.checks import as_bool, as_finite, as_int, as_positive, as_real
from jitops.schedules import rules
from jitops.schedules.schedule import Formula, Joined, Schedule


def _start(initial: float, decay_steps: int) -> tuple[float, int]:
    return as_finite("initial", initial), as_int("decay_steps", decay_steps, minimum=1)


def _boundaries(
    boundaries: Sequence[int], name: str, pieces: Sequence[Any], minimum: int
) -> tuple[int, ...]:
    for label, value in (("boundaries", boundaries), (name, pieces)):
        if not hasattr(value, "__len__"):
            raise TypeError(f"{label} must be a sequence, got {value!r}")
    steps = tuple(as_int(f"boundaries[{i}]", b, minimum=minimum) for i, b in enumerate(boundaries))
    if any(a >= b for a, b in itertools.pairwise(steps)):
        raise ValueError(f"boundaries must increase, got {list(steps)}")
    if len(pieces) != len(steps) + 1:
        raise ValueError(
            f"{name} must hold one more item than boundaries, {len(steps) + 1}, got {len(pieces)}"
        )
    return steps


def _constant(value: float) -> Schedule:
    return Formula(rules.piecewise_constant, ((0,), (value, value)))


def _as_schedule(name: str, value: Schedule | float) -> Schedule:
    return value if isinstance(value, Schedule) else _constant(as_finite(name, value))


def polynomial_decay(
    initial: float, decay_steps: int, end: float = 0.0, power: float = 1.0, cycle: bool = False
) -> Schedule:
    r"""Fall from `initial` to `end` along a polynomial.

    .. math:: \text{end} + (\text{initial} - \text{end}) (1 - \min(s, T) / T)^\text{power}

    Parameters
    ----------
    initial, end : float
    decay_steps : int
        :math:`T`, at least 1.
    power : float
        At least 0.
    cycle : bool
        Stretch :math:`T` to the first multiple of `decay_steps` that is at least :math:`s`, as
        TensorFlow does. The value is `end` at each multiple, and then jumps part of the way back.

    Examples
    --------
    >>> rate = jo.schedules.polynomial_decay(1.0, 10, cycle=True)
    >>> rate(5)
    0.5
    >>> rate(np.array([0, 10, 11, 20, 21]))
    array([1.  , 0.  , 0.45, 0.  , 0.3 ])
    """
    options = as_finite("end", end), as_finite("power", power, 0), as_bool("cycle", cycle)
    return Formula(rules.polynomial_decay, (*_start(initial, decay_steps), *options))


def exponential_decay(
    initial: float, decay_steps: int, decay_rate: float, staircase: bool = False
) -> Schedule:
    r"""Multiply by `decay_rate` every `decay_steps`.

    .. math:: \text{initial} \cdot \text{decay\_rate}^{s / T}

    Parameters
    ----------
    initial : float
    decay_steps : int
        :math:`T`, at least 1.
    decay_rate : float
        At least 0.
    staircase : bool
        Round :math:`s / T` down.

    Examples
    --------
    >>> jo.schedules.exponential_decay(1.0, 10, 0.5, staircase=True)(25)
    0.25
    """
    options = as_finite("decay_rate", decay_rate, 0), as_bool("staircase", staircase)
    return Formula(rules.exponential_decay, (*_start(initial, decay_steps), *options))


def inverse_time_decay(
    initial: float, decay_steps: int, decay_rate: float, staircase: bool = False
) -> Schedule:
    r"""Fall in inverse proportion to the step.

    .. math:: \text{initial} / (1 + \text{decay\_rate} \cdot s / T)

    Parameters
    ----------
    initial, decay_steps, decay_rate, staircase
        As for `exponential_decay`.

    Examples
    --------
    >>> jo.schedules.inverse_time_decay(1.0, 10, 0.5)(60)
    0.25
    """
    options = as_finite("decay_rate", decay_rate, 0), as_bool("staircase", staircase)
    return Formula(rules.inverse_time_decay, (*_start(initial, decay_steps), *options))


def piecewise_constant(boundaries: Sequence[int], values: Sequence[float]) -> Schedule:
    """Hold ``values[i]`` up to and including step ``boundaries[i]``, as TensorFlow does.

    Parameters
    ----------
    boundaries : sequence of int
        Increasing steps.
    values : sequence of float
        One more than `boundaries`; the last holds for ever.

    Examples
    --------
    >>> rate = jo.schedules.piecewise_constant([100], [1.0, 0.1])
    >>> rate(100), rate(101)
    (1.0, 0.1)
    """
    steps = _boundaries(boundaries, "values", values, 0)
    levels = tuple(as_finite(f"values[{i}]", value) for i, value in enumerate(values))
    return Formula(rules.piecewise_constant, (steps, levels)) if steps else _constant(levels[0])


def cosine_decay(initial: float, decay_steps: int, end: float = 0.0) -> Schedule:
    r"""Fall from `initial` to `end` along half a cosine, and stay there.

    .. math:: \text{end} + (\text{initial} - \text{end}) (1 + \cos(\pi \min(s, T) / T)) / 2

    Parameters
    ----------
    initial, end : float
    decay_steps : int
        :math:`T`, at least 1.

    Examples
    --------
    >>> jo.schedules.cosine_decay(1.0, 10)(np.array([0, 5, 10, 11]))
    array([1. , 0.5, 0. , 0. ])
    """
    return Formula(rules.cosine_decay, (*_start(initial, decay_steps), as_finite("end", end)))


def cosine_restarts(
    initial: float,
    decay_steps: int,
    end: float = 0.0,
    period_factor: float = 2.0,
    peak_factor: float = 1.0,
) -> Schedule:
    """Repeat `cosine_decay`, starting again as each period ends (SGDR, Loshchilov and Hutter).

    Parameters
    ----------
    initial, end : float
    decay_steps : int
        The length of the first period.
    period_factor : float
        Each period is this many times as long as the last. Below 1 the periods have a finite sum,
        after which the value is `end`. Unless it is 1, a call takes time in the number of restarts.
    peak_factor : float
        Each peak is this many times as far above `end` as the last.

    Examples
    --------
    >>> jo.schedules.cosine_restarts(1.0, 10)(np.array([5, 10, 20, 30, 81910]))
    array([0.5, 1. , 0.5, 1. , 1. ])
    """
    factors = as_positive("period_factor", period_factor), as_finite("peak_factor", peak_factor, 0)
    return Formula(
        rules.cosine_restarts, (*_start(initial, decay_steps), as_finite("end", end), *factors)
    )


def one_cycle(
    peak: float,
    total_steps: int,
    *,
    warmup_fraction: float = 0.3,
    initial: float | None = None,
    end: float | None = None,
) -> Schedule:
    """Rise to `peak` and fall to `end`, each along half a cosine (Smith and Topin's 1cycle).

    Parameters
    ----------
    peak : float
    total_steps : int
        The step at which `end` is reached.
    warmup_fraction : float
        The share of `total_steps` spent rising, in [0, 1].
    initial : float, optional
        By default ``peak / 25``.
    end : float, optional
        By default ``initial / 1e4``.

    Examples
    --------
    >>> jo.schedules.one_cycle(1.0, 100, end=0.0)(np.array([0, 30, 65, 100]))
    array([0.04, 1.  , 0.5 , 0.  ])
    """
    peak, total_steps = as_finite("peak", peak), as_int("total_steps", total_steps, minimum=1)
    rising = as_real("warmup_fraction", warmup_fraction, 0, 1) * total_steps
    initial = peak / 25 if initial is None else as_finite("initial", initial)
    end = initial / 1e4 if end is None else as_finite("end", end)
    return Formula(rules.one_cycle, (peak, total_steps, rising, initial, end))


def warmup(schedule: Schedule | float, warmup_steps: int, initial: float = 0.0) -> Schedule:
    """Rise in a straight line to the first value of `schedule`, then follow it from its step 0.

    Parameters
    ----------
    schedule : Schedule or float
    warmup_steps : int
        At least 0.
    initial : float

    Examples
    --------
    >>> rate = jo.schedules.warmup(jo.schedules.polynomial_decay(1.0, 10), 4)
    >>> rate(np.array([0, 2, 4, 9]))
    array([0. , 0.5, 1. , 0.5])
    """
    rest, initial = _as_schedule("schedule", schedule), as_finite("initial", initial)
    steps = as_int("warmup_steps", warmup_steps, minimum=0)
    return Joined(Formula(rules.warmup, (rest(0), steps, initial)), steps, rest) if steps else rest


def join(schedules: Sequence[Schedule | float], boundaries: Sequence[int]) -> Schedule:
    """Follow each schedule in turn. ``schedules[i + 1]`` has its step 0 at ``boundaries[i]``.

    Parameters
    ----------
    schedules : sequence of Schedule or float
    boundaries : sequence of int
        Increasing steps above 0, one fewer than `schedules`.

    Examples
    --------
    >>> rate = jo.schedules.join([1.0, jo.schedules.polynomial_decay(0.5, 10)], [100])
    >>> rate(99), rate(100), rate(105)
    (1.0, 0.5, 0.25)
    """
    starts = (0, *_boundaries(boundaries, "schedules", schedules, 1))
    pieces = [_as_schedule(f"schedules[{i}]", each) for i, each in enumerate(schedules)]

    def halves(lo: int, hi: int) -> Schedule:
        if hi - lo == 1:
            return pieces[lo]
        middle = (lo + hi) // 2
        return Joined(halves(lo, middle), starts[middle] - starts[lo], halves(middle, hi))

    return halves(0, len(pieces))
