"""``tf.keras.optimizers.schedules``. Each gives float32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitops import schedules
from jitops._core.arrays.dtypes import cast
from jitops._core.arrays.kinds import Array
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    Spec,
)
from jitops._core.checks import as_finite
from jitops.schedules.schedule import from_recipe

__all__ = [
    "CosineDecay",
    "CosineDecayRestarts",
    "ExponentialDecay",
    "InverseTimeDecay",
    "PiecewiseConstantDecay",
    "PolynomialDecay",
]


@op(step=Role.CONSTANT, narrow=None, results=lambda step: Spec(step.shape, np.float32))
def _rate(step: Array, recipe: tuple[Any, ...]) -> Array:
    return cast(from_recipe(*recipe)(step), np.float32)


class _Schedule:
    __slots__ = ("__dict__", "__weakref__", "_schedule")  # torch's LambdaLR would save the dict's
    _schedule: schedules.Schedule

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_schedule": self._schedule}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    def __call__(self, step: Any) -> Array:
        if type(step) is int:
            return np.float32(self._schedule(step))
        return _rate(step, self._schedule._recipe())


def _fraction_of(rate: float, alpha: float) -> float:
    return as_finite("initial_learning_rate", rate) * as_finite("alpha", alpha)


class PolynomialDecay(_Schedule):
    """`jitops.schedules.polynomial_decay`."""

    def __init__(
        self,
        initial_learning_rate: float,
        decay_steps: int,
        end_learning_rate: float = 0.0001,
        power: float = 1.0,
        cycle: bool = False,
        name: Any = None,
    ) -> None:
        self._schedule = schedules.polynomial_decay(
            initial_learning_rate, decay_steps, end_learning_rate, power, cycle
        )


class ExponentialDecay(_Schedule):
    """`jitops.schedules.exponential_decay`."""

    _make = staticmethod(schedules.exponential_decay)

    def __init__(
        self,
        initial_learning_rate: float,
        decay_steps: int,
        decay_rate: float,
        staircase: bool = False,
        name: Any = None,
    ) -> None:
        self._schedule = self._make(initial_learning_rate, decay_steps, decay_rate, staircase)


class InverseTimeDecay(ExponentialDecay):
    """`jitops.schedules.inverse_time_decay`."""

    _make = staticmethod(schedules.inverse_time_decay)


class PiecewiseConstantDecay(_Schedule):
    """`jitops.schedules.piecewise_constant`."""

    def __init__(
        self, boundaries: Sequence[int], values: Sequence[float], name: Any = None
    ) -> None:
        self._schedule = schedules.piecewise_constant(boundaries, values)


class CosineDecay(_Schedule):
    """`jitops.schedules.cosine_decay` to the fraction `alpha`, after an optional warm-up."""

    def __init__(
        self,
        initial_learning_rate: float,
        decay_steps: int,
        alpha: float = 0.0,
        name: Any = None,
        warmup_target: float | None = None,
        warmup_steps: int = 0,
    ) -> None:
        peak = initial_learning_rate if warmup_target is None else warmup_target
        self._schedule = schedules.cosine_decay(peak, decay_steps, _fraction_of(peak, alpha))
        if warmup_target is not None:
            self._schedule = schedules.warmup(self._schedule, warmup_steps, initial_learning_rate)


class CosineDecayRestarts(_Schedule):
    """`jitops.schedules.cosine_restarts` to the fraction `alpha`."""

    def __init__(
        self,
        initial_learning_rate: float,
        first_decay_steps: int,
        t_mul: float = 2.0,
        m_mul: float = 1.0,
        alpha: float = 0.0,
        name: Any = None,
    ) -> None:
        end = _fraction_of(initial_learning_rate, alpha)
        self._schedule = schedules.cosine_restarts(
            initial_learning_rate, first_decay_steps, end, t_mul, m_mul
        )
