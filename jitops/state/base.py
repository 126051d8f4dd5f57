"""What the buffers share: a device, the crossing of arguments, and checkpoints."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from jitops._core import devices
from jitops._core.arrays.allocation import require_memory
from jitops._core.arrays.kinds import PLAIN_DTYPES, Array, array_module, device_of
from jitops._core.calls.boundary import Boundary, Role
from jitops._core.calls.indices import require_in_range
from jitops._core.calls.transfer import moved
from jitops._core.checks import as_int, require_integers
from jitops._core.interrupts import uninterrupted
from jitops.checkpoint import protocol

# Plain ints: testing an enum member costs several times as much.
CONSTANT, AS_STORED = int(Role.CONSTANT), int(Role.KEEP_HALF)
ARRAYS = int(Role.CONSTANT | Role.KEEP_HALF)
STORED = int(ARRAYS | Role.STORED)  # for `as_values`
VALUES = int(STORED | Role.NUMBER)


def as_shape(name: str, shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, tuple | list):
        return (as_int(name, shape, minimum=0),)
    return tuple(as_int(f"{name}[{k}]", n, minimum=0) for k, n in enumerate(shape))


def as_dtype(dtype: Any, *, floats_only: bool = False) -> np.dtype[Any]:
    chosen = np.dtype(dtype)
    if floats_only and chosen not in (np.float32, np.float64):
        raise TypeError(f"dtype must be float32 or float64, got {chosen}")
    if chosen not in PLAIN_DTYPES and chosen != np.float16:
        raise TypeError(f"dtype must be bool, an integer or a float, got {chosen}")
    return chosen


def take(boundary: Boundary, name: str, value: Any, role: int = CONSTANT) -> Array:
    """An argument that cannot be left out."""
    if value is None:
        raise TypeError(f"{name} must be an array, got None")
    return boundary.take(name, value, role)


def as_indices(name: str, indices: Array, n: int) -> Array:
    """Integers in ``[0, n)``, as a new array of int64."""
    require_integers(name, indices)
    require_in_range(name, indices, n)
    return indices.astype(np.int64)


def as_rows(boundary: Boundary, rows: Any, n: int, like: Array) -> Array:
    """None (all), a row, a list of rows or a mask, as valid int64 indices."""
    if rows is None:
        return array_module(like).arange(n)
    rows = take(boundary, "rows", rows)
    if rows.ndim > 1:
        raise ValueError(f"rows must have at most one dimension, got shape {rows.shape}")
    if rows.dtype.kind != "b":
        return as_indices("rows", rows, n)
    if rows.shape != (n,):
        raise ValueError(f"rows must have shape {(n,)} if it is a mask, got shape {rows.shape}")
    return rows.nonzero()[0]


def require_distinct(rows: Array) -> None:
    if rows.size > 1:
        ordered = np.sort(rows)
        repeated = ordered[1:] == ordered[:-1]
        if np.count_nonzero(repeated):
            raise ValueError(f"rows must not repeat, got {int(ordered[repeated.argmax()])} twice")


def require_shape(name: str, x: Array, shape: tuple[int, ...]) -> None:
    if x.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got shape {x.shape}")


def require_between(name: str, x: Array, low: int, high: int) -> None:
    if x.size and not low <= int(x.min()) <= int(x.max()) <= high:
        raise ValueError(
            f"{name} must be in [{low}, {high}], got values from {int(x.min())} to {int(x.max())}"
        )


class Buffer:
    """A base for classes whose state is named arrays on one device."""

    def __init__(self, device: str) -> None:
        self._anchor = moved(np.zeros(1), devices.parse_device(device))
        self._state: dict[str, Any] = {}
        self._ranges: dict[str, tuple[int, int]] = {}  # that loaded integers must keep to

    @property
    def device(self) -> str:
        """Where the state is, and where arrays given to it must be: "cpu" or "cuda:N"."""
        return devices.device_name(device_of(self._anchor))

    def _allocate(
        self, name: str, shape: tuple[int, ...], dtype: Any, fill: int = 0, most: int | None = None
    ) -> Array:
        """Add an array to the state. With `most`, its values stay from `fill` up to that."""
        require_memory(name, shape, dtype, self._anchor)
        with self._crossing():
            self._state[name] = array_module(self._anchor).full(shape, fill, dtype)
        if most is not None:
            self._ranges[name] = fill, most
        return self._state[name]

    def _crossing(self, *pairs: tuple[str, Any], **arguments: Any) -> Boundary:
        """Enter this to work on the buffer's device, with results in the kind of `arguments`."""
        return Boundary([(f"the {type(self).__name__}", self._anchor), *pairs, *arguments.items()])

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the whole state, as NumPy or CuPy arrays by name."""
        return protocol.snapshot(self._state)

    @uninterrupted
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy in the `state_dict` of a buffer of the same sizes, from any device.

        Raises `ValueError`, with nothing changed, if a key, a shape or a dtype differs.
        """
        protocol.require_keys("state", state, self._state)
        with self._crossing():
            loaded = {name: self._checked(name, state[name]) for name in self._state}
            for name, value in loaded.items():
                own = self._state[name]
                if not isinstance(own, np.random.Generator):
                    own[...] = value
                elif type(own.bit_generator) is type(value.bit_generator):
                    own.bit_generator.state = value.bit_generator.state  # it may be the caller's
                else:
                    self._state[name] = copy.deepcopy(value)

    def _checked(self, key: str, value: Any) -> Any:
        name, own = f"state[{key!r}]", self._state[key]
        if isinstance(own, np.random.Generator):
            if not isinstance(value, np.random.Generator):
                raise ValueError(f"{name} must be a Generator, got {type(value).__name__}")
            return value
        value = protocol.checked_array(name, value, own.shape, np.float64)
        if value.dtype != own.dtype:
            raise ValueError(f"{name} must have dtype {own.dtype}, got {value.dtype}")
        value = moved(value, device_of(own))
        if key in self._ranges:
            require_between(name, value, *self._ranges[key])
        return value
