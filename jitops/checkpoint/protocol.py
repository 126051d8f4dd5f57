"""What ``state_dict`` and ``load_state_dict`` methods share.

A state is a possibly nested dict of arrays, numbers and generators. ``load_state_dict`` checks all
of it first, and raises `ValueError` with nothing changed. Its errors start with the entry's name.
"""

from __future__ import annotations

import copy
import numbers
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jitops._core import tree
from jitops._core.arrays.kinds import Array, device_of
from jitops._core.calls.boundary import Boundary, Role
from jitops._core.calls.transfer import moved, unshared_copy
from jitops._core.checks import refuse_where
from jitops.autodiff import stop_gradient

Pattern = tuple[int | None, ...] | None
"""A shape in which None stands for any length; None itself stands for any shape."""

_LISTED = 5  # names in one error message


def keeps_state(kind: type) -> bool:
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")


def has_state(value: Any) -> bool:
    return keeps_state(type(value))


def fits(shape: tuple[int, ...], pattern: Pattern) -> bool:
    return pattern is None or (
        len(shape) == len(pattern)
        and all(m in (None, n) for n, m in zip(shape, pattern, strict=True))
    )


def overwrite(name: str, target: Array, values: Array) -> None:
    """Copy the NumPy or CuPy array `values`, from any device, into `target`, of any kind."""
    target = stop_gradient(target)
    with Boundary([(name, target)]) as boundary:
        boundary.take_written(name, target)[...] = moved(values, device_of(target))
        boundary.give(None)


def require_writable(name: str, target: Array) -> None:
    target = stop_gradient(target)
    with Boundary([(name, target)]) as boundary:
        boundary.take_written(name, target)


def _listed(names: Collection[Any]) -> str:
    shown = ", ".join(map(repr, list(names)[:_LISTED]))
    return shown + (f" and {len(names) - _LISTED} more" if len(names) > _LISTED else "")


def require_keys(
    name: str, state: Any, required: Collection[str], optional: Collection[str] = ()
) -> None:
    if not isinstance(state, Mapping):
        raise ValueError(f"{name} must be a dict, got {type(state).__name__}")
    if missing := [key for key in required if key not in state]:
        raise ValueError(f"{name} has no entry for {_listed(missing)}")
    if extra := [key for key in state if key not in required and key not in optional]:
        raise ValueError(f"{name} has unexpected entries: {_listed(extra)}")


def checked_array(name: str, value: Any, shape: Pattern, dtype: Any) -> Array:
    """`value` as a NumPy or CuPy array that fits `shape`, and that an array of `dtype` can hold.

    It is already rounded if it has to be, so that writing it cannot fail.
    """
    if not hasattr(value, "shape"):
        raise ValueError(f"{name} must be an array, got {type(value).__name__}")
    try:
        with Boundary([(name, value)]) as boundary:
            array = boundary.take(name, value, Role.CONSTANT | Role.KEEP_HALF)
            if not fits(array.shape, shape):
                raise ValueError(f"{name} must have shape {shape}, got shape {array.shape}")
            return _rounded_for(name, array, np.dtype(dtype))
    except TypeError as error:
        raise ValueError(str(error)) from None


def _rounded_for(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    if np.can_cast(array.dtype, dtype):
        return array
    if dtype.kind != "f":
        raise ValueError(f"{name} must convert to {dtype}, got dtype {array.dtype}")
    with np.errstate(all="ignore"):
        rounded = array.astype(dtype)
    refuse_where(name, array, np.isinf(rounded) & np.isfinite(array), f"fit in {dtype}")
    return rounded


def checked_number(name: str, value: Any) -> Any:
    """`value`, a number or an array without axes, as a Python number."""
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, numbers.Real):
        raise ValueError(f"{name} must be a number, got {type(value).__name__}")
    return number


def checked_count(name: str, value: Any) -> int:
    count = checked_number(name, value)
    if type(count) is not int or count < 0:
        raise ValueError(f"{name} must be an integer of at least 0, got {count}")
    return count


def checked_stream(name: str, value: Any, like: np.random.Generator) -> Any:
    """The state of the generator `value`, fit to be assigned to the bit generator of `like`."""
    if not isinstance(value, np.random.Generator):
        raise ValueError(f"{name} must be a numpy.random.Generator, got {type(value).__name__}")
    expected, got = (type(rng.bit_generator).__name__ for rng in (like, value))
    if expected != got:
        raise ValueError(f"{name} must be a {expected} generator, got a {got} one")
    return value.bit_generator.state


def _copied(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, np.random.Generator) else unshared_copy(value)


def snapshot(state: Any) -> Any:
    """A copy of a state, or of any part of one, that later training does not change."""
    return tree.map_leaves(_copied, state)


def load_all(loads: list[tuple[str, Any, Any]]) -> None:
    """Give each ``(name, object, state)`` its state, or leave them all as they were."""
    # An object refuses a state only when it is given it, so those before it may need undoing.
    undo = []
    try:
        for position, (name, target, state) in enumerate(loads, 1):
            if position < len(loads):
                undo.append((target, snapshot(target.state_dict())))
            try:
                target.load_state_dict(state)
            except ValueError as error:
                raise ValueError(f"the state does not fit {name}: {error}") from None
    except BaseException:
        for target, state in reversed(undo):
            target.load_state_dict(state)
        raise
