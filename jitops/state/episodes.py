"""Episodes of varying length."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core import tree
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Boundary
from jitops._core.checks import as_int, require_broadcast, require_integers
from jitops._core.interrupts import uninterrupted
from jitops.scatter import gather
from jitops.scatter.values import as_values
from jitops.state.base import ARRAYS, STORED, Buffer, as_rows, require_distinct, require_shape, take


class EpisodeBuffer(Buffer):
    """Up to `capacity` episodes of up to `max_length` steps, padded with zeros.

    A method's `rows` selects episodes: an int, an integer array or a boolean mask, and by default
    all. A row from `capacity` on raises `IndexError` ("capacity exceeded"), and an episode that
    would be too long `ValueError` ("max length exceeded"). These checks wait for the GPU.

    Parameters
    ----------
    template : array, or nested lists, tuples and dicts of arrays
        One step of one episode. Only its shapes and dtypes are used.
    capacity, max_length : int
    device : str

    Examples
    --------
    >>> buffer = jo.state.EpisodeBuffer({"reward": 0.0}, capacity=2, max_length=3)
    >>> buffer.append({"reward": [1.0, 5.0]})
    >>> buffer.append({"reward": [2.0]}, rows=[0])
    >>> episodes, lengths = buffer.read()
    >>> episodes["reward"], lengths
    (array([[1., 2., 0.],
           [5., 0., 0.]]), array([2, 1]))
    """

    def __init__(
        self, template: Any, capacity: int, max_length: int, *, device: str = "cpu"
    ) -> None:
        super().__init__(device)
        self.capacity = as_int("capacity", capacity, minimum=0)
        self.max_length = as_int("max_length", max_length, minimum=1)
        self._structure = tree.map_leaves(lambda _: None, template)
        self._steps = []
        for name, leaf in tree.named_leaves(template, "template"):
            with Boundary([(name, leaf)]) as boundary:
                step = take(boundary, name, leaf, ARRAYS)
            shape = (self.capacity, self.max_length, *step.shape)
            self._steps.append(
                self._allocate(name.replace("template", "steps", 1), shape, step.dtype)
            )
        self._lengths = self._allocate("lengths", (self.capacity,), np.int64, most=self.max_length)

    def _rows(self, boundary: Boundary, rows: Any, distinct: bool = False) -> Array:
        try:
            index = as_rows(boundary, rows, self.capacity, self._lengths)
        except IndexError as error:
            if int(take(boundary, "rows", rows).max()) < self.capacity:
                raise
            raise IndexError(f"capacity exceeded: {error}") from None
        if distinct and rows is not None:
            require_distinct(index)
        return index

    def _require_room(self, name: str, length: int) -> None:
        if length > self.max_length:
            raise ValueError(
                f"max length exceeded: {name} must leave each episode at most {self.max_length} "
                f"steps, got {length}"
            )

    def _converted(self, named: list[tuple[str, Array]], leading: tuple[int, ...]) -> list[Array]:
        converted = []
        for (name, x), stored in zip(named, self._steps, strict=True):
            require_shape(name, x, leading + stored.shape[2:])
            converted.append(as_values(name, x, stored, x.shape, stored.dtype))
        return converted

    @uninterrupted
    def append(self, steps: Any, rows: Any = None) -> None:
        """Add one step to each of the distinct `rows`.

        `steps` is nested like the template, with a leading axis for the rows.
        """
        named = tree.matched(self._structure, steps, "steps")
        with self._crossing(*named, rows=rows) as boundary:
            index = self._rows(boundary, rows, distinct=True)
            named = [(name, take(boundary, name, x, STORED)) for name, x in named]
            values, ends = self._converted(named, index.shape), self._lengths[index]
            self._require_room("steps", int(ends.max()) + 1 if ends.size else 0)
            for stored, value in zip(self._steps, values, strict=True):
                stored[index, ends] = value
            self._lengths[index] = ends + 1

    @uninterrupted
    def replace(self, episodes: Any, lengths: Array, rows: Any = None) -> None:
        """Overwrite the distinct `rows` with whole episodes, such as `read` returns.

        `episodes` is nested like the template, with leading axes for the rows and for time. Steps
        from an episode's entry in `lengths` on are ignored.
        """
        named = tree.matched(self._structure, episodes, "episodes")
        with self._crossing(*named, lengths=lengths, rows=rows) as boundary:
            index = self._rows(boundary, rows, distinct=True)
            lengths = take(boundary, "lengths", lengths)
            require_integers("lengths", lengths)
            require_broadcast("lengths", lengths.shape, index.shape)
            least, most = (int(lengths.min()), int(lengths.max())) if lengths.size else (0, 0)
            self._require_room("lengths", most)
            named = [(name, take(boundary, name, x, STORED)) for name, x in named]
            time = next((x.shape[index.ndim] for _, x in named if x.ndim > index.ndim), most)
            values = self._converted(named, (*index.shape, time))
            if least < 0 or most > time:
                raise ValueError(
                    f"lengths must be in [0, {time}], the steps in episodes, "
                    f"got {least if least < 0 else most}"
                )
            live = array_module(index).arange(most) < lengths[..., None]
            self._erase(index)
            for stored, value in zip(self._steps, values, strict=True):
                mask = live.reshape(live.shape + (1,) * (stored.ndim - 2))
                steps = value[:, :most] if index.ndim else value[:most]
                stored[index, :most] = np.where(mask, steps, stored.dtype.type(0))
            self._lengths[index] = lengths

    def _erase(self, index: Array) -> None:
        for stored in (*self._steps, self._lengths):
            stored[index] = 0

    @uninterrupted
    def clear(self, rows: Any = None) -> None:
        """Empty the episodes in `rows`."""
        with self._crossing(rows=rows) as boundary:
            self._erase(self._rows(boundary, rows))

    def lengths(self, rows: Any = None) -> Array:
        """Return the number of steps in each of `rows`."""
        with self._crossing(rows=rows) as boundary:
            return boundary.give(gather(self._lengths, self._rows(boundary, rows), mode="drop"))

    def read(self, rows: Any = None) -> tuple[Any, Array]:
        """Return copies of the episodes, as arrays ``(rows, max_length, ...)``, and lengths."""
        with self._crossing(rows=rows) as boundary:
            index = self._rows(boundary, rows)
            *steps, lengths = (gather(x, index, mode="drop") for x in (*self._steps, self._lengths))
            return boundary.give((tree.unflatten(self._structure, steps), lengths))
