"""The best-scoring ids of a table that keeps changing."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.checks import as_int
from jitops._core.interrupts import uninterrupted
from jitops.scatter import scatter_update
from jitops.scatter.values import as_values
from jitops.state.base import VALUES, Buffer, as_dtype, as_indices, take

SHORTLIST = 256  # the fewest ids worth keeping from a search of the whole table


class TopN(Buffer):
    """A score for any of the ids ``0 .. size - 1``, from which the best are read quickly.

    `best` looks through a shortlist and the ids inserted since, and searches the whole table only
    when too few of those are left. Every method waits for the GPU.

    Parameters
    ----------
    size : int
    dtype : float32 or float64
        Of the scores.
    device : str

    Examples
    --------
    >>> top = jo.state.TopN(10)
    >>> top.insert([3, 5, 7], [0.5, 0.25, 1.0])
    >>> top.insert([7], [0.0])
    >>> top.remove([5])
    >>> top.best(3)
    (array([3, 7]), array([0.5, 0. ], dtype=float32))
    """

    def __init__(self, size: int, *, dtype: Any = np.float32, device: str = "cpu") -> None:
        super().__init__(device)
        self.size = as_int("size", size, minimum=0)
        self._scores = self._allocate("scores", (self.size,), as_dtype(dtype, floats_only=True))
        self._present = self._allocate("present", (self.size,), np.bool_)
        # Every present id that scores at least the threshold is in one of the listed arrays. They
        # hold no scores, so nothing in them can be stale. None: there is no shortlist.
        self._listed: list[Array] | None = None
        self._threshold, self._inserted = -math.inf, 0

    def __len__(self) -> int:
        with self._crossing():
            return int(self._present.sum())

    @uninterrupted
    def insert(self, ids: Array, scores: Array) -> None:
        """Set the scores of `ids`, whether higher or lower. Of repeated ids the last wins.

        Infinite scores are allowed; a NaN raises `ValueError`.
        """
        with self._crossing(ids=ids, scores=scores) as boundary:
            ids = as_indices("ids", take(boundary, "ids", ids), self.size)
            scores = take(boundary, "scores", scores, VALUES)
            scores = as_values("scores", scores, ids, ids.shape, self._scores.dtype)
            _refuse_nan("scores", scores)
            scatter_update(self._scores, ids, scores, inplace=True, mode="drop")
            self._present[ids] = True
            self._inserted += ids.size + 1
            if self._inserted > self.size // 8:  # by now a search of the table is as cheap
                self._listed = None
            if self._listed is not None:
                self._listed.append(ids.ravel())

    def remove(self, ids: Array) -> None:
        """Forget `ids`. One that is absent is ignored."""
        with self._crossing(ids=ids) as boundary:
            self._present[as_indices("ids", take(boundary, "ids", ids), self.size)] = False

    def _candidates(self, n: int) -> Array:
        """Present ids in rising order, among which are the best `n`."""
        if self._listed is not None:
            ids = np.unique(array_module(self._scores).concatenate(self._listed))
            ids = ids[self._present[ids] & (self._scores[ids] >= self._threshold)]
            if ids.size >= n or self._threshold == -math.inf:
                return ids
        self._threshold = -math.inf
        return np.flatnonzero(self._present)

    def best(self, n: int) -> tuple[Array, Array]:
        """Return the ids and scores of the best `n`, or of all if there are fewer.

        The highest score comes first, and of equal scores the lowest id.
        """
        n = as_int("n", n, minimum=0)
        with self._crossing():
            ids, keep = self._candidates(n), max(2 * n, SHORTLIST)
            scores = self._scores[ids]
            if ids.size > keep:
                self._threshold = float(np.partition(scores, ids.size - keep)[ids.size - keep])
                ids = ids[scores >= self._threshold]
                scores = self._scores[ids]
            self._listed, self._inserted = [ids], 0
            order = np.argsort(-scores, kind="stable")[:n]
            return ids[order], scores[order]

    @uninterrupted
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._listed = None

    def _checked(self, key: str, value: Any) -> Any:
        value = super()._checked(key, value)
        if key == "scores":
            _refuse_nan("state['scores']", value)
        return value


def _refuse_nan(name: str, scores: Array) -> None:
    if np.count_nonzero(bad := np.isnan(scores)):
        raise ValueError(f"{name} must not be NaN, got one at position {int(bad.argmax())}")
