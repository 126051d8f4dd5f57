import tracemalloc

import numpy as np
import pytest

import jitops as jo
from jitops.boxes.masks import packing
from tests.boxes import reference
from tests.boxes.reference import ellipses


@pytest.mark.parametrize("size", [(1, 1), (5, 63), (3, 64), (4, 65), (37, 200), (0, 4), (4, 0)])
def test_seeded_masks(rng, size):
    a, b = (
        ellipses(rng, 9, *size),
        np.vstack([ellipses(rng, 7, *size), rng.random((2, *size)) < 0.5]),
    )
    for metric in ("iou", "ios", "ioa"):
        for aligned in (False, True):
            got = jo.mask_iou(a, b, metric=metric, aligned=aligned)
            np.testing.assert_array_equal(
                got, reference.mask_iou(a, b, metric, aligned), strict=True
            )


def test_on_cuda(cuda, rng):
    a, b = ellipses(rng, 3, 35, 70), rng.random((3, 35, 70)) < 0.5
    for options in ({}, {"metric": "ioa", "aligned": True}):
        got = cuda.call(jo.mask_iou, a, b, **options)
        np.testing.assert_array_equal(got, reference.mask_iou(a, b, **options))


def test_against_pycocotools(rng):
    tools = pytest.importorskip("pycocotools.mask")
    a, b = ellipses(rng, 12, 48, 150), ellipses(rng, 9, 48, 150)
    coded = [tools.encode(np.asfortranarray(x.transpose(1, 2, 0), np.uint8)) for x in (a, b)]
    np.testing.assert_array_equal(jo.mask_iou(a, b), tools.iou(*coded, [0] * 9))
    np.testing.assert_array_equal(jo.mask_iou(a, b, metric="ioa"), tools.iou(*coded, [1] * 9))


@pytest.mark.parametrize(
    ("inside", "outside"),
    [
        (np.uint8(255), 0),
        (np.int8(-128), 0),
        (np.int64(-(2**63)), 0),
        (np.float16(6e-8), -0.0),
        (np.float32(np.nan), -0.0),
        (np.float64(-5e-324), -0.0),
    ],
)
def test_whatever_is_not_zero_is_inside(rng, inside, outside):
    a = ellipses(rng, 4, 6, 130)
    got = jo.mask_iou(np.where(a, inside, type(inside)(outside)), a)
    np.testing.assert_allclose(got, reference.mask_iou(a, a), rtol=1e-3)
    assert got.dtype == (inside.dtype if inside.dtype.kind == "f" else np.float64)


@pytest.mark.parametrize("order", "CF")
def test_memory_is_the_bits_and_the_result(rng, order, monkeypatch):
    monkeypatch.setattr(packing, "COPIED", 10_000)
    a, b = (np.asarray(ellipses(rng, 100, 64, 128), order=order) for _ in range(2))
    want = jo.mask_iou(a.copy(), b.copy())
    tracemalloc.start()
    got = jo.mask_iou(a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (a.size + b.size) / 8 + got.nbytes + 50_000
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    "options",
    [{}, {"metric": "ios", "score_threshold": 0.25}, {"max_output": 3}, {"max_output": 0}],
    ids=str,
)
def test_suppression(device, rng, options):
    n, size = (36, (2, 7)) if device.simulated else (150, (20, 140))
    masks, scores = ellipses(rng, n, *size), rng.integers(8, size=n) / 8
    for threshold, groups in ((0.5, None), (0, rng.integers(2, size=n))):
        got = device.call(jo.mask_nms, masks, scores, threshold, groups=groups, **options)
        want = reference.mask_nms(masks, scores, threshold, groups, **options)
        np.testing.assert_array_equal(got, want, strict=True)


def test_no_masks():
    assert jo.mask_iou([], np.ones((2, 3, 3))).shape == (0, 2)
    assert jo.mask_iou(np.ones((2, 3, 3)), []).shape == (2, 0)
    assert jo.mask_nms([], [], 0.5).shape == (0,)


def test_bad_input(device):
    masks = device.put(np.ones((2, 3, 4), bool))
    with pytest.raises(
        ValueError, match=r"b must hold masks of the size of a's, \(3, 4\), got \(3, 2\)"
    ):
        jo.mask_iou(masks, masks[..., :2])
    with pytest.raises(ValueError, match=r"a must have shape \(N, H, W\)"):
        jo.mask_iou(masks[0], masks)
    with pytest.raises(ValueError, match="as many masks as a"):
        jo.mask_iou(masks, masks[:1], aligned=True)
    with pytest.raises(ValueError, match="metric must be one of 'iou', 'ios', got 'ioa'"):
        jo.mask_nms(masks, [1, 2], 0.5, metric="ioa")
    with pytest.raises(ValueError, match="scores must have one value for each mask"):
        jo.mask_nms(masks, [1], 0.5)
    with pytest.raises(ValueError, match="scores must not hold NaN.* row 1"):
        jo.mask_nms(masks, [1, np.nan], 0.5)
