"""Which memory the library has changed in place, for as long as a recording may refer to it.

Only the recordings hold the `Log`. When the last is freed so is the log, and writes go unnoted.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from typing import Any

from numpy import ndarray

from jitops._core.arrays.kinds import TORCH, Array, is_cupy, kind_of
from jitops._core.arrays.layout import extent
from jitops._core.arrays.unwidened import memory_of

clock = itertools.count()
"""Orders writes and recorded calls."""


def _place(x: Array) -> tuple[int, tuple[int, int] | None]:
    """What identifies the allocation that holds `x`, and the part of it; None for the whole.

    A later allocation may be identified alike, but no recording of it predates these writes.
    """
    if is_cupy(x):
        return x.data.mem.ptr, extent(x)
    root = x
    while isinstance(root.base, ndarray):
        root = root.base
    if root.base is None:
        return id(root), None if x.nbytes == root.nbytes and x.flags.forc else extent(x)
    if kind_of(root.base) is TORCH:
        return root.base.untyped_storage().data_ptr(), extent(x)
    return 0, extent(x)  # memory from elsewhere is told apart by its addresses alone


class Log:
    """The time of the latest write to each stretch of memory."""

    def __init__(self) -> None:
        self.latest = -1
        self._times: dict[int, dict[tuple[int, int] | None, int]] = {}

    def note(self, x: Array) -> None:
        if x.size:
            allocation, part = _place(x)
            self._times.setdefault(allocation, {})[part] = self.latest = next(clock)

    def changed(self, x: Any, since: int) -> bool:
        """Whether `x` is an array whose memory has been written to after that time."""
        x = memory_of(x)
        if not (isinstance(x, ndarray) or is_cupy(x)) or not x.size:
            return False
        allocation, mine = _place(x)
        return any(
            time > since and not (mine and part and (mine[1] <= part[0] or part[1] <= mine[0]))
            for part, time in self._times.get(allocation, {}).copy().items()
        )


_current = weakref.ref(Log())
_opening = threading.Lock()


def held_log() -> Log:
    """The log, which lasts while the caller keeps it."""
    global _current
    if (log := _current()) is None:
        with _opening:
            _current = weakref.ref(log := _current() or Log())
    return log


def open_log() -> Log | None:
    """The log, if anything holds it."""
    return _current()


def note_written(x: Array) -> None:
    """Say that a NumPy or CuPy array has been changed in place."""
    if log := _current():
        log.note(x)
