"""Arrays in files, as Dask arrays that have read nothing yet."""

from __future__ import annotations

import math
import os
import sys
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from jitops._core.arrays.unloaded import is_labelled, is_stored, mapping_of

Shape = tuple[int, ...]
_AIM = 2**23  # elements in a chunk: a task then takes some hundreds of MB at most
_MOST = 2**25  # a store's own chunks are cut only above this


def chunk_shape(shape: Shape, stored: Shape | None = None) -> Shape:
    """Chunks as near to cubes as whole multiples of the `stored` ones allow."""
    shape = tuple(max(n, 1) for n in shape)
    sizes = list(map(min, stored or (1,) * len(shape), shape))
    while math.prod(sizes) > _MOST:
        sizes[sizes.index(max(sizes))] -= max(sizes) // 2
    while growing := [
        (size, -axis)
        for axis, (size, n) in enumerate(zip(sizes, shape, strict=True))
        if size < n and math.prod(sizes) // size * min(2 * size, n) <= _AIM
    ]:
        axis = -min(growing)[1]
        sizes[axis] = min(2 * sizes[axis], shape[axis])
    return tuple(sizes)


def _stored_chunks(x: Any) -> Shape | None:
    if is_labelled(x):
        preferred = x.encoding.get("preferred_chunks", {})
        return tuple(int(np.max(preferred.get(dim, 1))) for dim in x.dims)
    shards = getattr(x, "shards", None)  # the unit in which Zarr can be written to
    return shards if shards and math.prod(shards) <= _MOST else getattr(x, "chunks", None)


class _MappedFile(NamedTuple):
    """It is mapped anew for each read, as a worker's limit counts the pages that it has touched."""

    path: str
    layout: tuple[Shape, np.dtype[Any]]
    place: tuple[int, Shape]  # the offset in the file, and the strides

    def read(self, key: Any) -> np.ndarray:
        return np.array(np.ndarray(*self.layout, np.memmap(self.path, mode="r"), *self.place)[key])


class _Hdf5File(NamedTuple):
    opener: Any
    path: str
    name: str

    def read(self, key: Any) -> np.ndarray:
        with self.opener(self.path, "r") as file:
            return file[self.name][key]


def _for_workers(x: Any) -> Any:
    """`x`, or its file: a memory map would be pickled whole, and h5py's objects not at all."""
    mapped = mapping_of(x)
    if mapped is not None and mapped.mode != "c" and os.path.isfile(mapped.filename or ""):
        offset = mapped.offset + x.ctypes.data - mapped.ctypes.data
        return _MappedFile(str(mapped.filename), (x.shape, x.dtype), (offset, x.strides))
    if (h5py := sys.modules.get("h5py")) and isinstance(x, h5py.Dataset) and x.file.mode == "r":
        return _Hdf5File(h5py.File, os.path.abspath(x.file.filename), x.name)
    return x


class _Reader:
    """All that Dask sees of a stored array, which it would otherwise copy or hash."""

    def __init__(self, source: Any, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.source, self.shape, self.dtype, self.ndim = source, shape, dtype, len(shape)

    def __getitem__(self, key: Any) -> np.ndarray:
        if isinstance(self.source, _MappedFile | _Hdf5File):
            return self.source.read(key)
        return np.asarray(self.source[key], self.dtype)

    def __reduce__(self) -> Any:
        return _Reader, (_for_workers(self.source), self.shape, self.dtype)


def opened(x: Any) -> Any:
    """A Dask array for an array in a file, the array in any other DataArray, or else `x`."""
    if is_labelled(x) and not is_stored(x):
        x = x.data
    if not is_stored(x) and mapping_of(x) is None:
        return x
    shape, dtype = tuple(map(int, x.shape)), x.dtype
    if getattr(x, "is_proxy", False) and shape:  # nibabel scales what it reads
        dtype = x[(slice(0),) * len(shape)].dtype
    return da.from_array(
        _Reader(getattr(x, "variable", x), shape, dtype),
        chunk_shape(shape, _stored_chunks(x)),
        name=False,
        fancy=False,
        meta=np.empty((0,) * len(shape), dtype),
    )
