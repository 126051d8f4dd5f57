"""The cheapest one-to-one pairing of rows and columns."""

from __future__ import annotations

import math
from typing import Any, NoReturn

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import Count, Spec
from jitops._core.calls.transfer import after_reading, is_set
from jitops._core.checks import as_bool, as_finite, refuse_where
from jitops.boxes.matching.solver import FAILED, PAIRS, STUCK, solve
from jitops.boxes.precision import rounds

_EXACT = 2.0**53  # from here on, float64 rounds integers


def _explain(cost: Array, rows: Array, forbidden: float, transposed: bool) -> NoReturn:
    if cost.dtype.kind == "f":
        refuse_where("cost", cost, np.isnan(cost), "not be NaN")
        refuse_where(
            "cost", cost, cost == -forbidden, f"be finite, or {forbidden} to forbid a pair"
        )
    else:
        inexact = abs(cost.astype(np.float64)) >= _EXACT
        refuse_where("cost", cost, inexact, "be under 2**53 in size if it holds integers")
    problem = int((rows[:, 0] <= STUCK).argmax())
    line, other = ("column", "row") if transposed else ("row", "column")
    raise ValueError(
        f"cost{f'[{problem}]' if cost.ndim == 3 else ''} must allow a {other} for each {line}, got "
        f"no feasible assignment: none is left for {line} {STUCK - int(rows[problem, 0])}"
    )


def _trimmed(rows: Array, columns: Array, outcome: Any) -> tuple[Array, Array]:
    return rows[: outcome[PAIRS]], columns[: outcome[PAIRS]]


def _pair_results(cost: Spec, max_cost: Any) -> tuple[Spec, Spec]:
    n, m = cost.shape[-2:]
    count = (n + m - abs(n - m)) // 2  # the lesser, with no comparison of symbols
    if max_cost is not None and cost.ndim == 2:
        count = Count("give cost a batch axis, which pads the results")
    return Spec((*cost.shape[:-2], count), np.int64), Spec((*cost.shape[:-2], count), np.int64)


@op(cost=Role.CONSTANT, prepare=rounds("max_cost", like="cost"), results=_pair_results)
def linear_assignment(
    cost: Array, *, maximize: bool = False, max_cost: float | None = None
) -> tuple[Array, Array]:
    """Pair rows with columns, one to one, at the lowest total cost.

    The solution is exact, computed in float64 on the device of `cost`, and the same on both
    devices. Waits for the GPU, to learn whether there is one.

    Parameters
    ----------
    cost : array, shape (N, M) or (B, N, M)
        An infinite cost forbids a pair.
    maximize : bool
        Seek the highest total instead. Then it is ``-inf`` that forbids.
    max_cost : float, optional
        Let rows and columns stay unmatched, as a tracker needs: minimize the sum of
        ``cost - max_cost`` over the pairs. No pair then costs more than this.

    Returns
    -------
    rows, columns : arrays of int64
        The pairs, by rising row: ``min(N, M)`` of them, or with `max_cost` at most so many. For a
        batch the shape is (B, min(N, M)), padded with -1.

    Raises
    ------
    ValueError
        For a NaN, or if the forbidden pairs leave no full assignment. It says where.

    Examples
    --------
    >>> cost = [[4, 1, 3], [2, 0, 5], [3, 2, 2]]
    >>> jo.linear_assignment(cost)
    (array([0, 1, 2]), array([1, 0, 2]))
    >>> jo.linear_assignment(cost, max_cost=1.5)
    (array([1]), array([1]))
    """
    if cost.ndim not in (2, 3):
        raise ValueError(f"cost must have shape (N, M) or (B, N, M), got shape {cost.shape}")
    if as_bool("maximize", maximize) and max_cost is not None:
        raise ValueError(f"max_cost must be None with maximize=True, got {max_cost!r}")
    sign, give_up = -1.0 if maximize else 1.0, math.inf
    if max_cost is not None:
        give_up = as_finite("max_cost", max_cost)
        if cost.dtype == np.float32 and abs(give_up) < 3e38:
            give_up = float(np.float32(give_up))
    xp, (n, m) = array_module(cost), cost.shape[-2:]
    rows, columns = (xp.empty((*cost.shape[:-2], min(n, m)), np.int64) for _ in range(2))
    if not cost.size:
        return rows, columns
    costs = cost if cost.ndim == 3 else cost[None]
    costs = dense(costs.transpose((0, 2, 1)) if n > m else costs, np.float64)
    outcome = xp.zeros(2, np.int64)
    out = rows.reshape(len(costs), -1), columns.reshape(len(costs), -1), outcome
    solve(costs, (sign, give_up, math.inf if cost.dtype.kind == "f" else _EXACT, n > m), out)
    if is_set(outcome[FAILED : FAILED + 1]):
        _explain(cost, out[0], sign * math.inf, n > m)
    if max_cost is None or cost.ndim == 3:
        return rows, columns
    return after_reading(outcome, _trimmed, rows, columns)
