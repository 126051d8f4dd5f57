import numpy as np
import pytest

import jitops as jo
from jitops.boxes.pooling import passes
from tests.boxes import reference
from tests.support import Device, gpu, threads


def awkward(rng, n, height, width, rotated=False):
    """Boxes inside the map, across its edges, off it, flipped, tiny, and with no area."""
    boxes = rng.uniform(-0.4, 1.4, (n, 4)) * [width, height, width, height]
    boxes[1::5, 2:] = boxes[1::5, :2] + rng.random((len(boxes[1::5]), 2)) / 4
    boxes[2::5, 2] = boxes[2::5, 0]
    if rotated:
        boxes = np.column_stack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2], rng.uniform(-7, 7, n)])
    return boxes


def channels_last(x):
    return x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)


def assert_right(device, rng, x, boxes, size, **options):
    """The values against the reference; the gradient as the transpose of that linear map."""
    want, other = reference.roi_align(x, boxes, size, **options), rng.normal(size=x.shape)
    seed, (put, placed) = rng.normal(size=want.shape), device.put((boxes, options))
    features = x
    if device.is_cuda:  # which keeps the order in memory
        order = np.argsort(x.strides, kind="stable")[::-1]
        features = device.put(x.transpose(order)).transpose(np.argsort(order).tolist())
    got, pull_back = jo.vjp(lambda x: jo.roi_align(x, put, size, **placed), features)
    np.testing.assert_allclose(device.get(got), want, atol=1e-11)
    (gradient,) = device.get(pull_back(device.put(seed)))
    expected = np.vdot(seed, reference.roi_align(other, boxes, size, **options))
    assert np.vdot(gradient, other) == pytest.approx(expected, rel=1e-9, abs=1e-9)


@pytest.mark.parametrize(
    ("channels", "rotated"), [(1, False), (8, False), (75, False), (7, True), (32, True)]
)
def test_seeded_scenes(rng, channels, rotated):
    for trial, (height, width) in enumerate([(1, 1), (1, 9), (13, 21), (40, 33)] * 2):
        x, boxes = (
            rng.normal(size=(3, channels, height, width)),
            awkward(rng, 11, height, width, rotated),
        )
        options = {
            "batch_index": rng.integers(3, size=11),
            "spatial_scale": [1.0, 0.8, 1.25][trial % 3],
            "sampling_ratio": [None, 2, None, 5, 1][trial % 5],
            "aligned": trial % 3 != 1,
            "rotated": rotated,
        }
        x = channels_last(x) if trial >= 4 else x
        assert_right(Device("cpu"), rng, x, boxes, [(3, 4), 1, (2, 2)][trial % 3], **options)


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("deterministic", [False, True])
def test_on_cuda(cuda, rng, rotated, deterministic):
    for layout, ratio in ((np.copy, None), (channels_last, 2)):
        x, boxes = layout(rng.normal(size=(2, 6, 4, 9))), awkward(rng, 5, 4, 9, rotated)
        options = {"rotated": rotated, "deterministic": deterministic, "sampling_ratio": ratio}
        assert_right(cuda, rng, x, boxes, (2, 1), batch_index=rng.integers(2, size=5), **options)


def test_the_deterministic_gradient_does_not_depend_on_the_schedule(cuda, rng):
    x, boxes = cuda.put((np.ones((1, 1, 3, 3)), rng.uniform(0, 3, (12, 4))))
    pull_back = jo.vjp(lambda x: jo.roi_align(x, boxes, 2, deterministic=True), x)[1]
    seed, found = cuda.put(rng.lognormal(0, 5, (12, 1, 2, 2))), set()
    with pytest.MonkeyPatch.context() as patch:
        for schedule in range(3):
            if cuda.simulated:
                patch.setattr(gpu.simulator(), "seed", schedule)
            found.add(cuda.get(pull_back(seed))[0].tobytes())
    assert len(found) == 1


def test_threads_change_no_bit(rng):
    x, boxes = rng.normal(size=(1, 70, 30, 30)), awkward(rng, 60, 30, 30)
    found = []
    for count in (1, 3):
        with threads(count):
            value, pull_back = jo.vjp(lambda x: jo.roi_align(x, boxes, 7), x)
            found.append((value, *pull_back(value)))
    np.testing.assert_equal(*found)


def test_memory_order_is_kept(rng):
    x = channels_last(rng.normal(size=(1, 9, 4, 5)))
    value, pull_back = jo.vjp(lambda x: jo.roi_align(x, [[0, 0, 3, 3]] * 2, 2), x)
    for y in (jo.roi_align(x, [[0, 0, 3, 3]] * 2, 2), *pull_back(value)):
        assert y.transpose(0, 2, 3, 1).flags.c_contiguous
    assert jo.roi_align(x.copy(), [[0, 0, 3, 3]] * 2, 2).flags.c_contiguous


@pytest.mark.parametrize("rotated", [False, True])
def test_a_vast_box_costs_no_more_than_the_map(device, rotated):
    """Its 10**14 samples are a cell apart, and 6 x 7 of them lie on or beside the map."""
    box = [0.25, 0.25, 1e7, 1e7, 0] if rotated else np.array([-5e6, -5e6, 5e6, 5e6]) + 0.25
    for channels in (1, 8):
        x = np.ones((1, channels, 5, 6))
        got = device.call(jo.roi_align, x, np.array([box]), 1, rotated=rotated)
        np.testing.assert_allclose(got.ravel(), 42e-14)


def test_a_nan_reaches_only_the_bins_that_read_it(rng):
    x = rng.normal(size=(1, 9, 8, 8))
    x[0, 3, 0, 0] = np.nan
    assert np.argwhere(np.isnan(jo.roi_align(x, [[0, 0, 8, 8]], 2))).tolist() == [[0, 3, 0, 0]]


@pytest.mark.parametrize("many_channels", [1, 100])
def test_pyramid(rng, monkeypatch, many_channels):
    monkeypatch.setattr(passes, "MANY_CHANNELS", many_channels)
    levels = [rng.normal(size=(2, 5, 128 // s, 160 // s)) for s in (4, 8, 16, 32)]
    boxes = np.vstack([awkward(rng, 30, 128, 160), [[0, 0, s, s] for s in (16, 32, 64, 63.999)]])
    options = {
        "spatial_scales": (1 / 4, 1 / 8, 1 / 16, 1 / 32),
        "batch_index": rng.integers(2, size=34),
        "canonical_size": 32,
    }
    got, pull_back = jo.vjp(lambda x: jo.pyramid_roi_align(x, boxes, 3, **options), levels)
    np.testing.assert_allclose(
        got, reference.pyramid_roi_align(levels, boxes, 3, **options), atol=1e-11
    )
    others, seed = [rng.normal(size=x.shape) for x in levels], rng.normal(size=got.shape)
    want = np.vdot(seed, reference.pyramid_roi_align(others, boxes, 3, **options))
    assert sum(map(np.vdot, pull_back(seed)[0], others)) == pytest.approx(want)


def test_a_pyramid_with_a_gap_and_five_levels():
    depths = [0, 1, 2, 5, 6]
    levels = [np.full((1, 1, 2, 2), float(depth)) for depth in depths]
    boxes = [[0, 0, 2.0**k, 2.0**k] for k in range(-1, 8)]
    options = {
        "spatial_scales": [2.0**-d for d in depths],
        "canonical_size": 1,
        "canonical_level": 0,
    }
    got = jo.pyramid_roi_align(levels, boxes, 1, sampling_ratio=1, **options)
    assert got.ravel().tolist() == [0, 0, 1, 2, 2, 2, 5, 6, 6]


def test_all_levels_take_one_launch(cuda):
    def launches(count):
        levels, boxes = cuda.put(([np.ones((1, 1, 2, 2))] * count, np.ones((1, 4))))
        with cuda.counting() as counts:
            jo.pyramid_roi_align(levels, boxes, 1, spatial_scales=[1, 0.5, 0.25][:count])
        return counts.launches, counts.waits

    assert launches(1) == launches(3) == (2, 1)  # the first of the two checks the boxes


def test_bad_boxes(device):
    x, boxes = np.ones((2, 1, 3, 3)), np.ones((3, 4))
    for index in (-1, 2, 2**40):
        with pytest.raises(IndexError, match=rf"batch_index\[1\] must be in \[0, 2\), got {index}"):
            device.call(jo.roi_align, x, boxes, 2, batch_index=np.array([0, index, 1]))
    for bad, ratio in [(np.nan, 2), (np.inf, None), (-np.inf, 2), (1e12, None), (1e300, 2)]:
        expected = "lie within" if np.isfinite(bad) else "be finite"
        for column in range(4):
            boxes = np.ones((3, 4))
            boxes[2, column] = bad
            with pytest.raises(ValueError, match=f"boxes must {expected}.* in row 2"):
                device.call(jo.roi_align, x[:1], boxes, 2, sampling_ratio=ratio, aligned=False)
    with pytest.raises(ValueError, match="boxes must be finite.* in row 0"):
        device.call(jo.roi_align, x[:1], np.array([[1, 1, 1, 1, np.nan]]), 2, rotated=True)


X, BOXES = np.ones((1, 1, 3, 3)), np.ones((2, 4))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"features": X[0]}, ValueError, r"features must have shape \(B, C, H, W\)"),
        ({"features": X[:, :, :0]}, ValueError, "H and W above 0"),
        ({"features": X[[0, 0]]}, ValueError, "batch_index must be given"),
        ({"boxes": np.ones((2, 5))}, ValueError, r"boxes must have shape \(N, 4\)"),
        ({"batch_index": [0]}, ValueError, "batch_index must have one value for each box"),
        ({"batch_index": [0.0, 0.5]}, TypeError, "batch_index must hold integers"),
        ({"output_size": (1, 2, 3)}, ValueError, "output_size must be an integer or a pair"),
        ({"output_size": 0}, ValueError, "output_size must be at least 1"),
        ({"output_size": 10**7}, MemoryError, "the result of shape"),
        ({"sampling_ratio": 0}, ValueError, "sampling_ratio must be at least 1"),
        ({"sampling_ratio": 10**6}, ValueError, "sampling_ratio must be at most"),
        ({"spatial_scale": np.nan}, ValueError, "spatial_scale must be"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        jo.roi_align(**{"features": X, "boxes": BOXES, "output_size": 2, **changes})


@pytest.mark.parametrize(
    ("levels", "scales", "error", "message"),
    [
        (X, [1], TypeError, "levels must be a list"),
        ([], [], ValueError, "levels must hold at least one"),
        ([X, X], [1], ValueError, "a number for each of 2 levels"),
        ([X, X], [0.5, 1], ValueError, "falling powers of two"),
        ([X, X], [0.3, 0.1], ValueError, "falling powers of two"),
        ([X, X[:, [0, 0]]], [1, 0.5], ValueError, r"levels\[1\] must have the images and channels"),
    ],
)
def test_bad_pyramids(levels, scales, error, message):
    with pytest.raises(error, match=message):
        jo.pyramid_roi_align(levels, BOXES, 2, spatial_scales=scales)
