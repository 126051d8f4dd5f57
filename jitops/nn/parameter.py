"""`Parameter`: a Variable that a module owns and an optimizer changes."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitops._core.arrays.allocation import require_memory
from jitops._core.arrays.kinds import Array, device_of
from jitops._core.arrays.randomness import generator
from jitops._core.calls.transfer import duplicate, moved
from jitops._core.checks import as_int, as_real
from jitops._core.devices import CPU, device_name
from jitops.autodiff.tape import Leaf
from jitops.autodiff.variable import Variable, plain
from jitops.checkpoint.protocol import Pattern, fits, overwrite

Initializer = Callable[[np.random.Generator, tuple[int, ...]], Array]


def branch(rng: Any) -> np.random.Generator:
    """A generator of its own, seeded by a draw from `rng`."""
    return np.random.default_rng(generator(rng).integers(2**63, size=2))


def fan_in_uniform(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """torch's default for a weight: uniform within ``1 / sqrt(fan in)``."""
    bound = max(1, math.prod(shape[1:])) ** -0.5
    return rng.uniform(-bound, bound, shape)


def _as_shape(shape: Any, *, unknown: bool) -> tuple[Any, ...]:
    lengths = shape if isinstance(shape, tuple | list) else [shape]
    return tuple(None if n is None and unknown else as_int("shape", n, minimum=0) for n in lengths)


class Parameter(Variable):
    """A Variable that registers itself with the module whose attribute it becomes.

    Give it either an `array` or an `initializer`. With an initializer it stays uninitialised until
    its whole shape is known, and using it before then raises `ValueError`.

    Parameters
    ----------
    array : array of floats, optional
        Shared, not copied, unless `dtype` converts it.
    shape : int or tuple of int or None, optional
        As much of the shape as is known, with None for an unknown length.
    initializer : float or callable, optional
        A constant, or ``initializer(rng, shape)``, which returns an array of that shape.
    dtype : dtype, optional
        By default that of `array`, or float32.
    rng : int or numpy.random.Generator, optional
        Seeds `initializer`. The values depend neither on the device nor on when they are drawn.

    Examples
    --------
    >>> w = jo.nn.Parameter(shape=(2, None), initializer=0.5)
    >>> w.initialized
    False
    >>> w.initialize((2, 1))
    >>> w.array
    array([[0.5],
           [0.5]], dtype=float32)
    """

    __slots__ = ("_device", "_dtype", "_initializer", "_pattern", "_rng")

    def __init__(
        self,
        array: Array = None,
        *,
        shape: int | Sequence[int | None] | None = None,
        initializer: float | Initializer | None = None,
        dtype: Any = None,
        rng: Any = None,
    ) -> None:
        if (array is None) == (initializer is None) or not (array is None or shape is None):
            raise TypeError("a Parameter needs either an array, or an initializer and any shape")
        if array is not None:
            array = plain("array", array)
        self._dtype = np.dtype(getattr(array, "dtype", np.float32) if dtype is None else dtype)
        if self._dtype not in (np.float16, np.float32, np.float64):
            raise TypeError(f"dtype must be float16, float32 or float64, got {self._dtype}")
        if initializer is not None and not callable(initializer):
            initializer = as_real("initializer", initializer)
        self._initializer = initializer
        self._rng = branch(rng) if callable(initializer) else None
        self._pattern: Pattern = None if shape is None else _as_shape(shape, unknown=True)
        self._device: int | None = None  # None until it is given or moved to a device
        self._source = (Leaf(), 0)
        if array is not None:
            self.array = array if array.dtype == self._dtype else duplicate(array, self._dtype)
            self._device = None if device_of(array) == CPU else device_of(array)
        elif self._pattern is not None and None not in self._pattern:
            self.initialize(_as_shape(shape, unknown=False))

    def __getattr__(self, name: str) -> Any:
        if name == "array":  # the slot is empty
            raise ValueError(
                "the Parameter is not initialized: call its module on some input, or call "
                "initialize(shape)"
            )
        raise AttributeError(f"'Parameter' object has no attribute {name!r}")

    @property
    def initialized(self) -> bool:
        """Whether it has an array."""
        try:
            object.__getattribute__(self, "array")
        except AttributeError:
            return False
        return True

    @property
    def device(self) -> str:
        """Where its array is, or will appear: ``"cpu"`` or ``"cuda:N"``."""
        return device_name(self._place)

    @property
    def _place(self) -> int:
        if self.initialized:
            return device_of(self.array)
        return CPU if self._device is None else self._device

    @property
    def _layout(self) -> tuple[Pattern, np.dtype[Any]]:
        """The shape, as far as it is known, and the dtype."""
        return (self.shape, self.dtype) if self.initialized else (self._pattern, self._dtype)

    def initialize(self, shape: int | Sequence[int]) -> None:
        """Draw its values, if it has none yet. `shape` must agree with what is known of it."""
        full = _as_shape(shape, unknown=False)
        if not fits(full, self._layout[0]):
            raise ValueError(f"shape must be {self._layout[0]}, got {full}")
        if not self.initialized:
            self._assign(self._draw(full))

    def _draw(self, shape: tuple[int, ...]) -> Array:
        require_memory("the Parameter", shape, self._dtype, None)
        if not callable(self._initializer):
            return np.full(shape, self._initializer, self._dtype)
        assert self._rng is not None
        values = plain("the initializer's result", self._initializer(self._rng, shape))
        if values.shape != shape:
            raise ValueError(f"initializer must return shape {shape}, got shape {values.shape}")
        return values

    def _reset(self) -> None:
        if self.initialized and self._initializer is not None:
            self._assign(self._draw(self.shape))

    @property
    def _is_lazy(self) -> bool:
        """Whether it was made without its shape, and so may be uninitialised."""
        return self._initializer is not None and (self._pattern is None or None in self._pattern)

    def _assign(self, values: Array) -> None:
        """Take `values` from any device, into the same array if it has one. None uninitialises."""
        if values is None:
            if self.initialized:
                self._device = self._device if self._place == CPU else self._place
                self.grad = None
                del self.array
        elif self.initialized:
            overwrite("the Parameter", self.array, values)
        else:
            self.array = moved(duplicate(values, self._dtype), self._place)

    def _move(self, device: int) -> None:
        if self.initialized:
            grad = None if self.grad is None else moved(self.grad, device)
            self.array = moved(self.array, device)
            self._source[0].grad = grad  # type: ignore[index, union-attr]
        self._device = device

    # A copy, like a pickle, is a new leaf with no gradient.
    def __getstate__(self) -> dict[str, Any]:
        names = Parameter.__slots__ + ("array",) * self.initialized
        return {**getattr(self, "__dict__", {}), **{name: getattr(self, name) for name in names}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)
        self._source = (Leaf(), 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        state = self.__getstate__()
        array = {"array": duplicate(state.pop("array"))} if self.initialized else {}
        twin = object.__new__(type(self))
        twin.__setstate__({**copy.deepcopy(state, memo), **array})
        return twin

    def __repr__(self) -> str:
        return super().__repr__() if self.initialized else f"Parameter(shape={self._pattern})"
