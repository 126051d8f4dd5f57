"""Changing many arrays in place, each by a partner of its shape, once all have been checked."""

from __future__ import annotations

import bisect
import itertools
from typing import Any

import numpy as np
from numpy import ndarray

from jitops._core.arrays.kinds import Array, constant
from jitops._core.arrays.layout import dense
from jitops._core.arrays.writes import open_log
from jitops._core.calls.boundary import Boundary, Role
from jitops._core.devices import CPU
from jitops._core.jit.threads import map_ranges, threads_for
from jitops._core.loops.index import Each

_FLOATS = frozenset(map(np.dtype, "fd"))
_COST = 2  # memory, not arithmetic, bounds an update
_CALL = 1 << 13  # elements that are updated in the time that a call holds the GIL


class Pair:
    """A float array `x` to change and its partner `y`, checked. Nothing changes before `apply`.

    With `both`, `y` changes too. Errors call the two ``name.format(key)`` for each of `names`.
    Enter the pair to work on the arrays' device and their library's stream.
    """

    __slots__ = ("_boundary", "_written", "both", "device", "shape", "x", "y")

    def __init__(self, x: Any, y: Any, names: tuple[str, str], key: str, both: bool) -> None:
        self._boundary: Boundary | None = None
        self._written = 0  # how many of the two `apply` has to flatten and write back
        self.device, self.both = CPU, both
        if (
            type(x) is type(y) is ndarray
            and x.dtype == y.dtype
            and x.dtype in _FLOATS
            and x.shape == y.shape
            and x.flags.carray
            and y.flags.carray
        ):
            self.shape: tuple[int, ...] = x.shape
            self.x, self.y = x.ravel(), y.ravel()
        else:
            x, y = constant(x), constant(y)
            self._convert(names[0].format(key), x, names[1].format(key), y, both)

    def _convert(self, x_name: str, x: Any, y_name: str, y: Any, both: bool) -> None:
        with Boundary([(x_name, x), (y_name, y)]) as self._boundary:
            x = self._boundary.take_written(x_name, x)
            take = self._boundary.take_written if both else self._boundary.take
            y = take(y_name, y, Role.CONSTANT)
            written = [(x_name, x), (y_name, y)][: 1 + both]
            for name, array in written:
                if array.dtype.kind != "f":
                    raise TypeError(f"{name} must hold floats, got dtype {array.dtype}")
            if y.shape != x.shape:
                raise ValueError(f"{y_name} must have shape {x.shape}, got shape {y.shape}")
            if both and y.dtype != x.dtype:
                raise TypeError(f"{y_name} must have dtype {x.dtype}, got dtype {y.dtype}")
            self.shape, self.device = x.shape, self._boundary.device
            y = y if both else dense(y, x.dtype).ravel()
        if all(array.flags.c_contiguous for _, array in written):
            self.x, self.y = x.ravel(), y.ravel()
        else:  # copied only in their turn, as an earlier pair may change the same memory
            self.x, self.y, self._written = x, y, len(written)

    def __enter__(self) -> Pair:
        if self._boundary:
            self._boundary.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        if self._boundary:
            self._boundary.__exit__()

    def apply(self, update: Each, rest: tuple[Any, ...]) -> None:
        """Run ``update(i, x, y, *rest)`` over the flat arrays."""
        if self._boundary is None:
            return update.run(self.x.size, _COST, self.x, self.y, *rest)
        with self._boundary:
            flat = dense(self.x).ravel(), dense(self.y).ravel()
            update.run(self.x.size, _COST, *flat, *rest)
            for array, values in zip((self.x, self.y)[: self._written], flat, strict=False):
                array[...] = values.reshape(self.shape)
            self._boundary.give(None)


Job = tuple[Pair, tuple[Any, ...]]


def _overlap(arrays: list[Array]) -> bool:
    """Whether any two of these flat NumPy arrays share memory."""
    spans = sorted([(x.ctypes.data, x.nbytes) for x in arrays if x.size])
    return any(start + size > later for (start, size), (later, _) in itertools.pairwise(spans))


def _apply_range(lo: int, hi: int, update: Each, jobs: list[Job], starts: list[int]) -> None:
    for k in range(bisect.bisect_right(starts, lo) - 1, bisect.bisect_left(starts, hi)):
        (pair, rest), start = jobs[k], starts[k]
        update.cpu(max(lo - start, 0), min(hi, starts[k + 1]) - start, pair.x, pair.y, *rest)


def _applied_together(update: Each, jobs: list[Job]) -> bool:
    """Share out the arrays among threads as if they were one, if that is safe and worth it."""
    work = (sum([pair.x.size for pair, _ in jobs]) - _CALL * len(jobs)) * _COST
    if (
        threads_for(work) == 1
        or any(pair.device != CPU or pair._written for pair, _ in jobs)
        or _overlap([array for pair, _ in jobs for array in (pair.x, pair.y)])
    ):
        return False
    starts = [0, *itertools.accumulate(pair.x.size for pair, _ in jobs)]
    map_ranges(_apply_range, starts[-1], work, update, jobs, starts)
    for pair, _ in jobs:
        if pair._boundary:
            pair._boundary.give(None)
    return True


def apply_all(update: Each, jobs: list[Job]) -> None:
    """Do what ``pair.apply(update, rest)`` for each of `jobs` in turn does."""
    if len(jobs) < 2 or not _applied_together(update, jobs):
        for pair, rest in jobs:
            pair.apply(update, rest)
    if log := open_log():
        for pair, _ in jobs:
            for array in (pair.x, pair.y)[: 1 + pair.both]:
                log.note(array)
