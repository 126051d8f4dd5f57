"""Labeling on one cluster of worker processes. Every time includes building the graph."""

import functools
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import jitops as jo
from benchmarks.dask_out_of_core import local_client
from benchmarks.races import HELD, Heat, row
from benchmarks.races.regions import RANKS, same_regions
from benchmarks.regions import blobs


@functools.cache
def _client():
    HELD.callback(_client.cache_clear)
    HELD.enter_context(mock.patch.dict(os.environ))  # a cluster sets OMP_NUM_THREADS here too
    return HELD.enter_context(local_client())


def _zarr_to_zarr(label, image, chunks):
    """A call that labels a stored copy of `image` into another store, and returns that store."""
    import dask.array as da
    import zarr

    client, folder = _client(), Path(HELD.enter_context(tempfile.TemporaryDirectory()))
    source = zarr.create_array(folder / "mask", data=image, chunks=chunks)
    target = zarr.create_array(folder / "labels", shape=image.shape, chunks=chunks, dtype=np.int32)

    def call():
        label(da.from_zarr(source))[0].store(target, lock=False, scheduler=client)
        return target

    return call


@row("dask label, 256³, blobs, 6-connected", 5, args=((256, 256, 256), 128, 6))
@row("dask label, 256³, blobs, 26-connected", 5, args=((256, 256, 256), 128, 26))
@row("dask label, 4096², blobs, 8-connected", 5, args=((4096, 4096), 1024, 8))
def against_dask_image(shape, side, neighbours):
    from dask_image import ndmeasure
    from scipy import ndimage

    import jitops.dask

    structure = ndimage.generate_binary_structure(len(shape), RANKS[neighbours])
    ours, theirs = (
        _zarr_to_zarr(functools.partial(label, structure=structure), image, (side,) * len(shape))
        for image in [blobs(shape)]
        for label in (jitops.dask.label, ndmeasure.label)
    )

    def check(ours, theirs):
        labels = ours[:]
        return same_regions((labels, labels.max()), theirs[:])

    return Heat(ours, {"dask-image": theirs}, check)


@row("dask label, 320 chunks against ten times 32", 10 / 13)
def ten_times_the_chunks():
    """The chunks are small, so that the graph and the scheduler take most of the time."""
    import jitops.dask

    image = blobs((640, 128, 128))
    few, many = (_zarr_to_zarr(jitops.dask.label, x, (32,) * 3) for x in (image[:64], image))
    return Heat(
        many,
        {"ten of a tenth": lambda: [few() for _ in range(10)]},
        lambda ours, _: np.array_equal(ours[:], jo.label(image)[0]),
    )
