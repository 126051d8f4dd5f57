import functools
import re
import tracemalloc

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitops as jo
from jitops._core.arrays.allocation import TooLargeError
from jitops._core.jit.cuda import cuda as threads
from jitops._core.jit.cuda import cuda_kernel
from jitops.boxes.formulas import mapping, upright
from jitops.boxes.formulas.mapping import columns_of
from tests import support
from tests.boxes import reference
from tests.boxes.reference import published, rotated_scene, scene
from tests.support import gpu

METRICS = ["iou", "ios", "giou", "diou", "ciou"]
f32 = np.float32


@published("iou_cases")
def test_published(device, case):
    a, b = f32(case["a"]), f32(case["b"])
    if a.shape[1] == 5:
        got = device.call(jo.rotated_box_iou, a, b)
    else:
        got = device.call(jo.box_iou, a, b, offset=case["offset"])
    assert_allclose(got, case["expected"], atol=case["atol"])


@pytest.mark.parametrize("metric", METRICS)
def test_metrics_on_flipped_and_empty_boxes(device, metric, rng):
    a, b = rng.integers(4, size=(2, 19, 4)).astype(f32)
    got = device.call(jo.box_iou, a, b, metric=metric, offset=1)
    assert_allclose(got, reference.overlap(a, b, metric, offset=1), atol=1e-6)
    a, b = (x[(x[:, :2] != x[:, 2:]).any(1)] for x in (a, b))  # a point has no aspect ratio
    assert_allclose(
        device.call(jo.box_iou, a, b, metric=metric), reference.overlap(a, b, metric), atol=1e-6
    )


@pytest.mark.parametrize("metric", METRICS)
def test_points_and_nan(device, metric):
    boxes = np.vstack([f32([[1, 1, 1, 1]]), np.where(np.eye(4), np.nan, f32([0, 0, 2, 2]))]).astype(
        f32
    )
    want = np.full((5, 5), np.nan)
    want[0, 0] = 0
    assert_array_equal(device.call(jo.box_iou, boxes, boxes, metric=metric), want)


@pytest.mark.parametrize("metric", METRICS)
def test_gradients(metric, rng):
    a, b = scene(rng, 3)[0], scene(rng, 4)[0]
    b[0] += 90
    jo.check_grads(functools.partial(jo.box_iou, metric=metric), [a, b], order=2)
    awkward = np.array([[1.0, 1, 1, 1], [0, 0, 0, 2], [0, 0, 2, 2]])
    gradient = jo.grad(lambda x: jo.box_iou(x, awkward, metric=metric).sum())(awkward)
    assert np.isfinite(gradient).all()


def test_a_box_of_no_width_can_grow():
    gradient = jo.grad(lambda x: jo.box_iou(x, [0, 0, 4, 4], aligned=True))(
        np.array([1.0, 1, 1, 3])
    )
    assert_allclose(gradient, [-1 / 8, 0, 1 / 8, 0])


def test_narrow_types_do_not_overflow(device):
    a, b = np.int32([[0, 0, 60000, 60000]]), np.int32([[30000, 0, 90000, 60000]])
    assert device.call(jo.box_iou, a, b).tolist() == [[1 / 3]]
    assert_array_equal(
        device.call(jo.box_area, np.float16([[0, 0, 300, 300]])), f32([90000]), strict=True
    )
    assert (
        device.call(jo.box_intersection, np.uint8([[0, 0, 9, 9]]), np.uint8([[10, 10, 255, 255]]))
        == 0
    )


def test_large_batches_on_several_threads(rng):
    a, b = scene(rng, 200, dtype=f32)[0], scene(rng, 2 * mapping._PANEL + 18, dtype=f32)[0]
    a, b = a.reshape(2, -1, 4), b.reshape(2, -1, 4)
    with support.threads(3):
        assert_array_equal(jo.box_iou(a, b), reference.overlap(a, b))
        assert_array_equal(
            jo.box_iou(a[:, :, None], b[:, None], aligned=True), reference.overlap(a, b)
        )


def test_cuda_does_not_fuse_what_decides_an_index(cuda, rng):
    boxes = scene(rng, 9, dtype=f32)[0]
    assert_array_equal(cuda.call(jo.box_iou, boxes, boxes), reference.overlap(boxes, boxes))
    if gpu.MODE != "python":
        assert not re.search(r"fma\.|\.approx|\.ftz|\.f64", gpu.ptx_of("box_pairs"))


def test_the_rule_in_python_and_in_njit(rng):
    boxes = scene(rng, 2, dtype=f32)[0]
    compiled = numba.njit(lambda a, b: (jo.rules.iou(a, b), jo.rules.iou(a, b, offset=1)))
    want = tuple(reference.overlap(*boxes, aligned=True, offset=k) for k in (0, 1))
    assert compiled(*boxes) == want == (jo.rules.iou(*boxes), jo.rules.iou(*boxes, 1))
    large = np.int32([60000, 60000, 0, 0]), (30000, 0.0, 90000, 60000)
    assert compiled(*large)[0] == jo.rules.iou(*large) == 1 / 3


@cuda_kernel
def against_the_first(boxes, out):
    i = threads.threadIdx.x
    out[i] = jo.rules.iou(boxes[0], boxes[i])


def test_the_rule_in_a_cuda_kernel(cuda, rng):
    boxes, out = scene(rng, 5, dtype=f32)[0], cuda.xp.empty(5, f32)
    against_the_first.launch(1, 5, cuda.put(boxes), out)
    assert_array_equal(cuda.get(out), reference.overlap(boxes[:1], boxes)[0])


def test_rotated_against_polygon_clipping(device, rng):
    a, b = np.split(rotated_scene(rng, 24 if device.simulated else 80, 8)[0], 2)
    a[::3, 2], a[1::3, 3], b[::4, 2:4] = -a[::3, 2], 0.01, 3
    got, want = device.call(jo.rotated_box_iou, a, b), reference.rotated_overlap(a, b)
    assert_allclose(got, want, atol=1e-12)
    assert_array_equal(got == 0, want == 0)


@pytest.mark.parametrize("dtype", [f32, np.float64])
def test_rotated_edges_that_nearly_coincide(device, dtype, rng):
    a = rotated_scene(rng, 60 if device.simulated else 3000, dtype=dtype)[0]
    a[::2, 4] = rng.integers(-4, 4, len(a) // 2) * (np.pi / 2)
    nudged = a + rng.integers(-1, 2, a.shape).astype(dtype) * np.spacing(a)
    quarter_turn = a[:, [0, 1, 3, 2, 4]] + dtype([0, 0, 0, 0, np.pi / 2])
    for b in (a, nudged, quarter_turn):
        got = device.call(jo.rotated_box_iou, a, b, aligned=True)
        assert got.max() <= 1 and got.min() > (0.9999 if dtype == f32 else 1 - 1e-12)


def test_rotated_boxes_at_right_angles_are_upright_boxes(rng):
    boxes = reference.upright(rng.integers(5, size=(40, 4)).astype(float))
    turned = np.column_stack(
        [jo.box_convert(boxes, "xyxy", "cxcywh"), rng.integers(3, size=40) * np.pi]
    )
    assert_allclose(jo.rotated_box_iou(turned, turned), reference.overlap(boxes, boxes), atol=1e-12)


@pytest.mark.parametrize("turn", [0, np.pi / 2])
def test_rotated_gradients_where_edges_are_parallel(turn):
    a, b = np.array([[0.0, 0, 4, 6, 0]]), np.array([[1.3, 1.7, 3, 5, turn]])
    jo.check_grads(jo.rotated_box_iou, [a, b], order=1)


def test_rotated_nan(device):
    boxes = np.where(np.eye(5), np.nan, [0, 0, 2, 2, 0])
    others = np.array([[0.0, 0, 2, 2, 0], [90, 90, 2, 2, 1]])
    assert np.isnan(device.call(jo.rotated_box_iou, boxes, others)).all()
    assert np.isnan(device.call(jo.rotated_box_iou, others, boxes)).all()


def test_bad_input():
    good = np.ones((3, 4))
    with pytest.raises(ValueError, match=r"b must have shape \(N, 4\).*got shape \(3, 5\)"):
        jo.box_iou(good, np.ones((3, 5)))
    with pytest.raises(ValueError, match=r"a must have shape \(N, 4\).*got shape \(4,\)"):
        jo.box_iou(good[0], good)
    with pytest.raises(ValueError, match=r"a must have shape \(N, 5\)"):
        jo.rotated_box_iou(good, good)
    with pytest.raises(ValueError, match=r"rows of a of shape \(3,\).*rows of b of shape \(2,\)"):
        jo.box_iou(good, good[:2], aligned=True)
    with pytest.raises(ValueError, match="metric must be one of .* got 'dice'"):
        jo.box_iou(good, good, metric="dice")
    with pytest.raises(MemoryError, match="would take"):
        jo.box_iou(*[np.broadcast_to(good[0], (10**7, 4))] * 2)


def test_aligned_rows_that_broadcast_beyond_the_memory_are_refused():
    boxes = np.zeros((10**6, 4), np.float32)
    with pytest.raises(TooLargeError):
        jo.box_iou(boxes[:, None], boxes, aligned=True)


@pytest.mark.parametrize("shape", [(1, 1), (300, 3), (3, 1030), (2, 9, 33)])
def test_pairs_in_any_tiling(device, shape, rng):
    *batch, n, m = shape
    a, b = (rng.integers(0, 9, (*batch, k, 4)).astype(np.float32) for k in (n, m))
    want = device.call(jo.box_iou, a[..., :, None, :], b[..., None, :, :], aligned=True)
    np.testing.assert_array_equal(device.call(jo.box_iou, a, b), want)


@pytest.mark.parametrize("metric", ["iou", "ios", "giou", "diou", "ciou"])
def test_the_gradient_kernel_agrees_with_the_tape_at_ties(device, metric, rng):
    """Whole numbers give equal, touching, nested and empty boxes."""
    a, b = (rng.integers(0, 4, (2, n, 4)).astype(float) for n in (3, 70))
    g = rng.normal(size=(2, 3, 70))

    def gradients(a, b, g):
        return jo.vjp(lambda a, b: jo.box_iou(a, b, metric=metric), a, b)[1](g)

    def on_the_tape(a, b):
        columns = (columns_of(x) for x in (a[:, :, None], b[:, None]))
        return upright.either_way(upright.METRICS[metric])(*columns, 0)[..., 0]

    with np.errstate(all="ignore"):
        want = jo.vjp(on_the_tape, a, b)[1](g)
    for got, expected in zip(device.call(gradients, a, b, g), want, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-12)


def test_the_gradient_of_all_pairs_needs_no_scratch(rng):
    a, b = rng.random((2, 600, 4), np.float32)
    g, (_, pull_back) = np.ones((600, 600), np.float32), jo.vjp(jo.box_iou, a, b)
    pull_back(g)
    tracemalloc.start()
    pull_back(g)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * (a.nbytes + b.nbytes)
