"""Writing to indexed slots of an array, and reading from them."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, detach, is_recorded
from jitops._core.arrays.unwidened import is_half
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    Spec,
    broadcast,
)
from jitops._core.checks import as_axis, as_bool
from jitops._core.interrupts import uninterrupted
from jitops._core.jit.threads import GRAIN
from jitops.scatter import primitives
from jitops.scatter.kernels.accumulate import fold_in_place
from jitops.scatter.kernels.combine import ADD, ASSIGN, DIV, MAX, MIN, MUL, SUB, Combine
from jitops.scatter.slots import resolve
from jitops.scatter.values import as_element, as_values, rounded

_INDICES = Role.CONSTANT | Role.TUPLE | Role.NUMBER
_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)
_whole_fold = uninterrupted(fold_in_place)
_scatter_op = op(
    target=Role.INPLACE | Role.KEEP_HALF | Role.DIRECT,
    indices=_INDICES,
    updates=Role.NUMBER | Role.STORED | Role.DIRECT,
    results=lambda target: target,
)


def _scatter(
    combine: Combine,
    target: Array,
    indices: Any,
    updates: Any,
    axis: int,
    inplace: bool,
    mode: str,
    deterministic: bool,
) -> Array:
    dtype = target.dtype
    if combine is DIV and dtype.kind != "f":
        raise TypeError(f"target must hold floats to be divided, got dtype {dtype}")
    if combine is SUB and dtype.kind == "b":
        raise TypeError("target must hold integers or floats to be subtracted from, got dtype bool")
    slots = resolve("indices", indices, target.shape, axis, mode, target)
    slots.deterministic = as_bool("deterministic", deterministic)
    working = _SINGLE if dtype == _HALF else dtype
    modular = combine in (ADD, SUB, MUL)
    updates = as_values("updates", updates, target, slots.items_shape, working, modular)
    if as_bool("inplace", inplace):
        # A smaller write is one kernel's, which Ctrl-C cannot split.
        write = fold_in_place if slots.ids.size * slots.outer * slots.inner < GRAIN else _whole_fold
        write(target, updates, slots, combine)
        return target
    is_read = combine not in (ASSIGN, ADD, SUB) and is_recorded(target, updates)  # the result
    if dtype is working and not (is_read and is_half(detach(target))):
        return primitives.scatter(target, updates, slots=slots, combine=combine)
    result = primitives.scatter(target.astype(working), updates, slots=slots, combine=combine)
    return rounded(result, dtype)


@_scatter_op
def scatter_update(
    target: Array,
    indices: Any,
    updates: Any,
    *,
    axis: int = 0,
    inplace: bool = False,
    mode: str = "raise",
) -> Array:
    """Return `target` with ``target[indices] = updates``.

    Where an index repeats, the last update in C order wins, a whole row at a time, on both
    devices; only that one gets gradient. It waits for the GPU only with ``mode="raise"``.

    Parameters
    ----------
    target : array
        Booleans, integers or floats. The result has its shape and dtype.
    indices : int, integer array, or tuple of them
        Positions along `axis`. A tuple indexes neighbouring axes from `axis` on, and its members
        broadcast together, as in ``target[i, j]``.
    updates : array or number
        Broadcasts to the shape of `target` with the indexed axes replaced by the shape of
        `indices`. It is cast to the target's dtype; floats cannot go into integers.
    axis : int
    inplace : bool
        Change and return `target` itself, in time that depends on the updates alone. It may be a
        view, and may overlap the other arguments. Nothing may be being differentiated.
    mode : {"raise", "drop", "clip", "wrap"}
        What an index outside ``[0, n)`` does, a negative one included: raise `IndexError` before
        anything is written, skip its update, move to the nearest end, or count modulo ``n``.

    Examples
    --------
    >>> jo.scatter_update(np.zeros(2, int), [1, 1, 1], [5, 6, 7])
    array([0, 7])
    >>> jo.scatter_update(np.zeros((2, 3)), ([0, 1], [2, -1]), 9, mode="drop")
    array([[0., 0., 9.],
           [0., 0., 0.]])
    """
    return _scatter(ASSIGN, target, indices, updates, axis, inplace, mode, False)


@_scatter_op
def scatter_add(
    target: Array,
    indices: Any,
    updates: Any,
    *,
    axis: int = 0,
    inplace: bool = False,
    mode: str = "raise",
    deterministic: bool = False,
) -> Array:
    """Return `target` with each update added at its index, like ``np.add.at``.

    Integers wrap, and booleans are joined by "or". It waits for the GPU with ``mode="raise"``, and
    where CuPy's sort does.

    Parameters
    ----------
    target, indices, updates, axis, inplace, mode
        As for `scatter_update`.
    deterministic : bool
        Give the same bits on every run and thread count. On CUDA it sorts the indices, and adds
        float32 in float64, as the CPU always does.

    Examples
    --------
    >>> jo.scatter_add(np.ones(3), [0, 2, 0], [1.0, 2.0, 3.0])
    array([5., 1., 3.])
    """
    return _scatter(ADD, target, indices, updates, axis, inplace, mode, deterministic)


@_scatter_op
def scatter_sub(
    target: Array,
    indices: Any,
    updates: Any,
    *,
    axis: int = 0,
    inplace: bool = False,
    mode: str = "raise",
    deterministic: bool = False,
) -> Array:
    """Return `target` with each update subtracted at its index.

    The arguments are those of `scatter_add`. The target cannot be boolean.

    Examples
    --------
    >>> jo.scatter_sub(np.array([10, 10]), [0, 0], [1, 2])
    array([ 7, 10])
    """
    return _scatter(SUB, target, indices, updates, axis, inplace, mode, deterministic)


@_scatter_op
def scatter_mul(
    target: Array,
    indices: Any,
    updates: Any,
    *,
    axis: int = 0,
    inplace: bool = False,
    mode: str = "raise",
    deterministic: bool = False,
) -> Array:
    """Return `target` multiplied by each update at its index.

    The arguments are those of `scatter_add`. Booleans are joined by "and".

    Examples
    --------
    >>> jo.scatter_mul(np.ones(3), [0, 2, 0], [2.0, 3.0, 4.0])
    array([8., 1., 3.])
    """
    return _scatter(MUL, target, indices, updates, axis, inplace, mode, deterministic)


@_scatter_op
def scatter_div(
    target: Array,
    indices: Any,
    updates: Any,
    *,
    axis: int = 0,
    inplace: bool = False,
    mode: str = "raise",
    deterministic: bool = False,
) -> Array:
    """Return `target` divided by each update at its index.

    The arguments are those of `scatter_add`. The target must hold floats; dividing by 0 gives
    infinity or NaN.

    Examples
    --------
    >>> jo.scatter_div(np.ones(2), [0, 0], [2.0, 4.0])
    array([0.125, 1.   ])
    """
    return _scatter(DIV, target, indices, updates, axis, inplace, mode, deterministic)


@_scatter_op
def scatter_min(
    target: Array,
    indices: Any,
    updates: Any,
    *,
    axis: int = 0,
    inplace: bool = False,
    mode: str = "raise",
    deterministic: bool = False,
) -> Array:
    """Return `target` with each indexed element lowered to the smallest of its updates.

    The arguments are those of `scatter_add`. NaN spreads. Tied values, the target's among them,
    share the gradient equally.

    Examples
    --------
    >>> jo.scatter_min(np.array([5, 5]), [0, 0, 1], [3, 4, 9])
    array([3, 5])
    """
    return _scatter(MIN, target, indices, updates, axis, inplace, mode, deterministic)


@_scatter_op
def scatter_max(
    target: Array,
    indices: Any,
    updates: Any,
    *,
    axis: int = 0,
    inplace: bool = False,
    mode: str = "raise",
    deterministic: bool = False,
) -> Array:
    """Return `target` with each indexed element raised to the largest of its updates.

    The arguments are those of `scatter_add`. NaN spreads. Tied values, the target's among them,
    share the gradient equally.

    Examples
    --------
    >>> jo.scatter_max(np.array([5, 5]), [0, 0, 1], [3, 4, 9])
    array([5, 9])
    """
    return _scatter(MAX, target, indices, updates, axis, inplace, mode, deterministic)


def _gathered(x: Spec, indices: Any, axis: int) -> Spec:
    parts, axis = indices if type(indices) is tuple else (indices,), as_axis(axis, x.ndim)
    items = broadcast(*[getattr(part, "shape", ()) for part in parts])
    return Spec((*x.shape[:axis], *items, *x.shape[axis + len(parts) :]), x.dtype)


@op(x=Role.KEEP_HALF | Role.KEEP_ORDER | Role.DIRECT, indices=_INDICES, results=_gathered)
def gather(
    x: Array,
    indices: Any,
    *,
    axis: int = 0,
    mode: str = "raise",
    fill_value: float = 0,
    deterministic: bool = False,
) -> Array:
    """Return ``x[indices]`` along `axis`, as a new array.

    It waits for the GPU only with ``mode="raise"``.

    Parameters
    ----------
    x : array
    indices, axis, mode
        As for `scatter_update`.
    fill_value : number
        What an index out of range reads with ``mode="drop"``.
    deterministic : bool
        Applies to the gradient, which is a `scatter_add`.

    Returns
    -------
    array
        The shape of `x`, with the indexed axes replaced by the shape of `indices`.

    Examples
    --------
    >>> jo.gather(np.array([10, 20, 30]), [2, 0, -1], mode="drop", fill_value=-1)
    array([30, 10, -1])
    """
    slots = resolve("indices", indices, x.shape, axis, mode, x)
    slots.deterministic = as_bool("deterministic", deterministic)
    if type(fill_value) is not int or fill_value:
        fill_value = as_element("fill_value", fill_value, x.dtype)
    return primitives.gather(x, slots=slots, fill=fill_value)
