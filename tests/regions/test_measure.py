import tracemalloc

import numpy as np
import pytest
from scipy import ndimage

import jitops as jo
from jitops._core.arrays.allocation import TooLargeError
from jitops._core.jit import threads as pool
from jitops.compat import ndimage as compat
from jitops.regions.measure import slots
from tests.regions import reference
from tests.support import threads

OF_SHAPE = ["area", "bbox", "centroid", "covariance"]
OF_IMAGE = "sum mean var std min max median argmin argmax weighted_centroid".split()


def assert_tables(got, want, tolerance=1e-9):
    assert got.keys() == want.keys()
    for name, column in want.items():
        if column.dtype.kind == "f":
            np.testing.assert_allclose(got[name], column, tolerance, tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(got[name], column, err_msg=name, strict=True)


def patches(rng, shape, values=4):
    """Runs of random lengths, which cross the ends of rows and of words."""
    size = np.prod(shape, dtype=int)
    flat = np.repeat(rng.integers(-1, values, size), rng.choice([1, 2, 7, 90], size))[:size]
    flat[-1] = 1
    return flat.astype(np.int32).reshape(shape)


def placed(device, x, order):
    return device.put(x) if order == "C" else device.put(x.T.copy()).T


@pytest.mark.parametrize("shape", [(320,), (3, 128), (70, 3), (5, 6, 7)])
@pytest.mark.parametrize("orders", ["CC", "FF", "FC", "CF"])
def test_every_column(device, shape, orders, rng):
    labels, spacing = patches(rng, shape), (0.5, 2, 3)[: len(shape)]
    for channels in ((), (2,)):
        image = rng.integers(1, 6, shape + channels).astype(float)  # with many ties
        options = {"properties": OF_SHAPE + OF_IMAGE, "spacing": spacing if channels else None}
        got = jo.region_stats(*map(placed, [device] * 2, (labels, image), orders), **options)
        assert_tables(device.get(got), reference.region_stats(labels, image, **options))


@pytest.mark.parametrize("count", [2, 5])
def test_threads(count, rng, monkeypatch):
    monkeypatch.setattr(pool, "GRAIN", 16)
    for shape in [(1280,), (40, 64), (500, 3), (11, 13, 17)]:
        labels, image = patches(rng, shape), rng.integers(1, 50, shape).astype(float)
        with threads(count):
            got = jo.region_stats(labels, image, properties=OF_SHAPE + OF_IMAGE)
            np.testing.assert_array_equal(jo.remove_small_regions(labels, 0), labels)
        assert_tables(got, reference.region_stats(labels, image, OF_SHAPE + OF_IMAGE))


def test_default_columns_in_order(rng):
    table = jo.region_stats(patches(rng, (4, 5)), rng.random((4, 5)))
    names = "label area bbox-0 bbox-1 bbox-2 bbox-3 centroid-0 centroid-1 sum mean var std min max"
    assert list(table) == names.split()
    assert all(column.flags.c_contiguous for column in table.values())


@pytest.mark.real_gpu
def test_against_scikit_image(device):
    skimage = pytest.importorskip("skimage")
    image = skimage.data.immunohistochemistry()[:200, :200].astype(float)
    labels = ndimage.label(image[..., 2] < 90)[0]
    names = {name: f"intensity_{name}" for name in ("mean", "min", "max", "std")}
    names |= {"weighted_centroid": "centroid_weighted"}
    names |= {name: name for name in ("label", "area", "bbox", "centroid")}
    want = skimage.measure.regionprops_table(labels, image, names.values(), spacing=(2, 0.3))
    got = device.call(jo.region_stats, labels, image, properties=list(names), spacing=(2, 0.3))
    assert len(got) == len(want)
    for key, column in got.items():
        name, dash, rest = key.partition("-")
        np.testing.assert_allclose(column, want[names[name] + dash + rest], 1e-9, 1e-9, err_msg=key)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "uint64"])
def test_integer_images_are_exact_and_do_not_overflow(device, dtype):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    image = np.array([high - 1, high, high, low + 1, low], dtype)
    labels, names = np.array([1, 1, 1, 2, 2], np.int32), ["sum", "min", "max", "argmin", "argmax"]
    got = device.call(jo.region_stats, labels, image, properties=[*names, "median"])
    assert_tables(got, reference.region_stats(labels, image, [*names, "median"]))


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 3e6), ("float64", 1e15)])
def test_variance_ignores_a_large_offset(device, dtype, offset, rng):
    labels, small = patches(rng, (20, 30)), rng.integers(0, 4, (20, 30))
    got = device.call(jo.region_stats, labels, (small + offset).astype(dtype), properties="var")
    assert_tables(got, reference.region_stats(labels, small, ["var"]), 1e-6)
    flat = device.call(jo.region_stats, labels, np.full((20, 30), 300.1, dtype), properties="std")
    assert not flat["std"].any()


def test_nan_and_infinity(device):
    labels = np.array([1, 1, 1, 2, 2, 2, 3, 3, 4, 4], np.int32)
    image = np.array([1, np.nan, 3, np.nan, 2, np.nan, np.inf, np.inf, -np.inf, np.inf])
    with np.errstate(invalid="ignore"):
        want = reference.region_stats(labels, image, OF_IMAGE[:-1])
    assert_tables(device.call(jo.region_stats, labels, image, properties=OF_IMAGE[:-1]), want)


def test_absent_labels(device):
    labels, image = np.array([1, 1, 3], np.int32), np.array([5.0, 6, 7])
    options = {"properties": OF_SHAPE + OF_IMAGE, "index": [2, 3, 2**40]}
    table = device.call(jo.region_stats, labels, image, **options)
    assert table.pop("label").tolist() == [2, 3, 2**40] and table["median"][1] == 7
    for name, column in table.items():
        fill = {"area": 0, "bbox": 0, "sum": 0, "argmin": -1, "argmax": -1}
        np.testing.assert_equal(column[::2], fill.get(name.partition("-")[0], np.nan), name)


@pytest.mark.parametrize("shape", [(0,), (3, 0), (2, 2)])
@pytest.mark.filterwarnings("error")
def test_no_regions(device, shape):
    labels, image, names = np.zeros(shape, np.int32), np.zeros(shape), OF_SHAPE + OF_IMAGE
    for index, rows in ((None, 0), ([], 0), (4, 1)):
        table = device.call(jo.region_stats, labels, image, properties=names, index=index)
        assert {column.shape for column in table.values()} == {(rows,)}
    assert jo.find_objects(device.put(labels)) == []


def test_no_axes(device):
    table = device.call(jo.region_stats, np.array(3), np.array(2.0), properties=OF_SHAPE + OF_IMAGE)
    assert (table["area"], table["median"]) == (1, 2) and "bbox-0" not in table


def test_sparse_ids(device):
    assert device.call(jo.region_stats, np.array([0, 2**40], np.uint64))["label"].tolist() == [
        2**40
    ]
    labels = np.array([2**64 - 1, 2**63 + 1, 2**63 + 1, 2**63, 1], np.uint64)
    table = device.call(jo.region_stats, labels, index=[2**63 + 1, 1, 2**63 + 2])
    assert table["area"].tolist() == [2, 1, 0]
    assert device.call(jo.region_stats, labels, index=[-1])["area"].tolist() == [0]
    assert device.call(jo.region_stats, labels[1:4])["label"].tolist() == [2**63, 2**63 + 1]
    signed = np.array([-(2**63), 2**63 - 1, -1])
    assert device.call(jo.region_stats, signed)["label"].tolist() == sorted(signed)


def test_many_sparse_ids(rng, monkeypatch):
    monkeypatch.setattr(slots, "_FIRST_TABLE_BITS", 3)
    for ids in (rng.integers(1, 2**64, 3000, np.uint64), np.arange(1, 3001, dtype=np.uint64) << 45):
        labels = rng.choice(ids, 20_000)
        table = jo.region_stats(labels, properties="area")
        np.testing.assert_equal(tuple(table.values()), np.unique(labels, return_counts=True))


def test_memory_follows_the_labels_present():
    labels = np.repeat(np.array([0, 2**31, 2**60], np.uint64), 100_000)
    jo.region_stats(labels)
    tracemalloc.start()
    jo.region_stats(labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < labels.nbytes / 4


def test_gradient_skips_the_background_and_absent_labels(device):
    labels = device.put(np.array([[1, 0], [1, 2]], np.int32).T.copy()).T

    def loss(image):
        return np.sum(jo.region_stats(labels, image, index=[1, 9, 2, 2])["mean"][::2])

    image = device.put(np.array([[1, np.nan], [2, 3]]))
    np.testing.assert_array_equal(device.get(jo.grad(loss)(image)), [[0.5, 0], [0.5, 1]])


def test_find_objects(device, rng):
    for shape in [(200,), (9, 14), (4, 5, 6)]:
        labels = patches(rng, shape, 12)
        for order in "CF":
            assert jo.find_objects(placed(device, labels, order)) == ndimage.find_objects(labels)
    with pytest.raises(TooLargeError, match="relabel"):
        jo.find_objects(device.put(np.array([2**50])))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"labels": np.ones((2, 3))}, TypeError, "labels must hold integers, got dtype float64"),
        ({"labels": np.ones((2, 3), bool)}, TypeError, "jitops.label"),
        ({"image": np.ones((3, 2))}, ValueError, r"image must have the labels' shape \(2, 3\)"),
        ({"properties": ["areas"]}, ValueError, "properties must be one of .* got 'areas'"),
        ({"properties": 3}, TypeError, "properties"),
        ({"properties": ["mean"]}, ValueError, "image must be given"),
        ({"index": [1.5]}, TypeError, "index must hold integers"),
        ({"index": [[1]]}, ValueError, "index"),
        ({"index": [-1, 2**63]}, ValueError, "index"),
        ({"spacing": (1, 1, 1)}, ValueError, "spacing"),
        ({"spacing": (1, 0)}, ValueError, "spacing"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        jo.region_stats(**{"labels": np.ones((2, 3), int), **arguments})


@pytest.mark.parametrize(("dtype", "offset"), [("int64", -(2**62)), ("uint64", 2**63 + 2**32 - 2)])
def test_variance_of_long_integers_keeps_their_last_digits(device, dtype, offset, rng):
    labels, small = patches(rng, (20, 30)), rng.integers(0, 4, (20, 30))
    image = small.astype(dtype) + np.array(offset, dtype)
    got = device.call(jo.region_stats, labels, image, properties="var")
    assert_tables(got, reference.region_stats(labels, small, ["var"]), 1e-6)


def test_true_is_1_whatever_its_byte():
    mask, labels = np.uint8([255, 1, 0, 255]).view(bool), np.int32([1, 1, 1, 2])
    table = jo.region_stats(labels, mask, properties=["sum", "argmax"])
    assert table["sum"].tolist() == [2, 1] and table["argmax-0"].tolist() == [0, 3]
    assert compat.sum_labels([1, 2, 4, 8], mask, [1, 0]).tolist() == [11, 4]
    assert jo.label(mask, background=True)[0].tolist() == [0, 0, 1, 0]
    assert jo.label(mask, background=None, by_value=True)[0].tolist() == [1, 1, 2, 3]


@pytest.mark.parametrize("count", [2, 7])
@pytest.mark.parametrize("regions", [60, 3000])
def test_threads_share_the_rows_of_small_regions(count, regions, rng, monkeypatch):
    monkeypatch.setattr(pool, "GRAIN", 16)
    labels, image = rng.integers(regions, size=(20, 30), dtype=np.int32), rng.random((20, 30))
    with threads(count):
        got = jo.region_stats(labels, image, properties=OF_SHAPE + OF_IMAGE)
    assert_tables(got, reference.region_stats(labels, image, OF_SHAPE + OF_IMAGE))
