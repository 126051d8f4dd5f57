"""Arrays in files, and DataArrays, as input."""

import math
import pickle
import tracemalloc

import dask.array as da
import numpy as np
import pytest
import zarr
from scipy import ndimage

import jitops as jo
import jitops.dask as jd
from jitops.dask import stores
from tests.dask.common import assert_same, blobs, computed, never_computed

LARGE = (1024, 1024, 512)


def as_memmap(path, x):
    np.save(path / "x.npy", np.pad(x.T, 1))
    return np.load(path / "x.npy", "r")[1:-1, 1:-1, 1:-1].T


def as_hdf5(path, x, **options):
    h5py = pytest.importorskip("h5py")
    with h5py.File(path / "x.h5", "w") as file:
        file.create_dataset("group/x", data=x, **options)
    return h5py.File(path / "x.h5")["group/x"]


def as_nifti(path, x):
    """Stored as integers, which reading scales."""
    nibabel = pytest.importorskip("nibabel")
    image = nibabel.Nifti1Image((2 * x).astype(np.int16), np.eye(4))
    image.header.set_slope_inter(0.5, 0)
    image.to_filename(path / "x.nii")
    return nibabel.load(path / "x.nii").dataobj


def as_dataarray(path, x):
    xr = pytest.importorskip("xarray")
    zarr.open_group(path).create_array("v", data=x, chunks=(3, 4, 5), dimension_names=list("zyx"))
    return xr.open_zarr(path, chunks=None, consolidated=False, mask_and_scale=False)["v"]


STORES = {
    "memmap": as_memmap,
    "reversed view": lambda path, x: np.asarray(as_memmap(path, x[::-1]))[::-1],
    "mapped DataArray": lambda path, x: pytest.importorskip("xarray").DataArray(as_memmap(path, x)),
    "zarr": lambda path, x: zarr.create_array(path, data=x, chunks=(3, 4, 5)),
    "contiguous hdf5": as_hdf5,
    "chunked hdf5": lambda path, x: as_hdf5(path, x.astype(">f8"), chunks=(3, 4, 5)),
    "nifti": as_nifti,
    "opened DataArray": as_dataarray,
}


@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
def test_each_store_is_cut_and_travels_as_its_path(store, rng, tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "_AIM", 4000)
    x = 1.5 * blobs(rng, (20, 30, 40))
    stored = store(tmp_path, x)
    mean, _ = jd.moments(stored, axis=())
    assert mean.npartitions >= 6
    readers = [node for node in dict(mean.dask).values() if isinstance(node, stores._Reader)]
    assert readers and len(pickle.dumps(readers)) < x.nbytes / 20
    assert_same(computed(pickle.loads(pickle.dumps(mean))), x)
    assert_same(computed(jd.label(stored), "threads"), ndimage.label(x))


def test_changes_that_are_not_in_the_file_travel_too(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(4))
    (private := np.load(tmp_path / "x.npy", "c"))[:] = 3
    assert computed(pickle.loads(pickle.dumps(jd.moments(private)[0]))) == 3


@pytest.mark.parametrize("kind", ["memmap", "hdf5", "zarr", "shards"])
def test_large_files_get_moderate_chunks_and_are_not_read(kind, tmp_path):
    unit = 1
    if kind == "memmap":
        stored = np.memmap(tmp_path / "x", np.uint8, "w+", shape=LARGE)
    elif kind == "hdf5":
        file = pytest.importorskip("h5py").File(tmp_path / "x.h5", "w")
        stored = file.create_dataset("x", LARGE, np.uint8)
    else:
        shards, unit = ((100,) * 3, 100) if kind == "shards" else (None, 50)
        stored = zarr.create_array(
            tmp_path, shape=LARGE, dtype="u1", chunks=(50,) * 3, shards=shards
        )
    jd.label(np.ones((2, 2, 2), np.uint8))
    tracemalloc.start()
    try:
        sizes = jd.label(stored)[0].chunksize
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
    assert 2**20 <= math.prod(sizes) <= 2**25 and not any(size % unit for size in sizes)


@pytest.mark.parametrize(
    ("shape", "stored", "want"),
    [
        ((2048,) * 3, (64,) * 3, (128, 256, 256)),
        ((900, 3, 4000, 4000), (1, 1, 4000, 4000), (1, 1, 4000, 4000)),
        ((9000, 9000), (9000, 9000), (4500, 4500)),
        ((10**9, 3), None, (2**21, 3)),
        ((5, 0), None, (5, 1)),
    ],
)
def test_chunk_shapes(shape, stored, want):
    assert stores.chunk_shape(shape, stored) == want


def test_dataarrays_keep_their_chunks_and_are_paired_by_name(rng, tmp_path):
    xr = pytest.importorskip("xarray")
    waiting = xr.DataArray(never_computed((6, 4), chunks=(4, 3)), dims=["t", "x"])
    assert jd.label(waiting, axes="x")[0].chunks == waiting.chunks
    x, labels = rng.random((6, 6, 6)), rng.integers(0, 3, (6, 6), np.int32)
    image, named = (
        as_dataarray(tmp_path, x),
        xr.DataArray(da.from_array(labels, 4), dims=["x", "y"]),
    )
    assert_same(computed(jd.region_stats(named, image)), jo.region_stats(labels, x.T), 1e-12)
    got = computed(jd.segment_sum(image, named, 3, axis="y"))
    assert_same(got, jo.segment_sum(x, labels.T, 3, axis=1), 1e-12)
    got = computed(jd.moments(image, "z", weights=image.isel(x=0).T)[0])
    assert_same(got, (x * x[..., :1]).sum(0) / x[..., :1].sum(0), 1e-12)
    with pytest.raises(ValueError, match="axes must name dimensions of labels"):
        jd.expand_labels(named, 1, axes="z")
