import numpy as np
import pytest
from scipy import ndimage

import jitops as jo
from jitops.regions._warmup import warm_up


@pytest.mark.parametrize("shape", [(150,), (14, 17), (6, 7, 8)])
def test_against_scikit_image(device, shape, rng):
    skimage = pytest.importorskip("skimage")
    labels = ndimage.label(rng.random(shape) < 0.3)[0] * 7
    there = device.put(labels.T.copy()).T
    for got, want in [
        (jo.clear_border(there), skimage.segmentation.clear_border(labels)),
        (jo.relabel(there)[0], skimage.segmentation.relabel_sequential(labels)[0]),
        (
            jo.remove_small_regions(there, 3),
            skimage.morphology.remove_small_objects(labels, max_size=2),
        ),
    ]:
        np.testing.assert_array_equal(device.get(got), want, strict=True)


@pytest.mark.parametrize("shape", [(1, 9), (14, 17), (6, 7, 8)])
@pytest.mark.parametrize("rank", [1, 2])
def test_fill_holes(device, shape, rank, rng):
    mask = rng.random(shape) < 0.7
    want = ndimage.binary_fill_holes(mask, ndimage.generate_binary_structure(len(shape), rank))
    for order in "CF":
        got = device.call(jo.fill_holes, mask.copy(order), connectivity=rank)
        np.testing.assert_array_equal(got, want, strict=True)


def test_axes(device, rng):
    stack = rng.random((8, 3, 9)) < 0.7
    want = np.stack([ndimage.binary_fill_holes(stack[:, k]) for k in range(3)], 1)
    np.testing.assert_array_equal(device.call(jo.fill_holes, stack, axes=(0, 2)), want)
    labels = np.array([[0, 1, 0], [2, 0, 0]], np.int32)
    assert device.call(jo.clear_border, labels, axes=1).tolist() == [[0, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("k", "want"),
    [(0, [0, 0, 0, 0, 0]), (1, [0, 0, 3, 3, 0]), (2, [9, 9, 3, 3, 0]), (9, [9, 9, 3, 3, -4])],
)
def test_keep_largest_prefers_the_lower_label(device, k, want):
    labels = np.array([9, 9, 3, 3, -4], np.int32)
    assert device.call(jo.keep_largest_regions, labels, k).tolist() == want


def test_extreme_labels(device):
    every = np.arange(-128, 128).astype(np.int8)
    new, old = device.call(jo.relabel, every)
    assert new.max() == 255
    np.testing.assert_array_equal(old[new[every != 0] - 1], every[every != 0], strict=True)
    huge = np.array([2**64 - 1, 2**64 - 1, 2**64 - 2], np.uint64)
    assert device.call(jo.remove_small_regions, huge, 2).tolist() == [2**64 - 1, 2**64 - 1, 0]


def test_nothing_to_do(device):
    for labels in (np.zeros((0, 2), np.int32), np.zeros((3, 2), np.int32)):
        for function in (jo.clear_border, jo.keep_largest_regions):
            np.testing.assert_array_equal(device.call(function, labels), labels, strict=True)


def test_bad_input():
    labels = np.ones((2, 2), int)
    for function in (jo.relabel, jo.clear_border, jo.keep_largest_regions, jo.find_objects):
        with pytest.raises(TypeError, match="labels must hold integers"):
            function(labels * 0.5)
    with pytest.raises(TypeError, match="label a mask"):
        jo.remove_small_regions(labels > 0, 2)
    with pytest.raises(ValueError, match="min_size"):
        jo.remove_small_regions(labels, -1)
    with pytest.raises(ValueError, match="k must be at least 0"):
        jo.keep_largest_regions(labels, -1)
    with pytest.raises(ValueError, match="connectivity"):
        jo.fill_holes(labels, connectivity=26)


@pytest.mark.slow
def test_warm_up(device):
    with device.counting() as count:
        warm_up(device.put, np.float32)
    assert count.launches or not device.is_cuda
