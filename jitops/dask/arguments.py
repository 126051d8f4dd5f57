"""Array arguments: checked without loading them, then cut into chunks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.task_spec import TaskRef

from jitops._core.arrays.kinds import Array, array_module, as_array
from jitops._core.calls.boundary import Boundary, Role
from jitops._core.calls.transfer import moved
from jitops._core.devices import CPU

Shape = tuple[int, ...]
Chunks = Sequence[Sequence[float]]
_AS_IT_IS = Role.CONSTANT | Role.KEEP_HALF


def _lazy(name: str, value: Any) -> Any:
    """`value` as a Dask array if it is one, or is stored in chunks. Otherwise as it is."""
    if isinstance(value, da.Array):
        if any(map(math.isnan, value.shape)):
            raise ValueError(
                f"{name} must have known chunk sizes, got shape {value.shape}: call "
                ".compute_chunk_sizes() on it, after .persist() if it is costly to compute"
            )
        return value
    if dask.is_dask_collection(value):
        raise TypeError(
            f"{name} must be a Dask array, got {type(value).__name__}: pass its .data or "
            ".to_dask_array(lengths=True), or use dask.array.from_delayed"
        )
    stored = isinstance(getattr(value, "chunks", None), tuple)  # Zarr and HDF5
    return da.from_array(value) if stored else value


def as_inputs(**named: Any) -> list[Array]:
    """Each argument as a Dask, NumPy or CuPy array, all for one device.

    Any but the first may be None.
    """
    first = next(iter(named))
    if named[first] is None:
        raise TypeError(f"{first} must be an array, got None")
    values = {name: _lazy(name, value) for name, value in named.items()}
    samples = [(name, sample(value)) for name, value in values.items()]
    with Boundary(samples) as boundary:
        taken = [boundary.take(name, value, _AS_IT_IS) for name, value in samples]
    return [
        value if isinstance(value, da.Array) else raw
        for value, raw in zip(values.values(), taken, strict=True)
    ]


def sample(x: Any) -> Any:
    """An empty array like the chunks of a Dask array; anything else as it is."""
    return as_array(meta_from_array(x)) if isinstance(x, da.Array) else x


def meta_like(x: Array, dtype: Any, ndim: int = 1) -> Array:
    """What tells Dask that a result's chunks are of `dtype`, and on the device of those of `x`."""
    return array_module(sample(x)).zeros((0,) * ndim, dtype)


def chunked(x: Array, chunks: Any = None) -> da.Array:
    """`x` as a Dask array with the given `chunks`; by default its own, less the empty ones."""
    if not isinstance(x, da.Array):
        return da.from_array(x, x.shape if chunks is None else chunks)
    if chunks is None:
        chunks = tuple(tuple(filter(None, sizes)) or (0,) for sizes in x.chunks)
    if x.chunks == chunks:
        return x
    if not x.size:  # rechunk leaves an empty array as it is
        return da.from_array(array_module(sample(x)).zeros(x.shape, x.dtype), chunks)
    return x.rechunk(chunks)


def on_host(x: Array) -> np.ndarray:
    """A NumPy copy of `x`, which does not keep alive the chunk that `x` may be a view of."""
    return np.array(moved(x, CPU))


class Block(NamedTuple):
    """One chunk of a Dask array."""

    place: Shape  # in the grid of chunks
    origin: Shape  # the index of its first element
    ref: TaskRef


def block_at(x: Array, place: Sequence[int]) -> TaskRef | None:
    """The chunk of `x`, which may be None, at `place`."""
    return None if x is None else TaskRef((x.name, *place))


def blocks(x: da.Array) -> Iterator[Block]:
    """The chunks of `x`, in C order."""
    origins = itertools.product(*([0, *itertools.accumulate(sizes[:-1])] for sizes in x.chunks))
    for place, origin in zip(np.ndindex(x.numblocks), origins, strict=True):
        yield Block(place, origin, block_at(x, place))
