import warnings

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


def test_the_images_of_a_batch_stay_apart(device, rng):
    labels, _ = device.call(jo.label, np.array([[1, 0, 0], [1, 1, 0]], bool), axes=1)
    assert device.call(jo.region_stats, labels, axes=1)["area"].tolist() == [1, 2]
    assert device.call(jo.region_stats, labels)["area"].tolist() == [3]
    labels, _ = jo.label(rng.random((8, 3, 9)) < 0.4, axes=(0, 2))
    for function, n in [(jo.remove_small_regions, 3), (jo.keep_largest_regions, 2)]:
        want = np.stack([function(labels[:, k], n) for k in range(3)], 1)
        np.testing.assert_array_equal(
            device.call(function, labels, n, axes=(2, 0)), want, strict=True
        )


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 2, 0)])
def test_unique_labels(device, order, rng):
    stack = rng.random((4, 9, 11)) < 0.4
    stack[1] = False
    planar = np.pad(ndimage.generate_binary_structure(2, 1)[None], [(1, 1), (0, 0), (0, 0)])
    there = device.put(stack.transpose(order).copy()).transpose(np.argsort(order).tolist())
    labels, counts = device.get(jo.label(there, axes=(1, 2), unique=True))
    np.testing.assert_array_equal(labels, ndimage.label(stack, planar)[0], strict=True)
    assert counts.tolist() == [ndimage.label(image)[1] for image in stack]
    with pytest.raises(ValueError, match="too narrow for 300 regions"):
        device.call(jo.label, np.ones((300, 1), bool), axes=1, unique=True, dtype=np.uint8)


def test_margins_and_sizes(device, rng):
    segmentation = pytest.importorskip("skimage.segmentation")
    labels = ndimage.label(rng.random((14, 17)) < 0.3)[0]
    got = device.call(jo.clear_border, labels, margin=2)
    np.testing.assert_array_equal(got, segmentation.clear_border(labels, 2))
    mask = np.array([0, 1, 0, 1, 0, 0, 1, 0, 0, 0, 1], bool)
    filled = device.call(jo.fill_holes, mask, max_size=2)
    assert filled.tolist() == [0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 1]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jo.remove_small_regions(x, 2),
        lambda x: jo.remove_small_regions(x, 2, axes=0),
        jo.keep_largest_regions,
        jo.clear_border,
        jo.relabel,
        jo.region_stats,
        jo.find_objects,
        jo.contacts,
        lambda x: jo.label_overlap(x, x),
        lambda x: jo.watershed(np.zeros(4, np.float32), x),
    ],
)
def test_a_mask_is_not_taken_for_labels_in_silence(call):
    with pytest.warns(UserWarning, match="only nonzero value .* is 255.* jitops.label") as caught:
        call(np.uint8([255, 0, 255, 255]))
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        call(np.uint8([255, 0, 254, 255]))


def test_float_labels_get_a_hint():
    with pytest.raises(TypeError, match="labels must hold integers, got dtype float64.*astype"):
        jo.region_stats([1.0, 2.0])
