"""Writing rows of nested lists, tuples and dicts of arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, kind_of
from jitops._core.arrays.layout import may_overlap
from jitops._core.calls.boundary import Boundary
from jitops._core.interrupts import uninterrupted
from jitops._core.tree import map_leaves, matched, named_leaves
from jitops._core.untraced import eagerly
from jitops.scatter import scatter_update
from jitops.scatter.values import as_values
from jitops.state.base import ARRAYS, AS_STORED, VALUES, as_rows, take


@uninterrupted
def _assign(tree: Any, values: Any, rows: Any) -> None:
    named, given = named_leaves(tree, "tree"), matched(tree, values, "values")
    with Boundary([*named, *given, ("rows", rows)]) as boundary:
        targets = [boundary.take_written(name, x, AS_STORED) for name, x in named]
        if boundary.differentiated:
            raise TypeError(
                f"{boundary.differentiated} cannot be changed in place while it is being "
                "differentiated: use jitops.stop_gradient"
            )
        checked: dict[int, Array] = {}  # by the number of rows
        writes = []
        for (name, _), target, (label, value) in zip(named, targets, given, strict=True):
            if target is None or (rows is not None and not target.ndim):
                got = "None" if target is None else "shape ()"
                raise TypeError(f"{name} must be an array with rows, got {got}")
            index, shape = None, target.shape
            if rows is not None:
                if len(target) not in checked:
                    checked[len(target)] = as_rows(boundary, rows, len(target), target)
                index = checked[len(target)]
                shape = index.shape + shape[1:]
            value = as_values(
                label, take(boundary, label, value, VALUES), target, shape, target.dtype
            )
            # An earlier write must not change what a later one reads, as when two leaves swap.
            if any(may_overlap(value, other) for other in targets):
                value = value.copy()
            writes.append((target, index, value))
        for target, index, value in writes:
            if index is None or value.ndim < target.ndim:  # then no repeated row differs
                target[... if index is None else index] = value
            else:
                scatter_update(target, index, value, inplace=True, mode="drop")
        boundary.give(None)


def assign_rows(tree: Any, values: Any, rows: Any = None) -> None:
    """Set ``leaf[rows] = value`` in place, for each array in `tree`.

    Everything is checked before anything is written. It waits for the GPU to check `rows`.

    Parameters
    ----------
    tree : array, or nested lists, tuples and dicts of arrays
    values : nested like `tree`
        Each broadcasts to the selected rows of its array. No gradient flows from them.
    rows : int, integer array or boolean mask, optional
        By default all. Of repeated rows the last wins.

    Examples
    --------
    >>> state = {"position": np.zeros((3, 2)), "steps": np.array([4, 5, 6])}
    >>> jo.state.assign_rows(state, {"position": [1.0, 2.0], "steps": [0, 1]}, rows=[2, 0])
    >>> state["steps"]
    array([1, 5, 0])
    """
    eagerly(_assign, tree, values, rows)


def reset_rows(tree: Any, rows: Any = None) -> None:
    """Zero the given rows of each array in `tree`, in place. See `assign_rows`.

    Examples
    --------
    >>> hidden, cell = np.ones((2, 2)), np.ones(2)
    >>> jo.state.reset_rows((hidden, cell), np.array([False, True]))
    >>> cell
    array([1., 0.])
    """
    assign_rows(tree, map_leaves(lambda _: 0, tree), rows)


def require_finite(name: str, x: Array) -> None:
    if x.dtype.kind == "f" and np.count_nonzero(finite := np.isfinite(x)) < x.size:
        position = tuple(map(int, np.unravel_index(int(finite.argmin()), x.shape)))
        where = f"[{', '.join(map(str, position))}]" if position else ""
        raise ValueError(f"{name}{where} must be finite, got {float(x[position])}")


def _check_leaf(name: str, leaf: Any) -> None:
    with Boundary([(name, leaf)]) as boundary:
        if kind_of(leaf) is not None or not isinstance(leaf, int):
            require_finite(name, take(boundary, name, leaf, ARRAYS))


def check_finite(x: Any, name: str) -> Any:
    """Return `x`, or raise `ValueError` at its first NaN or infinity. It waits for the GPU.

    Parameters
    ----------
    x : array, or nested lists, tuples and dicts of arrays
    name : str
        What the message calls it.

    Examples
    --------
    >>> jo.state.check_finite({"reward": np.array([0.0, np.nan])}, "step")
    Traceback (most recent call last):
    ValueError: step['reward'][1] must be finite, got nan
    """
    for path, leaf in named_leaves(x, name):
        eagerly(_check_leaf, path, leaf)
    return x
