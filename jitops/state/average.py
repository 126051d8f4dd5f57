"""A moving average of which each step touches a few rows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops._core.checks import as_positive, as_real
from jitops._core.interrupts import uninterrupted
from jitops.scatter import gather, segment_sum
from jitops.scatter.values import as_values
from jitops.state.base import VALUES, Buffer, as_dtype, as_indices, as_rows, as_shape, take


class SparseMovingAverage(Buffer):
    r"""An exponential moving average for each row of a table, with a step count of its own.

    A row's :math:`t`-th value :math:`g` moves it by :math:`(g - m)(1 - \beta) / (1 - \beta^t)`,
    which removes the bias towards its start at 0. Rows that an update omits do not decay.

    Parameters
    ----------
    shape : int or tuple of int
        The table's. Its first axis counts the rows.
    decay : float
        :math:`\beta`, in ``[0, 1]``. With 1 each row holds the plain mean of its values.
    clip : float, optional
        Values are limited to ``[-clip, clip]`` before they are averaged.
    dtype : float32 or float64
    device : str

    Examples
    --------
    >>> average = jo.state.SparseMovingAverage(3, decay=0.9, dtype=np.float64)
    >>> average.update([0, 2], [1.0, 5.0])
    >>> average.update([0], [2.0])
    >>> average.read()
    array([1.52631579, 0.        , 5.        ])
    """

    def __init__(
        self,
        shape: int | tuple[int, ...],
        decay: float = 0.9,
        *,
        clip: float | None = None,
        dtype: Any = np.float32,
        device: str = "cpu",
    ) -> None:
        super().__init__(device)
        self.shape, self.decay = as_shape("shape", shape), as_real("decay", decay, 0, 1)
        self.clip = None if clip is None else as_positive("clip", clip)
        if not self.shape:
            raise ValueError("shape must have an axis for the rows, got ()")
        self._average = self._allocate("average", self.shape, as_dtype(dtype, floats_only=True))
        self._counts = self._allocate("counts", self.shape[:1], np.int64, most=2**63 - 1)

    def _weights(self, steps: Array) -> Array:
        if self.decay == 1:
            return 1 / steps
        rate = math.log(self.decay) if self.decay else -math.inf
        return np.where(steps == 1, 1.0, math.expm1(rate) / np.expm1(rate * steps))

    @uninterrupted
    def update(self, rows: Array, values: Array) -> None:
        """Average `values`, which broadcast to ``rows.shape + shape[1:]``, into `rows`.

        The values of a repeated row are summed, as sparse gradients are, then clipped, and count
        as one step. It takes time in the values alone, and waits for the GPU to check `rows`.
        """
        with self._crossing(rows=rows, values=values) as boundary:
            rows = as_indices("rows", take(boundary, "rows", rows), self.shape[0])
            shape, dtype = rows.shape + self.shape[1:], self._average.dtype
            values = as_values(
                "values", take(boundary, "values", values, VALUES), rows, shape, dtype
            )
            values = values if values.shape == shape else np.broadcast_to(values, shape)
            rows, values = rows.ravel(), values.reshape(rows.size, *self.shape[1:])
            # Every copy of a row gets the row's sum, so they all write the same result.
            groups = np.searchsorted(np.sort(rows), rows)
            sums = segment_sum(values, groups, rows.size, mode="drop", deterministic=True)[groups]
            if self.clip is not None:
                sums = sums.clip(-self.clip, self.clip)
            steps, old = self._counts[rows] + 1, self._average[rows]
            weights = self._weights(steps).reshape(rows.shape + (1,) * (old.ndim - 1))
            self._average[rows] = old * (1 - weights) + sums * weights
            self._counts[rows] = steps

    def _select(self, table: Array, rows: Any) -> Array:
        with self._crossing(rows=rows) as boundary:
            index = as_rows(boundary, rows, len(table), table)
            return boundary.give(gather(table, index, mode="drop"))

    def read(self, rows: Any = None) -> Array:
        """Return a copy of the averages of `rows`, by default all. An untouched row holds 0."""
        return self._select(self._average, rows)

    def counts(self, rows: Any = None) -> Array:
        """Return how many updates each of `rows` has had."""
        return self._select(self._counts, rows)
