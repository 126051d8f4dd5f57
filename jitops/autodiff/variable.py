"""`Variable`, and the switch that turns recording off."""

from __future__ import annotations

import contextlib
import operator
import threading
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, Traced, as_array, detach
from jitops._core.calls.boundary import Boundary, Role
from jitops.autodiff.operators import ArrayMethods
from jitops.autodiff.tape import Leaf, Source, backpropagate, is_float, reachable, unshared

recording: ContextVar[bool] = ContextVar("recording", default=True)
# True while the function given to `grad`, `vjp` or `jvp` runs.
transforming: ContextVar[bool] = ContextVar("transforming", default=False)
_accumulating = threading.Lock()


@contextlib.contextmanager
def setting(flag: ContextVar[bool], value: bool) -> Iterator[None]:
    token = flag.set(value)
    try:
        yield
    finally:
        flag.reset(token)


def no_grad() -> contextlib._GeneratorContextManager[None]:
    """Return a context manager, or decorator, inside which ops on Variables give plain arrays.

    It applies to the current thread. `grad` and `vjp` still work inside it.

    Examples
    --------
    >>> w = jo.Variable(np.ones(2))
    >>> with jo.no_grad():
    ...     w * 3
    array([3., 3.])
    """
    return setting(recording, False)


def plain(name: str, value: Any) -> Array:
    """`value` as a NumPy or CuPy array that no library is differentiating."""
    if value is None:
        raise TypeError(f"{name} must be an array, got None")
    with Boundary([(name, value)]) as boundary:
        return boundary.take(name, value, Role.CONSTANT | Role.KEEP_HALF)


def seed_for(
    name: str, given: Any, value: Array, boundary: Boundary, whose: str = "the result's"
) -> Array:
    """`given` as the gradient of `value`: on its device, of its shape and in its dtype."""
    seed = boundary.take(name, given, Role.KEEP_HALF)
    if seed.shape != value.shape:
        raise ValueError(f"{name} must have {whose} shape {value.shape}, got {seed.shape}")
    return seed if seed.dtype == value.dtype else seed.astype(value.dtype)


def _augmented(symbol: str, operation: Any) -> Any:
    def assign(self: Variable, other: Any) -> Any:
        if self._source and type(self._source[0]) is Leaf and not transforming.get():
            warnings.warn(
                f"p {symbol}= x makes a new value and leaves the Variable p unchanged: write "
                f"p.array {symbol}= x to change it, or p = p {symbol} x for a new value",
                stacklevel=2,
            )
        return operation(self, other)

    return assign


class Variable(ArrayMethods):
    """An array that records what is computed from it, so that `backward` can find its gradient.

    It works in jitops ops, Python's operators and the NumPy functions listed in the autodiff
    guide. Any other function raises `TypeError` rather than drop the gradient.

    Parameters
    ----------
    array : array
        Shared, not copied. A torch or JAX array is viewed as a NumPy or CuPy one. Integers and
        booleans get no gradient.

    Attributes
    ----------
    array : numpy.ndarray or cupy.ndarray
        The value. Update it between steps, not between a forward pass and its `backward`.

    Examples
    --------
    >>> w = jo.Variable(np.array([1.0, 2.0]))
    >>> np.sum(w * w).backward()
    >>> w.grad
    array([2., 4.])
    """

    __slots__ = ("__weakref__", "_source")
    _source: Source | None

    def __init__(self, array: Array) -> None:
        self.array = plain("array", array)
        self._source = (Leaf(), 0) if is_float(self.array) else None

    @property
    def grad(self) -> Array:
        """The sum of the gradients from every `backward` so far, or None. Assign None to reset it.

        Only a Variable made by the constructor has one.
        """
        return getattr(self._source and self._source[0], "grad", None)

    @grad.setter
    def grad(self, value: Array) -> None:
        if self._source and isinstance(self._source[0], Leaf):
            if value is not None:
                with Boundary([("the Variable", self), ("grad", value)]) as boundary:
                    value = seed_for("grad", detach(value), self.array, boundary)
            self._source[0].grad = value
        elif value is not None:
            raise TypeError("grad can be set only on a float Variable made by the constructor")

    def backward(self, grad: Array = None, *, retain_graph: bool = False) -> None:
        """Add the gradient of this value to the `grad` of each Variable it was computed from.

        Parameters
        ----------
        grad : array, optional
            The gradient with respect to this value. Needed unless it has one element.
        retain_graph : bool
            Keep the recorded arrays, for another `backward` through the same ops.
        """
        if self._source is None:
            raise TypeError(f"backward needs a Variable of floats, got dtype {self.dtype}")
        if grad is None and self.size != 1:
            raise ValueError(f"grad must be given for a result of shape {self.shape}")
        with Boundary([("the Variable", self), ("grad", grad)]) as boundary, no_grad():
            if grad is None:
                seed = np.ones_like(self.array)
            else:
                seed = seed_for("grad", detach(grad), self.array, boundary)
            calls, _ = reachable([self._source[0]])
            found = backpropagate([(self._source, seed)], calls, None, release=not retain_graph)
            gradients = unshared(found.values(), [seed])
            with _accumulating:
                for leaf, gradient in zip(found, gradients, strict=True):
                    assert isinstance(leaf, Leaf)
                    leaf.grad = gradient if leaf.grad is None else as_array(leaf.grad + gradient)

    def _is_watched(self) -> bool:
        return self._source is not None and recording.get()

    def __float__(self) -> float:
        if transforming.get() and recording.get():
            raise TypeError(
                "float() and the math module would drop the gradient of a Variable: use NumPy's "
                "functions, or .item() for the plain number"
            )
        number = float(self.array)
        if self._is_watched():
            warnings.warn(
                "converting a Variable to a number drops its gradient: use NumPy's functions to "
                "keep it, or .item() for the plain number",
                stacklevel=2,
            )
        return number

    __iadd__, __isub__ = _augmented("+", operator.add), _augmented("-", operator.sub)
    __imul__, __itruediv__ = _augmented("*", operator.mul), _augmented("/", operator.truediv)
    __ifloordiv__, __imod__ = _augmented("//", operator.floordiv), _augmented("%", operator.mod)
    __ipow__, __imatmul__ = _augmented("**", operator.pow), _augmented("@", operator.matmul)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.array!r})"


def traced(array: Array, source: Source | None) -> Variable:
    """A Variable for an array that is already plain, produced by `source`."""
    variable = Variable.__new__(Variable)
    variable.array, variable._source = array, source
    return variable


def source_of(x: Any) -> Source | None:
    return x._source if isinstance(x, Traced) else None  # type: ignore[attr-defined]
