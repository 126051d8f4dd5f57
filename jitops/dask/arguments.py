"""Array arguments: checked without loading them, then cut into chunks."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.task_spec import TaskRef

from jitops._core.arrays.kinds import Array, array_module, as_array
from jitops._core.arrays.unloaded import OPEN_NETCDF, depth_of_caller, held_in, is_lazy, is_netcdf
from jitops._core.calls.boundary import Boundary, Role
from jitops._core.calls.dimensions import by_name
from jitops._core.calls.transfer import moved
from jitops._core.devices import CPU
from jitops.dask.stores import chunk_shape, opened

F = TypeVar("F", bound=Callable[..., Any])
Shape = tuple[int, ...]
Chunks = Sequence[Sequence[float]]
_AS_IT_IS = Role.CONSTANT | Role.KEEP_HALF


def _unread(x: Any) -> Any:
    """A DataArray in a form that is transposed without being read."""
    return sys.modules["xarray"].Variable(x.dims, opened(x))


def lined_up(values: dict[str, Any], *arrays: str) -> dict[str, Any]:
    """A call's arguments, with the dimension names of its `arrays` turned into positions."""
    for name, value in values.items():
        if name not in arrays and is_lazy(value):
            raise TypeError(f"{name} must be in memory, got a Dask array: call .compute() first")
    return by_name(values, arrays, prepare=_unread)


def lazy_op(*arrays: str) -> Callable[[F], F]:
    """Have a function's arguments `lined_up`."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def public(*args: Any, **options: Any) -> Any:
            (bound := signature.bind(*args, **options)).apply_defaults()
            return function(**lined_up(bound.arguments, *arrays))

        return cast(F, public)

    return decorate


def _lazy(name: str, value: Any, any_length: bool) -> Any:
    """`value` as a Dask array if it is one, or is in a file. Otherwise as it is."""
    if isinstance(value := opened(value), da.Array):
        if any(map(math.isnan, value.shape)) and not (any_length and value.ndim == 1):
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
    held = held_in(value) if isinstance(value, list | tuple) else []
    if is_netcdf(value) or (held and all(map(is_netcdf, held))):
        message = f"{name} is in a netCDF4 variable, which cannot be read in chunks: {OPEN_NETCDF}"
        warnings.warn(message, stacklevel=depth_of_caller())
    elif held:
        raise TypeError(
            f"{name} must be one array, got a {type(value).__name__} that holds "
            f"{type(held[0]).__name__} objects that are not in memory: join them with "
            "dask.array.stack"
        )
    return value


def as_inputs(any_length: Sequence[str] = (), /, **named: Any) -> list[Array]:
    """Each argument as a Dask, NumPy or CuPy array, all for one device.

    Any but the first may be None. Those in `any_length` may be columns of unknown length.
    """
    first = next(iter(named))
    if named[first] is None:
        raise TypeError(f"{first} must be an array, got None")
    values = {name: _lazy(name, value, name in any_length) for name, value in named.items()}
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
        return da.from_array(x, chunk_shape(x.shape) if chunks is None else chunks)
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
