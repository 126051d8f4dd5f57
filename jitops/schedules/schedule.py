"""What the schedule functions return."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import FrozenInstanceError
from typing import Any

import numpy as np

from jitops._core.arrays.dtypes import cast, float_dtype
from jitops._core.arrays.kinds import Array, as_array
from jitops._core.calls.boundary import Role, is_plain
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    FLOATS,
)
from jitops._core.loops.elementwise import map_rule
from jitops._core.tracers import is_compiling
from jitops.schedules import rules

_COST = 20  # a power or a cosine, in simple operations


class Schedule(abc.ABC):
    """A value for every step. Schedules are immutable, hashable and picklable."""

    def __call__(self, step: Any) -> Any:
        """Return a float for a number, or an array on the device of an array of steps.

        Integer arrays give float64. A negative step counts as 0. It never waits for the GPU.
        """
        if type(step) is int:
            return self._at(step)
        if isinstance(step, float | np.floating | np.integer):
            return self._at(int(step) if isinstance(step, np.integer) else float(step))
        if not is_compiling() and is_plain(step):  # no tracer needs the recipe
            return self._values(step)
        return _evaluate(step, self._recipe())

    def _values(self, step: Array) -> Array:
        if step.dtype.kind == "b":
            raise TypeError("step must hold integers or floats, got dtype bool")
        if step.dtype == np.uint64:
            step = as_array(np.minimum(step, 2**63 - 1))
        wide = cast(step, np.float64 if step.dtype.kind == "f" else np.int64)
        return cast(self._over(wide), float_dtype(step.dtype))

    @abc.abstractmethod
    def _at(self, step: float) -> float: ...

    @abc.abstractmethod
    def _recipe(self) -> tuple[Any, ...]:
        """The schedule as names and numbers, which a traced graph can hold."""

    @abc.abstractmethod
    def _over(self, steps: Array) -> Array:
        """float64 values for int64 or float64 `steps`."""


def from_recipe(name: str, *parts: Any) -> Schedule:
    if name == "join":
        return Joined(from_recipe(*parts[0]), parts[1], from_recipe(*parts[2]))
    return Formula(getattr(rules, name), parts)


@op(step=Role.CONSTANT, cpu_plans=False, results=FLOATS, stacks=("step",))
def _evaluate(step: Array, recipe: tuple[Any, ...]) -> Array:
    return from_recipe(*recipe)._values(step)


class _Frozen(Schedule):
    """A schedule that is its slots."""

    __slots__: tuple[str, ...] = ()
    # torch's LambdaLR saves a callable's `__dict__` as its state, and loads into that.
    __dict__ = property(lambda self: {})

    def __init__(self, *values: Any) -> None:
        self.__setstate__(dict(zip(self.__slots__, values, strict=True)))

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            object.__setattr__(self, name, value)

    def __setattr__(self, name: str, value: Any = None) -> None:
        raise FrozenInstanceError(f"a schedule cannot be changed, got a new {name}")

    __delattr__ = __setattr__

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and other.__getstate__() == self.__getstate__()

    def __hash__(self) -> int:
        return hash(tuple(self.__getstate__().values()))


class Formula(_Frozen):
    """A rule from `jitops.rules` and its arguments after the step."""

    __slots__ = ("rule", "arguments")  # noqa: RUF023
    rule: Callable[..., float]
    arguments: tuple[Any, ...]

    def _at(self, step: float) -> float:
        try:
            return self.rule(step, *self.arguments)
        except OverflowError:  # Python raises where a kernel gives infinity
            return float(self._over(np.array(float(step))))

    def _recipe(self) -> tuple[Any, ...]:
        return self.rule.__name__, *self.arguments

    def _over(self, steps: Array) -> Array:
        return map_rule(self.rule, steps.shape, np.float64, steps, *self.arguments, cost=_COST)

    def __repr__(self) -> str:
        code = self.rule.__code__
        named = zip(code.co_varnames[1 : code.co_argcount], self.arguments, strict=True)
        return f"{self.rule.__name__}({', '.join(f'{name}={value}' for name, value in named)})"


class Joined(_Frozen):
    """`first` until `boundary`, then `rest`, counted from there."""

    __slots__ = ("first", "boundary", "rest")  # noqa: RUF023
    first: Schedule
    boundary: int
    rest: Schedule

    def _at(self, step: float) -> float:
        return self.first._at(step) if step < self.boundary else self.rest._at(step - self.boundary)

    def _recipe(self) -> tuple[Any, ...]:
        return "join", self.first._recipe(), self.boundary, self.rest._recipe()

    def _over(self, steps: Array) -> Array:
        later = self.rest._over(as_array(np.maximum(steps, self.boundary) - self.boundary))
        return np.where(steps < self.boundary, self.first._over(steps), later)

    def __repr__(self) -> str:
        return f"Joined(first={self.first}, boundary={self.boundary}, rest={self.rest})"
