"""The latest observations of a batch of environments."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.checks import as_int
from jitops._core.interrupts import uninterrupted
from jitops.scatter import scatter_update
from jitops.scatter.values import as_values
from jitops.state.base import (
    STORED,
    Buffer,
    as_dtype,
    as_rows,
    as_shape,
    require_distinct,
    require_shape,
    take,
)


class FrameHistory(Buffer):
    """The last `length` frames of each of `batch` environments. They start as zeros.

    Each row is a ring, so a `push` moves one frame. A method's `rows` is an int, an integer array
    or a boolean mask, and by default means all; only checking it waits for the GPU.

    Parameters
    ----------
    batch, length : int
    frame_shape : int or tuple of int
    dtype : dtype
    device : str

    Examples
    --------
    >>> history = jo.state.FrameHistory(2, 3)
    >>> history.reset([1.0, 10.0])
    >>> history.push([2.0, 20.0])
    >>> history.reset([30.0], rows=[1])
    >>> history.read()
    array([[ 1.,  1.,  2.],
           [30., 30., 30.]], dtype=float32)
    """

    def __init__(
        self,
        batch: int,
        length: int,
        frame_shape: int | tuple[int, ...] = (),
        *,
        dtype: Any = np.float32,
        device: str = "cpu",
    ) -> None:
        super().__init__(device)
        self.batch = as_int("batch", batch, minimum=0)
        self.length = as_int("length", length, minimum=1)
        self.frame_shape = as_shape("frame_shape", frame_shape)
        shape = (self.batch, self.length, *self.frame_shape)
        self._frames = self._allocate("frames", shape, as_dtype(dtype))
        self._oldest = self._allocate("oldest", shape[:1], np.int64, most=self.length - 1)

    def _converted(self, frames: Array, shape: tuple[int, ...]) -> Array:
        require_shape("frames", frames, shape)
        return as_values("frames", frames, self._frames, shape, self._frames.dtype)

    @uninterrupted
    def push(self, frames: Array, rows: Any = None) -> None:
        """Replace the oldest frame of each of the distinct `rows` with one of `frames`."""
        with self._crossing(frames=frames, rows=rows) as boundary:
            index = as_rows(boundary, rows, self.batch, self._frames)
            if rows is not None:
                require_distinct(index)
            frames = take(boundary, "frames", frames, STORED)
            frames = self._converted(frames, index.shape + self.frame_shape)
            oldest = self._oldest[index]
            self._frames[index, oldest] = frames
            self._oldest[index] = (oldest + 1) % self.length

    @uninterrupted
    def reset(self, frames: Array, rows: Any = None) -> None:
        """Start `rows` afresh.

        `frames` holds for each row either one frame, which fills its history, or `length` frames,
        oldest first.
        """
        with self._crossing(frames=frames, rows=rows) as boundary:
            index = as_rows(boundary, rows, self.batch, self._frames)
            frames = take(boundary, "frames", frames, STORED)
            count = (self.length,) if frames.ndim > index.ndim + len(self.frame_shape) else ()
            frames = self._converted(frames, index.shape + count + self.frame_shape)
            frames = frames.reshape(index.shape + (count or (1,)) + self.frame_shape)
            scatter_update(self._frames, index, frames, inplace=True, mode="drop")
            self._oldest[index] = 0

    def read(self, rows: Any = None) -> Array:
        """Return a copy of the frames, oldest first, as ``(rows, length, *frame_shape)``."""
        with self._crossing(rows=rows) as boundary:
            index = as_rows(boundary, rows, self.batch, self._frames)[..., None]
            ages = self._oldest[index] + array_module(index).arange(self.length)
            return boundary.give(self._frames[index, ages % self.length])
