import tracemalloc

import numpy as np
import pytest
from scipy import ndimage

import jitops as jo
from jitops.regions.flooding import flood_cpu
from tests.regions import reference
from tests.support import gpu, threads


def scattered(rng, shape, count):
    markers = np.zeros(shape, np.int32)
    markers.flat[rng.choice(markers.size, count, replace=False)] = rng.permutation(count) * 2 - 3
    return markers


@pytest.mark.parametrize(
    ("shape", "rank"), [((30,), 1), ((9, 11), 1), ((9, 11), 2), ((4, 5, 4), 3)]
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("levels", [1, 3, 1000])
def test_the_definition(device, shape, rank, dtype, levels, rng):
    image = (rng.integers(0, levels, shape) * rng.choice([-1.0, 1.0], shape)).astype(dtype)
    markers, mask = scattered(rng, shape, 5), rng.random(shape) < 0.85
    got = device.call(jo.watershed, image, markers, mask=mask, connectivity=rank)
    np.testing.assert_array_equal(got, reference.watershed(image, markers, mask, rank), strict=True)


@pytest.mark.usefixtures("many_threads")
@pytest.mark.parametrize("entries", [64, 1])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_threads_layouts_and_full_queues(entries, dtype, rng, monkeypatch):
    if entries == 1:
        monkeypatch.setattr(flood_cpu, "_LEAST_ENTRIES", 1)
    for shape, rank in [((60, 23), 1), ((45, 30), 2), ((24, 6, 7), 1), ((7,), 1)]:
        for levels, count in [(1, 3), (4, 6), (10**6, 2), (10**6, 7)]:
            image = rng.integers(0, levels, shape).astype(dtype)
            markers, mask = scattered(rng, shape, count), rng.random(shape) < 0.9
            want = reference.watershed(image, markers, mask, rank)
            for n, order in [(1, "C"), (2, "C"), (5, "C"), (3, "F")]:
                with threads(n):
                    got = jo.watershed(image.copy(order), markers, mask=mask, connectivity=rank)
                np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("seed", range(3))
def test_any_schedule_on_cuda(cuda, seed, rng, monkeypatch):
    if cuda.simulated:
        monkeypatch.setattr(gpu.simulator(), "seed", seed)
    image, markers = rng.integers(0, 4, (25, 24)).astype(np.float32), scattered(rng, (25, 24), 30)
    np.testing.assert_array_equal(
        cuda.call(jo.watershed, image, markers), reference.watershed(image, markers)
    )


def test_levels_keep_all_their_bits(rng):
    ranks, markers = rng.permutation(120).reshape(10, 12) - 60, scattered(rng, (10, 12), 4)
    want = reference.watershed(ranks, markers)
    infinite = np.where(abs(ranks) == 60, -np.inf, np.where(ranks == 59, np.inf, ranks))
    unsigned = (ranks + 60).astype(np.uint64) + np.uint64(2**63 - 60)
    for image in (ranks - 2**62, unsigned, 1 + ranks * 2.0**-52, ranks.astype(np.int32), infinite):
        np.testing.assert_array_equal(jo.watershed(image, markers), want)


@pytest.mark.usefixtures("many_threads")
def test_a_winding_path(device):
    mask = reference.serpentine(*(9, 12) if device.simulated else (101, 90))
    markers = np.zeros(mask.shape, np.int32)
    markers[-1, 0] = 5
    with device.counting() as count:
        got = device.call(jo.watershed, np.zeros(mask.shape, np.float32), markers, mask=mask)
    np.testing.assert_array_equal(got, 5 * mask)
    assert count.launches < mask.sum() / 2


def test_axes(device, rng):
    image, markers = rng.random((6, 2, 7), np.float32), scattered(rng, (6, 2, 7), 6)
    want = reference.each_image(reference.watershed, (2, 0), image, markers)
    np.testing.assert_array_equal(device.call(jo.watershed, image, markers, axes=(2, 0)), want)


@pytest.mark.parametrize("rank", [1, 2])
def test_without_ties_it_is_scikit_images(rank, rng):
    segmentation = pytest.importorskip("skimage.segmentation")
    image, markers = (
        ndimage.gaussian_filter(rng.random((150, 170)), 2),
        scattered(rng, (150, 170), 40),
    )
    got = jo.watershed(image, markers, connectivity=rank)
    np.testing.assert_array_equal(got, segmentation.watershed(image, markers, rank), strict=True)


def test_real_images():
    skimage = pytest.importorskip("skimage")
    coins = skimage.data.coins()
    markers = ((coins < 30) + 2 * (coins > 150)).astype(np.int32)
    edges = skimage.filters.sobel(coins)
    assert (
        np.mean(jo.watershed(edges, markers) == skimage.segmentation.watershed(edges, markers))
        > 0.999
    )
    stain = ndimage.gaussian_filter(
        skimage.color.rgb2hed(skimage.data.immunohistochemistry())[..., 0], 1.5
    )
    mask = stain > skimage.filters.threshold_local(stain, 61, offset=-0.007)
    depth = jo.distance_transform(mask)
    markers, _ = jo.label(jo.local_maxima(depth, min_distance=4, mask=mask), connectivity=2)
    same = jo.watershed(-depth, markers, mask=mask) == skimage.segmentation.watershed(
        -depth, markers, mask=mask
    )
    assert same[mask].mean() > 0.98


def test_memory(rng):
    image, markers = rng.random((300, 400)), scattered(rng, (300, 400), 2)
    jo.watershed(image, markers)
    tracemalloc.start()
    jo.watershed(image, markers)
    held = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert held < (12 + 4) * image.size


def test_refusals(device):
    image, markers = np.array([[0, 1], [-np.nan, 2]], np.float32), np.eye(2, dtype=np.int32)
    with pytest.raises(ValueError, match=r"image must not hold NaN, got nan at \(1, 0\)"):
        device.call(jo.watershed, image, markers)
    assert device.call(jo.watershed, image, markers, mask=image == image).tolist() == [
        [1, 1],
        [0, 1],
    ]
    with pytest.raises(ValueError, match="markers must have the shape of the image"):
        device.call(jo.watershed, image, markers[0])
    with pytest.raises(ValueError, match="mask must have the shape of the image"):
        device.call(jo.watershed, image, markers, mask=markers[:1])
    with pytest.raises(TypeError, match="markers must hold integers.*jitops.label"):
        device.call(jo.watershed, image, markers != 0)
    vast = np.broadcast_to(np.int32(0), (2**16, 2**16))
    with pytest.raises(ValueError, match=r"image must have fewer than 2\*\*32 elements"):
        jo.watershed(vast, vast)
