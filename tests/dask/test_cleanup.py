"""The ops that renumber, remove and fill regions, and `label_overlap`."""

import collections

import dask.array as da
import numpy as np
import pytest
from scipy import ndimage

import jitops as jo
import jitops.dask as jd
from tests.dask.common import agree, assert_same, blobs, computed, never_computed, scattered

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # 255 alone in a chunk is no mask
each_shape = pytest.mark.parametrize("shape", [(30,), (13, 17), (6, 7, 8)], ids=str)


def specks(rng, shape):
    """Many small regions, of equal sizes too, with sparse labels that include 255."""
    labels = ndimage.label(rng.random(shape) < 0.35)[0]
    return np.where(labels, 255 + 51 * (labels - 7), 0).astype(np.int32)


@each_shape
def test_relabel(shape, rng):
    labels = specks(rng, shape)
    new, old = agree(rng, "relabel", labels)
    assert_same(old, np.unique(labels[labels != 0]))
    assert_same(np.append(np.int32(0), old)[new], labels)


@each_shape
def test_the_largest_and_the_large(shape, rng):
    labels = specks(rng, shape)
    for axes in (None, -1, (), range(len(shape))[::-2]):
        for k in (0, 3, 1000):
            agree(rng, "keep_largest_regions", labels, k, axes=axes)
        agree(rng, "remove_small_regions", labels, 2, axes=axes)
    areas = collections.Counter(sorted(labels[labels != 0].tolist()))
    want = labels * np.isin(labels, [label for label, _ in areas.most_common(4)])
    assert_same(computed(jd.keep_largest_regions(scattered(rng, labels), 4)), want)


@each_shape
def test_clear_border(shape, rng):
    labels = specks(rng, shape)
    for options in ({"axes": 0}, {"axes": ()}, {"margin": 1}, {"margin": 99}):
        agree(rng, "clear_border", labels, **options)
    rim = np.pad(np.zeros(np.subtract(shape, 2), bool), 1, constant_values=True)
    assert_same(agree(rng, "clear_border", labels), labels * ~np.isin(labels, labels[rim]))


@each_shape
def test_fill_holes(shape, rng):
    mask = ~blobs(rng, shape, 0.7)
    assert_same(agree(rng, "fill_holes", mask), ndimage.binary_fill_holes(mask))
    for options in ({"connectivity": len(shape)}, {"max_size": 2}, {"axes": 0}, {"axes": ()}):
        agree(rng, "fill_holes", mask, **options)


def test_remap_and_keep_labels(rng):
    labels = specks(rng, (13, 17))
    old = np.array([306, 0, 255, 7])
    got = agree(rng, "remap", labels, old, [255, 9, 306, 1])
    table = {306: 255, 0: 9, 255: 306}
    assert got.tolist() == [[table.get(x, x) for x in row] for row in labels.tolist()]
    for new, default in [(5, None), (old, -1), (old / 2, None), (old.astype("f2"), np.nan)]:
        agree(rng, "remap", labels, old, new, default=default)
    agree(rng, "remap", labels, [], [])
    agree(rng, "remap", labels, old.reshape(2, 2), old.reshape(2, 2).T)
    assert_same(agree(rng, "keep_labels", labels, [*old, 255]), labels * np.isin(labels, old))
    agree(rng, "keep_labels", labels, old, invert=True)
    agree(rng, "keep_labels", labels, [])


def test_lazy_columns_as_tables(rng):
    labels = specks(rng, (13, 17))

    def pipeline(ops, labels):
        table = ops.region_stats(labels, properties=["area", "centroid"])
        ids, large = table["label"], table["area"] > 2
        return [
            ops.keep_labels(labels, ids[large]),
            ops.remap(labels, ids, table["centroid-0"], default=np.nan),
            ops.remap(labels, ids[large], 1),
        ]

    assert_same(computed(pipeline(jd, scattered(rng, labels))), pipeline(jo, labels), 1e-12)
    with pytest.raises(ValueError, match="old must not repeat a label"):
        computed(jd.remap(labels, da.ones(2, dtype=int, chunks=1), [1, 2]))
    with pytest.raises(ValueError, match=r"below 2\*\*53"):
        computed(jd.remap(np.array([1, 2**60 + 1]), [1], [0.5]))


@each_shape
def test_label_overlap(shape, rng):
    a, b = specks(rng, shape), rng.integers(0, 4, shape, np.int32)
    table = computed(jd.label_overlap(scattered(rng, a, 8), scattered(rng, b)))
    assert_same(table, jo.label_overlap(a, b))
    for x, y, area, iou in zip(*table.values(), strict=True):
        both, either = ((a == x) & (b == y)).sum(), ((a == x) | (b == y)).sum()
        assert (area, iou) == (both, both / either)


@pytest.mark.parametrize("threshold", [0, 0.2, 0.6])
def test_match_labels(threshold, rng):
    a = jo.expand_labels(specks(rng, (20, 30)), 1)
    assert agree(rng, "match_labels", a, np.roll(a, 1, 1), threshold)["a"].size


@pytest.mark.parametrize("shape", [(), (0, 3), (4, 5)], ids=str)
def test_no_regions(shape, rng):
    labels = np.zeros(shape, np.int32)
    for name in ("relabel", "keep_largest_regions", "clear_border", "fill_holes"):
        agree(rng, name, labels)
    agree(rng, "label_overlap", labels, labels)
    agree(rng, "remap", labels, [0], [4])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jd.keep_largest_regions(x, -1), ValueError, "k must"),
        (lambda x: jd.clear_border(x, margin=0.5), TypeError, "margin"),
        (lambda x: jd.fill_holes(x, max_size=-1), ValueError, "max_size"),
        (lambda x: jd.relabel(x > 0), TypeError, "labels must hold integers"),
        (lambda x: jd.remap(x, [1, 1], [2, 3]), ValueError, "old must not repeat"),
        (lambda x: jd.remap(x, [1], [2**40]), ValueError, "new must fit"),
        (lambda x: jd.remap(x, x[0], [1, 2]), ValueError, "new must have the shape of old"),
        (lambda x: jd.remap(x, None, 1), TypeError, "old must be an array"),
        (lambda x: jd.keep_labels(x, [0.5]), TypeError, "ids must hold integers"),
        (lambda x: jd.label_overlap(x, x[1:]), ValueError, "b must have the shape of a"),
        (lambda x: jd.label_overlap(x, x / 2), TypeError, "b must hold integers"),
        (lambda x: jd.relabel([x, x]), TypeError, r"labels must be one array.*dask\.array\.stack"),
    ],
)
def test_bad_arguments_raise_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call(never_computed((4, 4), np.int32))
