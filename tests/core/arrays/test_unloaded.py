"""What the ops in memory do with arrays that are not."""

import warnings

import numpy as np
import pytest

import jitops as jo
import jitops.dask

da, xr, zarr = map(pytest.importorskip, ("dask.array", "xarray", "zarr"))
VAST = (16384,) * 3
MASK = np.array([[1, 0, 1], [1, 0, 0]], np.uint8)


def unreadable(shape):
    def fail(_):
        raise AssertionError("a chunk was computed")

    return da.zeros(shape, chunks=4096).map_blocks(fail, meta=np.zeros(0, np.uint8))


def test_a_dask_array_is_pointed_only_to_a_function_that_exists():
    x = unreadable((3, 3))
    with pytest.raises(
        TypeError, match=r"^image must be in memory.*use jitops\.dask\.region_stats,"
    ):
        jo.region_stats(np.ones((3, 3), np.int32), x)
    for function in (jo.softmax, jo.distance_transform, jo.Variable):
        with pytest.raises(TypeError, match=r"got a Dask array: call \.compute\(\) first$"):
            function(x)


@pytest.mark.parametrize(
    "wrap",
    [xr.DataArray, list, lambda x: [list(row) for row in x], lambda x: tuple(xr.DataArray(x))],
    ids=["DataArray", "list", "nested", "DataArrays"],
)
def test_a_wrapped_dask_array_is_computed_with_one_warning(wrap):
    wrapped = wrap(da.from_array(MASK, (1, 2)))
    with pytest.warns(UserWarning, match=r"^image is a .* use jitops\.dask\.label, or") as seen:
        labels, count = jo.label(wrapped)
    assert (labels.tolist(), count) == ([[1, 0, 2], [1, 0, 0]], 2)
    assert [each.filename for each in seen] == [__file__]


def test_a_lazy_number_among_plain_ones():
    with pytest.warns(UserWarning, match=r"computed whole: call \.compute\(\) first$"):
        assert jo.softmax([[1.0, 1.0], [1.0, da.ones(3).max()]]).tolist() == [[0.5, 0.5]] * 2


def test_a_list_of_masked_dask_arrays_is_refused():
    with pytest.raises(TypeError, match="x must not be a masked array"):
        jo.moments([da.ma.masked_equal(da.arange(3), 1)])


@pytest.mark.parametrize("kind", ["zarr", "h5py", "list", "lazy", "opened", "transposed"])
def test_what_exceeds_the_memory_is_refused_unread(kind, tmp_path):
    labels = np.ones((1, 1, 1), np.int32)
    if kind == "h5py":
        file = pytest.importorskip("h5py").File(tmp_path / "vast.h5", "w")
        image = file.create_dataset("x", VAST, np.uint8, chunks=(64,) * 3)
    elif kind in ("list", "lazy"):
        image = (
            [unreadable((2**15,) * 2)] * 4096 if kind == "list" else xr.DataArray(unreadable(VAST))
        )
    else:
        options = {"shape": VAST, "dtype": "u1", "dimension_names": list("zyx")}
        image = zarr.open_group(tmp_path, mode="w").create_array("x0", **options)
        if kind != "zarr":
            image = xr.open_zarr(tmp_path, chunks=None, consolidated=False)["x0"]
            labels = xr.DataArray(labels, dims=list("zyx" if kind == "opened" else "xyz"))
    message = r"^image must fit in memory.* 4,096\.0 GiB in .*use jitops\.dask\.region_stats"
    with warnings.catch_warnings(action="error"), pytest.raises(TypeError, match=message):
        jo.region_stats(labels, image)


def test_a_bare_netcdf_variable(tmp_path):
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "a.nc", "w") as file:
        axes = [file.createDimension(f"d{i}", n) for i, n in enumerate(VAST + MASK.shape)]
        vast = file.createVariable("vast", "u1", axes[:3], chunksizes=(64, 64, 64))
        small = file.createVariable("small", "i4", axes[3:])
        small[...] = MASK
        for image in (vast, [vast, vast]):
            for label in (jo.label, jitops.dask.label):
                with (
                    pytest.raises(TypeError, match="must fit in memory.*netCDF4.*open_dataset"),
                    warnings.catch_warnings(action="ignore"),
                ):
                    label(image)
        with pytest.warns(UserWarning, match="cannot be read in chunks.*open_dataset") as caught:
            count = jitops.dask.label(small)[1]
        assert count.compute() == 2 and caught[0].filename == __file__


def test_small_stores_are_read_in_silence(tmp_path):
    xr.DataArray(MASK, name="mask").to_zarr(tmp_path, consolidated=False)
    opened = xr.open_zarr(tmp_path, chunks=None, consolidated=False)["mask"]
    stored = zarr.open_array(tmp_path / "mask")
    with warnings.catch_warnings(action="error"):
        assert [jo.label(x)[1] for x in (stored, opened, [stored, stored])] == [2, 2, 2]
