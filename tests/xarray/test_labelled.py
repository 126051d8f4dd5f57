"""jitops.xarray, against the ops on plain arrays and xarray's own reductions."""

import contextlib
import inspect
import pickle
import runpy
import tempfile

import numpy as np
import pytest

import jitops as jo
from jitops._core import tree
from tests.support import ROOT, run_python

xr, dask = pytest.importorskip("xarray"), pytest.importorskip("dask")
jx, jd = pytest.importorskip("jitops.xarray"), pytest.importorskip("jitops.dask")
COORDS = {
    "time": np.array(["2024-01-01", "2024-01-03"], "datetime64[ns]"),
    "y": np.linspace(3, 0, 7),
    "x": np.arange(8) * 0.25,
}
RNG = np.random.default_rng(0)
LABELS = xr.DataArray(
    RNG.integers(-3, 5, (2, 7, 8), np.int32).clip(0), COORDS, name="cells", attrs={"well": "B2"}
).assign_coords(plate=4, row=("y", list("abcdefg")))
IMAGE = xr.DataArray(RNG.random((2, 2, 7, 8)), {"channel": ["dapi", "gfp"]} | COORDS)
FIELD = LABELS.copy(data=IMAGE[0].values)
lazy_or_not = pytest.mark.parametrize("lazy", [False, True], ids=["in memory", "lazy"])


def given(x, lazy):
    return x.chunk(dict.fromkeys(x.dims, 4)) if lazy else x


def test_it_holds_the_functions_of_jitops_dask_with_their_parameters():
    assert set(jx.__all__) == {*jd.__all__, *jo.regions.__all__}
    for name in jx.__all__:
        ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (jx, jo))
        assert list(ours) == [each for each in theirs if each != "out"]
        assert pickle.loads(pickle.dumps(getattr(jx, name))) is getattr(jx, name)


IMAGE_OPS = {
    **dict.fromkeys(["clear_border", "keep_largest_regions", "find_boundaries", "fill_holes"], ()),
    **dict.fromkeys(["erode", "dilate", "opening", "closing", "local_maxima", "label"], ()),
    "remove_small_regions": (6,),
    "expand_labels": (1,),
    "relabel": (),
    "remap": ([1, 2], [2, 1]),
    "keep_labels": ([3],),
}


@lazy_or_not
@pytest.mark.parametrize("name", IMAGE_OPS)
def test_images_keep_their_labels(name, lazy):
    takes_axes = "axes" in inspect.signature(getattr(jo, name)).parameters
    ours, theirs = ({"axes": axes} if takes_axes else {} for axes in (("x", "y"), (2, 1)))
    got = tree.leaves(getattr(jx, name)(given(LABELS, lazy), *IMAGE_OPS[name], **ours))[0]
    want = tree.leaves(getattr(jo, name)(LABELS.values, *IMAGE_OPS[name], **theirs))[0]
    assert (got.chunks is not None) == lazy
    xr.testing.assert_identical(got.compute(), LABELS.copy(data=want))


@lazy_or_not
def test_the_count_has_the_batchs_coordinates(lazy):
    _, count = jx.label(given(LABELS, lazy), axes=["y", "x"], wrap={"x": True})
    want = jo.label(LABELS.values, axes=(1, 2), wrap=(False, True))[1]
    coords = {"time": COORDS["time"], "plate": 4}
    xr.testing.assert_identical(count.compute(), xr.DataArray(want, coords, "time", "count"))
    assert int(jx.label(given(LABELS, lazy))[1]) == jo.label(LABELS.values)[1]


def test_the_encoding_of_an_image_does_not_reach_its_labels(tmp_path):
    (image := LABELS.drop_vars("row")).encoding = {"dtype": "int8", "scale_factor": 100.0}
    labels, _ = jx.label(image)
    labels.to_zarr(tmp_path, consolidated=False)
    xr.testing.assert_equal(xr.open_zarr(tmp_path, consolidated=False)["cells"].compute(), labels)


@lazy_or_not
def test_a_table_has_a_row_for_each_time_and_region(lazy):
    names = ["area", "bbox", "centroid", "covariance", "intensity_mean", "argmax"]
    options = {"properties": names, "axes": ("y", "x"), "spacing": "coords"}
    (got,) = dask.compute(jx.region_stats(LABELS, given(IMAGE.T, lazy), **options))
    options |= {"axes": (1, 2), "spacing": (0.5, 0.25)}
    want = jo.region_stats(LABELS.values, np.moveaxis(IMAGE.values, 0, -1), **options)
    assert " ".join(got) == (
        "time label area bbox-y-start bbox-x-start bbox-y-stop bbox-x-stop centroid-y centroid-x "
        "covariance-y-y covariance-y-x covariance-x-y covariance-x-x intensity_mean-dapi "
        "intensity_mean-gfp argmax-y-dapi argmax-y-gfp argmax-x-dapi argmax-x-gfp"
    )
    np.testing.assert_array_equal(got.pop("time"), COORDS["time"][want.pop("batch-0")], strict=True)
    np.testing.assert_allclose(list(got.values()), list(want.values()), 1e-12, 1e-14)
    means = IMAGE.where(LABELS == 1).mean(["y", "x"]).sel(channel="gfp")
    np.testing.assert_allclose(got["intensity_mean-gfp"][got["label"] == 1], means)


@lazy_or_not
def test_the_other_tables_and_lists(lazy):
    labels, plain = given(LABELS, lazy), LABELS.values
    spacing, boxes = {"x": 2, "y": 3}, xr.DataArray(np.array([[0.0, 0, 2, 2], [0, 0, 2, 2.1]]))
    got = dask.compute(
        jx.contacts(labels.drop_vars("time"), axes=("y", "x"), spacing=spacing),
        jx.label_overlap(labels[0], labels[1].T),
        jx.nms(given(boxes, lazy), xr.DataArray([0.1, 0.9]), 0.5),
        jx.find_objects(labels),
    )
    want = jo.contacts(plain, axes=(1, 2), spacing=(3, 2))
    want = {"time": want.pop("batch-0")} | want
    np.testing.assert_equal(got, (want, jo.label_overlap(*plain), [1], jo.find_objects(plain)))


@lazy_or_not
def test_moments_match_xarrays(lazy):
    weights = FIELD.isel(time=0, x=0, drop=True)
    mean, var = jx.moments(given(FIELD, lazy), ("y", "time"), weights=weights)
    weighted = FIELD.weighted(weights)
    xr.testing.assert_allclose(mean, weighted.mean(("y", "time")))
    xr.testing.assert_allclose(var, weighted.var(("y", "time")))
    assert (mean.attrs, mean.name) == (FIELD.attrs, FIELD.name)
    kept, _ = jx.moments(given(FIELD, lazy), "y", keepdims=True)
    xr.testing.assert_allclose(kept, FIELD.mean("y", keepdims=True))


@lazy_or_not
def test_segments_lie_along_the_dimensions_of_their_ids(lazy):
    data, ids = given(FIELD, lazy), LABELS.isel(y=0, drop=True).T  # not neighbours in the data
    got = jx.segment_sum(data, ids, 5)
    want = xr.concat([FIELD.where(ids == k).sum(ids.dims) for k in range(5)], "segment")
    xr.testing.assert_allclose(got, want)
    shares = jx.segment_softmax(data, ids, 5)
    assert shares.dims == FIELD.dims
    xr.testing.assert_allclose(shares.where(ids == 0).sum(ids.dims), xr.ones_like(want[0]))
    for name in (name for name in jx.__all__ if name.startswith("segment_") and not lazy):
        got = getattr(jx, name)(FIELD, [0, 1, 0, 0, 1, 1, 0], axis="y")
        np.testing.assert_array_equal(
            got, getattr(jo, name)(FIELD.values, [0, 1, 0, 0, 1, 1, 0], axis=1)
        )


def test_ops_that_need_the_whole_image():
    plain, axes = LABELS.values, ("x", "y")
    far, nearest = jx.distance_transform(LABELS, axes=axes, spacing="coords", return_indices=True)
    want = jo.distance_transform(plain, axes=(2, 1), spacing=(0.25, 0.5), return_indices=True)
    xr.testing.assert_identical(far, LABELS.copy(data=want[0]))
    np.testing.assert_array_equal(nearest.sel(axis="y"), want[1][1])
    np.testing.assert_array_equal(jx.watershed(FIELD, LABELS.T), jo.watershed(FIELD.values, plain))
    np.testing.assert_equal(jx.match_labels(LABELS, LABELS.T), jo.match_labels(plain, plain))
    with pytest.raises(TypeError, match=r"markers must be in memory, as watershed .* \.compute"):
        jx.watershed(FIELD, LABELS.chunk())


def test_options_by_dimension():
    plain, line = LABELS.values[0], xr.DataArray([[1, 1, 1]], dims=["x", "y"])
    got = jx.dilate(LABELS[0], structure=line)
    np.testing.assert_array_equal(got, jo.dilate(plain, structure=[[1], [1], [1]]))
    got = jx.local_maxima(LABELS[0], min_distance={"x": 3, "y": 0})
    np.testing.assert_array_equal(got, jo.local_maxima(plain, min_distance=(0, 3)))
    rounded = xr.DataArray(np.ones(500, np.int32), {"x": (100 + np.arange(500) / 10).astype("f4")})
    assert jx.region_stats(rounded, spacing="coords")["area"] == pytest.approx(50)


def test_a_dataarray_of_the_devices_arrays(device):
    got, _ = jx.label(xr.DataArray(device.put(LABELS.values[0]), dims=["y", "x"]), axes="x")
    np.testing.assert_array_equal(device.get(got.data), jo.label(LABELS.values[0], axes=1)[0])


def test_a_file_that_exceeds_the_memory_is_taken_lazily(tmp_path):
    options = {"shape": (2**11, 2**31), "chunks": (2**11, 2**14), "dimension_names": ["y", "x"]}
    pytest.importorskip("zarr").open_group(tmp_path).create_array("v", dtype="u1", **options)
    vast = xr.open_zarr(tmp_path, chunks=None, consolidated=False)["v"][:, : 2**27]
    assert jx.keep_labels(vast, [1]).data.chunksize == (2**11, 2**14)


@lazy_or_not
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: jx.label_overlap(x, x.rename(x="z")),
            r"b must have the dimensions of a.*\.rename",
        ),
        (lambda x: jx.region_stats(x, IMAGE[:, 0]), "image must have channels at most beside"),
        (lambda x: jx.moments(x, weights=IMAGE), "weights must have only dimensions of x"),
        (lambda x: jx.local_maxima(x, mask=x[:, 1:]), "mask must have the size of image along 'y'"),
        (lambda x: jx.label_overlap(x, x[:, ::-1]), "coordinates of a along 'y'.*xarray.align"),
        (lambda x: jx.label(x, axes="z"), r"which has \('time', 'y', 'x'\), got 'z'"),
        (lambda x: jx.erode(x, spacing="coords"), "'time', got dtype datetime64.*out of axes"),
        (lambda x: jx.erode(x[0, [0, 1, 3]], spacing="coords"), "'y', got steps from -1 to -0.5"),
        (lambda x: jx.erode(x[0].drop_vars("x"), spacing="coords"), "'x', got none"),
        (lambda x: jx.erode(x[0, :1], spacing="coords"), "'y', got fewer than two"),
        (lambda x: jx.erode(x, spacing="auto"), 'spacing must be numbers, a dict or "coords"'),
        (lambda x: jx.erode(x, spacing={"x": 1}), "spacing must have the spatial dimensions"),
        (lambda x: jx.erode(x, structure=x[0].compute()), "structure must have the spatial"),
        (lambda x: jx.contacts(x.rename(time="a"), axes=("y", "x")), "got 'a' twice"),
        (lambda x: jx.segment_sum(x.rename(y="segment"), [0, 1], 2), "leave the dimension name"),
    ],
)
def test_what_does_not_match(call, message, lazy):
    with pytest.raises(ValueError, match=message):
        call(given(LABELS, lazy))


def test_only_dataarrays_lead():
    with pytest.raises(TypeError, match="image must be a DataArray, got Dataset"):
        jx.label(LABELS.to_dataset())


@pytest.mark.slow
def test_it_works_in_memory_without_dask():
    program = """
        import sys
        sys.modules["dask"] = None
        import xarray, jitops.xarray
        print(int(jitops.xarray.label(xarray.DataArray([True, False, True]))[1]))
    """
    assert run_python(program) == "2"


@pytest.mark.slow
def test_the_example_of_a_time_series(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryDirectory", lambda: contextlib.nullcontext(tmp_path))
    table = runpy.run_path(ROOT / "docs/examples/time_series.py", run_name="__main__")["cells"]
    assert "100% Completed" in capsys.readouterr().out
    cells, movie = (
        xr.open_zarr(tmp_path / f"{name}.zarr", consolidated=False)[name].compute()
        for name in ("cells", "movie")
    )
    reporter = movie.sel(channel="gfp")
    pixels = xr.Dataset({"label": cells, "gfp": reporter}).to_dataframe().query("label > 0")
    want = pixels.groupby(["time", "label"])["gfp"].agg(["size", "mean"]).reset_index()
    assert len(want) == 4 * 64
    want["size"] = want["size"] * 0.25
    np.testing.assert_allclose(table[["time", "label", "area", "mean-gfp"]], want, 1e-5)
