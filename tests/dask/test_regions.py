"""`region_stats` and `remove_small_regions`, against SciPy and the ops in memory."""

import dask.array as da
import numpy as np
import pytest
from scipy import ndimage

import jitops as jo
import jitops.dask as jd
from tests.dask.common import assert_same, blobs, computed, never_computed, scattered

MERGEABLE = ["area", "bbox", "centroid", "covariance", "sum", "mean", "var", "std", "min", "max"]
MERGEABLE += ["argmin", "argmax", "weighted_centroid"]


def check(rng, labels, image=None, **options):
    lazy = [None if x is None else scattered(rng, x) for x in (labels, image)]
    got = computed(jd.region_stats(*lazy, **options))
    with np.errstate(all="ignore"):
        assert_same(got, jo.region_stats(labels, image, **options), 1e-11, 1e-12)
    return got


def test_the_default_columns_match_scipy(rng):
    labels, count = ndimage.label(blobs(rng, (40, 50)))
    image, index = rng.random(labels.shape), np.arange(1, count + 1)
    lazy = jd.region_stats(da.from_array(labels, 7), da.from_array(image, 11))
    table = computed(lazy, "threads")
    boxes = ndimage.find_objects(labels)
    assert table["label"].tolist() == index.tolist()
    assert table["area"].tolist() == np.bincount(labels.ravel())[1:].tolist()
    assert table["bbox-1"].tolist() == [box[1].start for box in boxes]
    assert table["bbox-2"].tolist() == [box[0].stop for box in boxes]
    centres = np.array(ndimage.center_of_mass(labels > 0, labels, index))
    assert_same(table["centroid-1"], centres[:, 1], 1e-12)
    for name, function in {"mean": ndimage.mean, "var": ndimage.variance}.items():
        assert_same(table[name], function(image, labels, index), 1e-11, 1e-15)


@pytest.mark.parametrize(("shape", "channels"), [((9, 11), ()), ((9, 11), (2,)), ((4, 5, 6), ())])
def test_every_mergeable_column(shape, channels, rng):
    for _ in range(3):
        labels = rng.choice(np.array([0, -4, 3, 900], np.int32), shape)
        image = rng.integers(-3, 5, shape + channels) + 0.25  # with ties
        check(rng, labels, image, properties=MERGEABLE)
        check(rng, labels, image, properties=MERGEABLE, spacing=rng.random(len(shape)) + 1)


@pytest.mark.parametrize("name", ["label", *MERGEABLE])
def test_each_column_alone(name, rng):
    labels = rng.integers(0, 4, (6, 7), np.int32)
    check(rng, labels, rng.random((6, 7)), properties=name, spacing=2)


@pytest.mark.parametrize("dtype", ["f2", ">f4", "u1"])
def test_the_dtypes_follow_the_image(dtype, rng):
    labels = rng.integers(0, 4, (6, 7)).astype(">i4")
    check(rng, labels, rng.uniform(0, 200, (6, 7)).astype(dtype), index=[2, 8])


@pytest.mark.parametrize("index", [[3, 7, 1, 3], [0, 2], 2, [], [2**40, 1]], ids=str)
def test_an_index_with_repeats_zero_and_absent_labels(index, rng):
    labels = rng.integers(0, 4, (6, 7), np.int32)
    check(rng, labels, rng.random((6, 7)), properties=MERGEABLE, index=index)


def test_a_lazy_index(rng):
    labels, index = rng.integers(0, 4, (6, 7), np.int32), np.array([3, 0, 9])
    got = jd.region_stats(scattered(rng, labels), index=da.from_array(index, 1))
    assert_same(computed(got), jo.region_stats(labels, index=index), 1e-12)


def test_nan_infinity_and_sums_that_cancel_within_a_chunk(rng):
    labels = np.repeat(np.arange(1, 4, dtype=np.int32), 4).reshape(3, 4)
    image = np.array([[1, np.nan, 5, np.nan], [1, np.inf, 3, 2], [1, -1, 2, 3]])
    got = computed(jd.region_stats(da.from_array(labels, 2), image, properties=MERGEABLE))
    with np.errstate(all="ignore"):
        assert_same(got, jo.region_stats(labels, image, properties=MERGEABLE), 1e-12)


def test_memory_does_not_follow_the_largest_label(rng):
    labels = np.array([[0, 2**63 + 1, 2**63], [2**40, 2**63 + 1, 0]], np.uint64)
    assert check(rng, labels)["area"].tolist() == [1, 1, 2]
    got = computed(jd.remove_small_regions(da.from_array(labels, 1), 2))
    assert_same(got, labels * (labels == 2**63 + 1))


@pytest.mark.parametrize("shape", [(4, 5), (0, 3), ()], ids=str)
def test_no_regions(shape, rng):
    labels = np.zeros(shape, np.int32)
    check(rng, labels, np.ones(shape), properties=MERGEABLE)
    check(rng, labels, np.ones(shape), index=[1])
    assert_same(computed(jd.remove_small_regions(scattered(rng, labels), 2)), labels)


@pytest.mark.parametrize("min_size", [0, 3, 7.5, np.inf])
def test_sizes_count_across_chunks(min_size, rng):
    labels = ndimage.label(rng.random((20, 30)) < 0.45)[0]
    want = labels * (np.bincount(labels.ravel()) >= min_size)[labels]
    assert_same(computed(jd.remove_small_regions(da.from_array(labels, (3, 7)), min_size)), want)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jd.region_stats(x, x, properties="median"), ValueError, "cannot be merged"),
        (lambda x: jd.region_stats(x, properties="mean"), ValueError, "image must be given"),
        (lambda x: jd.region_stats(x, properties="girth"), ValueError, "properties"),
        (lambda x: jd.region_stats(x, x[:2]), ValueError, r"the labels' shape \(4, 4\)"),
        (lambda x: jd.region_stats(x, spacing=[1, 2, 3]), ValueError, "spacing"),
        (lambda x: jd.region_stats(x, index=[0.5]), TypeError, "index"),
        (lambda x: jd.region_stats(x, index=[[1]]), ValueError, "index"),
        (lambda x: jd.region_stats(x > 0), TypeError, "labels must hold integers"),
        (lambda x: jd.remove_small_regions(x / 2, 2), TypeError, "labels must hold integers"),
        (lambda x: jd.remove_small_regions(x, -1), ValueError, "min_size"),
    ],
)
def test_bad_arguments_raise_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call(never_computed((4, 4), np.int32))


def test_a_batch(rng):
    mask, image, axes = rng.random((2, 7, 3, 6)) < 0.4, rng.random((2, 7, 3, 6)), (3, 1)
    got = computed(jd.label(scattered(rng, mask), axes=axes, unique=True))
    assert_same(got, jo.label(mask, axes=axes, unique=True))
    labels, _ = jo.label(mask, axes=axes)
    got = computed(jd.remove_small_regions(scattered(rng, labels), 2, axes=axes))
    assert_same(got, jo.remove_small_regions(labels, 2, axes=axes))
    names = ["num_pixels", "area", "centroid_weighted", "intensity_mean"]
    for index in (None, [2, 1]):
        check(rng, labels, image, axes=axes, properties=names, spacing=(2, 3), index=index)
    check(rng, labels[:0], axes=axes)
    with pytest.raises(ValueError, match="too narrow for 300 regions"):
        computed(jd.label(da.ones((300, 1), chunks=200), axes=1, unique=True, dtype=np.uint8))
    check(rng, labels, image, axes=axes, properties=MERGEABLE)
    check(rng, labels, np.stack([image, -image], -1), axes=(2, 0), properties=MERGEABLE, index=[0])


SHAPES = ["equivalent_diameter_area", "extent", "axis_major_length", "axis_minor_length"]
SHAPES += ["euler_number"]
FLAT_SHAPES = [*SHAPES, "eccentricity", "orientation", "perimeter", "perimeter_crofton"]
FLAT_SHAPES += ["area_convex", "solidity", "feret_diameter_max"]


def test_shapes_match_scikit_image(rng):
    measure = pytest.importorskip("skimage.measure")
    labels = ndimage.label(blobs(rng, (40, 50)))[0]
    names = [name for name in FLAT_SHAPES if name != "orientation"]  # which a square lacks
    got = computed(jd.region_stats(da.from_array(labels, (7, 9)), properties=names))
    for name, column in measure.regionprops_table(labels, properties=names).items():
        np.testing.assert_allclose(got[name], column, 1e-9, 1e-6, err_msg=name)


@pytest.mark.filterwarnings("error::UserWarning")  # 255 alone in a chunk is no mask
def test_shapes_in_any_chunks(rng):
    for _ in range(3):
        labels = rng.choice(np.array([0, 255, 7], np.int32), (2, 11, 13), p=[0.2, 0.7, 0.1])
        check(rng, labels[0], properties=FLAT_SHAPES)
        check(rng, labels, properties=FLAT_SHAPES, axes=(2, 1), spacing=0.5, index=[7, 3, 0, 255])
        check(rng, labels, properties=[*SHAPES, "surface_area"], spacing=(3, 1, 2))
    for name in FLAT_SHAPES:
        check(rng, labels[0], properties=name, index=[7])
    check(rng, labels[0, :0], properties=FLAT_SHAPES)


def test_a_square_far_from_the_origin_stays_round():
    labels = np.zeros((6, 2_000_000), np.int32)
    labels[:3, -3:], labels[3:, -6:-3] = 1, 2
    lazy = da.from_array(labels, ((1, 3, 2), (1_999_995, 3, 2)))
    got = computed(jd.region_stats(lazy, properties=["eccentricity", "orientation"]))
    assert got["eccentricity"].tolist() == [0, 0]
    assert got["orientation"].tolist() == [-np.pi / 4] * 2


def test_find_objects(rng):
    labels = rng.choice(np.array([0, -2, 1, 4], np.int32), (7, 8), p=[0.8, 0.05, 0.1, 0.05])
    assert jd.find_objects(scattered(rng, labels)).compute() == ndimage.find_objects(labels)
    assert jd.find_objects(scattered(rng, -abs(labels) - 1)).compute() == []
    with pytest.raises(MemoryError, match="relabel"):
        jd.find_objects(np.array([2**50])).compute()
