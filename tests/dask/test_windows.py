"""The ops that take a margin from each chunk's neighbours, against SciPy and those in memory."""

import collections

import dask.array as da
import numpy as np
import pytest
from scipy import ndimage

import jitops as jo
import jitops.dask as jd
from tests.dask.common import agree, assert_same, blobs, computed, never_computed, scattered

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # 255 alone in a chunk is no mask
SHAPES = [(30,), (13, 17), (7, 8, 9)]
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def seeds(rng, shape, share=0.06):
    return rng.integers(1, 300, shape, np.int32) * (rng.random(shape) < share)


@each_shape
def test_expand_labels_with_its_ties(shape, rng):
    for distance in (0, 1, 2.5, 6, np.inf):
        labels = seeds(rng, shape)
        grown = agree(rng, "expand_labels", labels, distance, most=7)
        assert_same(
            grown != 0, (ndimage.distance_transform_edt(labels == 0) <= distance) & labels.any()
        )
        agree(rng, "expand_labels", labels, distance * 0.3, spacing=(0.1, 0.3, 0.7)[: len(shape)])
    agree(rng, "expand_labels", seeds(rng, (3, *shape)).T, 3, axes=range(len(shape))[::-1])


@each_shape
@pytest.mark.parametrize("name", ["erode", "dilate", "opening", "closing"])
def test_morphology(name, shape, rng):
    mask = blobs(rng, shape) ^ (name in ("erode", "opening"))
    for radius in (0, 1, 2.3):
        agree(rng, name, mask, radius, most=7)
    agree(rng, name, mask, 2, spacing=(2, 0.5, 1)[: len(shape)])
    agree(rng, name, mask, structure=rng.random((4, 3, 2)[: len(shape)]) < 0.7, most=7)
    agree(rng, name, mask, structure=[1, 0, 0, 1], axes=0)


def test_morphology_matches_scipy_in_chunks_of_one_element(rng):
    mask, structure = blobs(rng, (9, 10)), rng.random((3, 5)) < 0.5
    lazy = da.from_array(mask, 1)
    grown, shrunk = jd.dilate(lazy, structure=structure), jd.erode(~lazy, structure=structure)
    assert grown.chunks == lazy.chunks
    assert_same(computed(grown), ndimage.binary_dilation(mask, structure))
    assert_same(computed(shrunk), ndimage.binary_erosion(~mask, structure, border_value=1))


@each_shape
def test_local_maxima(shape, rng):
    image = rng.integers(0, 40, shape).astype(np.float32)
    got = computed(jd.local_maxima(scattered(rng, image), min_distance=2, threshold=30))
    assert_same(got, (image == ndimage.maximum_filter(image, 5, mode="nearest")) & (image > 30))
    image[rng.random(shape) < 0.1] = np.nan
    mask, distances = blobs(rng, shape), (3, 0, 50)[: len(shape)]
    got = jd.local_maxima(scattered(rng, image), min_distance=distances, mask=scattered(rng, mask))
    assert_same(computed(got), jo.local_maxima(image, min_distance=distances, mask=mask))
    agree(rng, "local_maxima", image.astype(">f4"), axes=-1)


@each_shape
@pytest.mark.parametrize("mode", ["inner", "outer", "thick"])
def test_find_boundaries(mode, shape, rng):
    labels = jo.expand_labels(seeds(rng, shape), 1.5)
    for connectivity in (1, len(shape)):
        agree(rng, "find_boundaries", labels, mode=mode, connectivity=connectivity)
    agree(rng, "find_boundaries", labels > 0, mode=mode, axes=0)


@each_shape
def test_contacts(shape, rng):
    labels = rng.choice(np.array([0, -4, 3, 255, 900], np.int32), shape)
    for connectivity in range(1, len(shape) + 1):
        agree(rng, "contacts", labels, connectivity=connectivity, most=7)
    agree(rng, "contacts", labels, spacing=rng.random(len(shape)) + 0.1)
    agree(rng, "contacts", labels, axes=-1)
    agree(rng, "contacts", labels, axes=range(len(shape))[::-2], spacing=0.3)


def test_contacts_count_each_pair_of_elements_once(rng):
    labels, want = rng.integers(0, 4, (5, 6), np.int32), collections.Counter()
    for (y, x), a in np.ndenumerate(labels):
        for b in labels[max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2].flat:
            want[a, b] += 0 < a < b
    table = computed(jd.contacts(da.from_array(labels, 1), connectivity=8))
    assert {(a, b): area for a, b, area in zip(*table.values(), strict=True)} == +want


@pytest.mark.parametrize("shape", [(), (0, 3), (4, 0)], ids=str)
def test_nothing_to_filter(shape, rng):
    for name in ("find_boundaries", "local_maxima", "closing", "contacts"):
        agree(rng, name, np.ones(shape, np.int32))
    agree(rng, "expand_labels", np.ones(shape, np.int32), 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jd.expand_labels(x, np.inf), ValueError, "134,217,728 .* a smaller distance"),
        (lambda x: jd.expand_labels(x, 2, spacing=0.01), ValueError, r"reach of \(200, 200, 200\)"),
        (lambda x: jd.closing(x, 65), ValueError, "radius must reach no further"),
        (lambda x: jd.local_maxima(x, min_distance=129), ValueError, "min_distance must reach"),
        (lambda x: jd.expand_labels(x, -1), ValueError, "distance"),
        (lambda x: jd.expand_labels(x > 0, 1), TypeError, "labels must hold integers"),
        (lambda x: jd.erode(x, 2, structure=np.ones((3, 3, 3))), ValueError, "radius and spacing"),
        (lambda x: jd.erode(x, structure=x[:3, :3, :3]), TypeError, "structure must be in memory"),
        (lambda x: jd.local_maxima(x, threshold=x.max()), TypeError, "threshold must be in memory"),
        (lambda x: jd.local_maxima(x, mask=x[1:]), ValueError, "mask must have the shape"),
        (lambda x: jd.find_boundaries(x, mode="subpixel"), ValueError, "mode"),
        (lambda x: jd.contacts(x, connectivity=2, spacing=1), ValueError, "connectivity must be 1"),
        (lambda x: jd.distance_transform(x), AttributeError, "cannot give the exact answer"),
        (lambda x: jd.watershed(x, x), AttributeError, r"Map jitops\.watershed over chunks"),
    ],
)
def test_bad_arguments_raise_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call(never_computed((1024,) * 3, np.int32, 256))


def test_the_longest_reach_is_allowed():
    x = never_computed((1024,) * 3, np.int32, 256)
    assert jd.expand_labels(x, 128).chunks == x.chunks
    planes = never_computed((4, 8192, 8192), np.int32, (1, -1, -1))
    assert jd.find_boundaries(planes).chunks == planes.chunks
