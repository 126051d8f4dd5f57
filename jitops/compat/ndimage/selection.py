"""What SciPy's `input`, `labels` and `index` select."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.kinds import Array, array_module, device_of
from jitops._core.calls.boundary import Boundary, Role
from jitops._core.calls.dimensions import by_name
from jitops._core.checks import common_shape
from jitops._core.devices import CPU
from jitops.regions.measure.runs import Runs, runs_of_index
from jitops.regions.measure.slots import exact_ids


class Selection(NamedTuple):
    image: Array
    dtype: np.dtype[Any]  # of the input, which `image` widens if it is float16
    runs: Runs
    rows: Array  # the slot of each result
    shape: tuple[int, ...]  # of the results; () for a single one

    def shaped(self, column: Array) -> Array:
        """A value for each slot, as the index asks for them."""
        return column.ravel()[self.rows].reshape(self.shape)[()]

    def tuples(self, table: Array) -> Any:
        """Likewise for coordinates: one tuple, or a list of them."""
        found = [tuple(row) for row in table.T[self.rows].tolist()]
        return found if self.shape else found[0]


def _as_single(index: Any, labels: Array) -> Any:
    """A Python number compares with float labels in their precision, as it does in NumPy."""
    if type(index) in (int, float) and labels.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return labels.dtype.type(index)
    return exact_ids(index)


@contextlib.contextmanager
def selecting(input: Any, labels: Any, index: Any, *, c_order: bool = False) -> Iterator[Selection]:
    """Convert the arguments, and make their device the current one."""
    if input is None:
        raise TypeError("input must be an array, got None")
    role = Role.CONSTANT | Role.KEEP_HALF
    given = {"input": input, "labels": labels}
    input, labels = by_name(given, given, broadcast=True).values()
    with Boundary([("input", input), ("labels", labels)]) as boundary:
        image = boundary.take("input", input, role)
        xp, dtype = array_module(image), image.dtype
        if labels is None:
            labels, index = xp.ones_like(image, dtype=np.bool_), 1
        else:
            labels = boundary.take("labels", labels, role)
            if index is None:
                labels, index = xp.asarray(labels > 0), 1
        if labels.shape != image.shape:
            shape = common_shape(input=image.shape, labels=labels.shape)
            image, labels = xp.broadcast_to(image, shape), xp.broadcast_to(labels, shape)
        index = _as_single(index, labels)
        if device_of(index) != CPU:  # one on the host may go with images on a GPU
            Boundary([("input", image), ("index", index)])
        index = xp.asarray(boundary.take("index", index, Role.CONSTANT))
        image, labels = (x.astype(np.float32) if x.dtype == "f2" else x for x in (image, labels))
        runs, rows = runs_of_index(labels, index.ravel(), c_order=c_order)
        yield Selection(image, dtype, runs, rows, index.shape)
