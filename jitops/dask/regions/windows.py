"""Tasks that see a chunk together with a margin from its neighbours: a *window*.

Dask's ``map_overlap`` holds each chunk until its last neighbour has been made, which is a whole
slab of them. Here only the chunks' rims wait, and the chunk itself is computed again.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops.dask.arguments import Shape, block_at, blocks, meta_like, on_host
from jitops.dask.graph import Call, Graph
from jitops.dask.regions.keyed import KEYS, Table, merge
from jitops.dask.regions.places import Place, Space

_LARGEST_WINDOW = 2**27  # elements, unless the chunks are themselves over half of that
Margins = tuple[tuple[int, int], ...]  # before and after a chunk, along each axis


class _Face(NamedTuple):
    """The outer layers on one side of a chunk, on the host. Labels shrink to their runs."""

    shape: Shape
    values: np.ndarray
    lengths: np.ndarray | None

    def unpacked(self) -> np.ndarray:
        flat = self.values if self.lengths is None else self.values.repeat(self.lengths)
        return flat.reshape(self.shape)


def _packed(layers: Array) -> _Face:
    flat = on_host(layers).ravel()
    starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
    if starts.size * (flat.itemsize + 4) >= flat.nbytes or flat.size >= 2**31:
        return _Face(layers.shape, flat, None)
    return _Face(layers.shape, flat[starts], np.diff(starts, append=flat.size).astype(np.int32))


def _end(side: int, depth: int) -> slice:
    return slice(None, depth) if side < 0 else slice(-depth, None) if side else slice(None)


def _rim(faces: Sequence[tuple[int, int]], reach: Shape, *chunks: Array) -> dict[Any, list[_Face]]:
    return {
        (axis, side): [
            _packed(x[(slice(None),) * axis + (_end(side, reach[axis]),)]) for x in chunks
        ]
        for axis, side in faces
    }


@functools.lru_cache(maxsize=256)
def _ways(margins: Margins) -> list[Shape]:
    """The steps to the neighbours that have a part of a window."""
    choices = [[-1] * bool(before) + [0] + [1] * bool(after) for before, after in margins]
    return [way for way in itertools.product(*choices) if any(way)]


def _inner(margins: Margins, shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(before, before + n) for (before, _), n in zip(margins, shape, strict=True))


def _window(chunk: Array, which: int, margins: Margins, rims: Sequence[Any]) -> Array:
    if not rims:
        return chunk
    xp, inner = array_module(chunk), _inner(margins, chunk.shape)
    shape = [n + sum(both) for n, both in zip(chunk.shape, margins, strict=True)]
    window = xp.empty(shape, chunk.dtype.newbyteorder("="))
    window[inner] = chunk
    for way, rim in zip(_ways(margins), rims, strict=True):
        depths = [both[side > 0] for side, both in zip(way, margins, strict=True)]
        face = rim[next((axis, -side) for axis, side in enumerate(way) if side)][which].unpacked()
        parts = zip(way, depths, inner, strict=True)
        into = tuple(_end(side, depth) if side else own for side, depth, own in parts)
        window[into] = xp.asarray(face[tuple(map(_end, np.negative(way), depths))])
    return window


def _filtered(function: Any, margins: Margins, _: Shape, count: int, *given: Any) -> Array:
    """`given` is `count` chunks, and then the rims around them."""
    chunks, rims = given[:count], given[count:]
    result = function(*(_window(x, k, margins, rims) for k, x in enumerate(chunks)))
    return result[_inner(margins, chunks[0].shape)].copy() if rims else result


def _counted(
    function: Any, space: Space, margins: Margins, origin: Shape, _: int, chunk: Array, *rims: Any
) -> Table:
    """By inclusion and exclusion: what the margins hold alone, later windows count again."""
    window, tables = _window(chunk, 0, margins, rims), []
    for starts in itertools.product(
        *([0, n] if after else [0] for n, (_, after) in zip(chunk.shape, margins, strict=True))
    ):
        table = function(window[(*(slice(at, None) for at in starts), ...)], Place(space, origin))
        sign = (-1) ** sum(map(bool, starts))
        tables.append({name: x if name in KEYS else sign * x for name, x in table.items()})
    return functools.reduce(merge, tables)


def _at_least(sizes: Shape, reach: int) -> Iterator[int]:
    """Join chunks until no margin passes over one. The first and the last may be short."""
    held = 0
    for k, size in enumerate(sizes):
        held += size
        if held >= reach or k in (0, len(sizes) - 1):
            yield held
            held = 0


def _chunks_for(x: da.Array, reach: Shape, name: str | None) -> tuple[Shape, ...]:
    chunks = tuple(tuple(_at_least(*each)) for each in zip(x.chunks, reach, strict=True))
    window = tuple(
        min(max(sizes) + 2 * r, sum(sizes)) for sizes, r in zip(chunks, reach, strict=True)
    )
    limit = max(_LARGEST_WINDOW, 2 * math.prod(x.chunksize))
    if name and math.prod(window) > limit:
        raise ValueError(
            f"{name} must reach no further than keeps a chunk and its margin within {limit:,} "
            f"elements, got a reach of {reach} elements, which makes {window}: pass a smaller "
            f"{name}, rechunk to smaller chunks, or call the op in memory"
        )
    return chunks


def _calls(
    graph: Graph, call: Call, arrays: Sequence[da.Array], reach: Shape, onward: bool
) -> Iterator[Call]:
    """For each chunk, `call` with its margins, its origin, the chunks and the rims."""
    x, rims = arrays[0], {}
    for place, _, _ in blocks(x):
        faces = [
            (axis, side)
            for axis, (at, count) in enumerate(zip(place, x.numblocks, strict=True))
            for side in ((-1,) if onward else (-1, 1))
            if reach[axis] and 0 <= at + side < count
        ]
        if faces:
            own = (block_at(each, place) for each in arrays)
            rims[place] = graph.add("rim", _rim, faces, reach, *own)
    along = []
    for sizes, r in zip(x.chunks, reach, strict=True):
        depths = [0, *(min(size, r) for size in sizes), 0]
        along.append([(0 if onward else a, b) for a, b in zip(depths, depths[2:], strict=False)])
    for (place, origin, _), margins in zip(blocks(x), itertools.product(*along), strict=True):
        around = (rims[tuple(map(sum, zip(place, way, strict=True)))] for way in _ways(margins))
        own = (block_at(each, place) for each in arrays)
        yield (*call, margins, origin, len(arrays), *own, *around)


def _over_windows(
    op: str, call: Call, arrays: Sequence[da.Array], reach: Shape, name: str | None, dtype: Any
) -> da.Array:
    x = arrays[0]
    reach = tuple(min(r, n) * (k > 1) for r, n, k in zip(reach, x.shape, x.numblocks, strict=True))
    chunks = _chunks_for(x, reach, name)
    arrays = [each.rechunk(chunks, method="tasks") for each in arrays]
    graph = Graph(op, *arrays, call, reach, rims=any(reach))
    calls = list(_calls(graph, call, arrays, reach, onward=call[0] is _counted))
    return graph.array("window", chunks, meta_like(x, dtype), calls)


def filtered(
    op: str, function: Any, arrays: Sequence[da.Array], reach: Shape, name: str | None, dtype: Any
) -> da.Array:
    """``function(*arrays)``, whose result depends on no element more than `reach` away.

    The arrays have the same chunks. `name` is the argument that sets the reach, if one does.
    """
    result = _over_windows(op, (_filtered, function), arrays, reach, name, dtype)
    return result.rechunk(arrays[0].chunks, method="tasks")


def counted(
    op: str, function: Callable[[Array, Place], Table], x: da.Array, space: Space, span: int
) -> da.Array:
    """An array with a table in place of each chunk. They add up to ``function(x, place)``.

    Its columns must be sums of terms that each depend on elements at most `span` apart.
    """
    reach = space.spread([span] * len(space.spatial_axes))
    return _over_windows(op, (_counted, function, space), [x], reach, None, x.dtype)
