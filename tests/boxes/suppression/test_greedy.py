import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jitops as jo
from benchmarks.boxes import SCENES
from jitops._core.jit import threads as pool
from jitops.boxes._warmup import warm_up
from jitops.boxes.suppression import greedy
from jitops.boxes.suppression.kernels import nms_cpu, sieve_cuda, tree_cpu
from tests.boxes import reference
from tests.boxes.reference import REAL_SETS, detections, published, rotated_scene, scene
from tests.compat.torchvision_calls import THRESHOLDS
from tests.support import Device, threads

f32 = np.float32


def check(device, boxes, scores, threshold, groups=None, **options):
    if boxes.shape[1] == 5:
        got = device.call(jo.rotated_nms, boxes, scores, threshold, groups=groups, **options)
    elif groups is None:
        got = device.call(jo.nms, boxes, scores, threshold, **options)
    else:
        got = device.call(jo.batched_nms, boxes, scores, groups, threshold, **options)
    assert_array_equal(got, reference.nms(boxes, scores, threshold, groups, **options), strict=True)


def size_for(device):
    """Past every threshold: the simulator's tiles, merges and chunks, or the real ones."""
    return 140 if device.simulated else 1500


@published("cases")
def test_published(device, case):
    boxes = jo.box_convert(f32(case["boxes"]), case["format"], "xyxy")
    options = {name: case[name] for name in ("score_threshold", "max_output")}
    args = boxes, f32(case["scores"]), case["iou_threshold"]
    assert (
        device.call(jo.nms, *args, inclusive=case["rule"] == ">=", **options).tolist()
        == case["expected"]
    )


@pytest.mark.real_gpu
@pytest.mark.parametrize("name", REAL_SETS)
def test_real_detections(device, name):
    (boxes, scores, classes), recorded = detections(name), reference.torchvision_results()
    for t in THRESHOLDS:
        assert_array_equal(device.call(jo.nms, boxes, scores, t), recorded[f"{name} {t} rounded"])
        by_class = device.call(jo.batched_nms, boxes, scores, classes, t)
        assert_array_equal(np.sort(by_class), recorded[f"{name} {t} by class"])
    for t in (0.1, 0.5, 0.7):
        check(device, boxes, scores, t, inclusive=True)
        check(device, boxes, scores, t, classes, metric="ios")


@pytest.mark.parametrize("name", REAL_SETS)
def test_the_best_real_detections(cuda, name):
    boxes, scores, classes = detections(name)
    check(cuda, boxes, scores, 0.5, classes, score_threshold=float(np.sort(scores)[-100]))


@pytest.mark.parametrize(
    ("boxes", "threshold", "want"),
    [
        (np.float16([[0, 0, 300, 300], [1, 1, 300, 300]]), 0.5, [0]),
        (np.uint8([[0, 0, 200, 200], [201, 201, 255, 255], [1, 1, 200, 200]]), 0.5, [0, 1]),
        (f32([[0, 0, 2, 2], [0, 0, 2, 1]]), 0.5, [0, 1]),
        (f32([[0, 0, 10, 1], [0, 0, 3, 1]]), 0.3, [0, 1]),  # equal only once both are float32
        (f32([[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]]), 0, [0, 1, 2]),
        (f32([[0, 0, 1, 1], [1, 0, 2, 1]]), 0, [0, 1]),
        (f32([[1, 1, 1, 1]] * 2), 0, [0, 1]),
        (f32([[0, 0, 1, 1]] * 2), 1, [0, 1]),
        (f32([[0, 0, 10, 1], [2, 0, 12, 1], [4, 0, 14, 1]]), 0.5, [0, 2]),
    ],
)
def test_known_faults(device, boxes, threshold, want):
    assert device.call(jo.nms, boxes, -np.arange(len(boxes), dtype=f32), threshold).tolist() == want
    assert device.call(jo.nms, boxes, None, threshold).tolist() == want


def test_ties_keep_the_lower_index(device):
    assert device.call(jo.nms, f32([[0, 0, 1, 1]] * 3), f32([1, 1, 1]), 0.5).tolist() == [0]
    scores = f32([-0.0, 0, -np.inf, np.inf, -0.0, -1, np.inf])
    assert device.call(jo.nms, np.zeros((7, 4), f32), scores, 0.5).tolist() == [3, 6, 0, 1, 4, 5, 2]


def test_scores_that_differ_in_the_last_bit(device, rng):
    scores = 1 + rng.integers(8, size=40) * np.finfo(float).eps
    check(device, np.zeros((40, 4)), scores, 0.5)


@pytest.mark.parametrize(
    "groups",
    [
        [0, 1, 0],
        [-(2**63), 2**63 - 1, -(2**63)],
        np.uint64([2**64 - 1, 2**64 - 2, 2**64 - 1]),
        [0.0, 0.5, -0.0],
        [True, False, True],
    ],
)
def test_groups_are_only_compared(device, groups):
    same, scores = f32([[0, 0, 10, 10]] * 3), f32([3, 2, 1])
    assert device.call(jo.batched_nms, same, scores, np.array(groups), 0.5).tolist() == [0, 1]


def test_groups_do_not_shift_coordinates(device):
    boxes = f32([[0, 0, 10, 10], [-11, -11, -1, -1]])
    assert device.call(jo.batched_nms, boxes, f32([2, 1]), np.arange(2), 0.5).tolist() == [0, 1]


@pytest.mark.parametrize("name", SCENES)
def test_scenes(device, name):
    check(device, *SCENES[name](size_for(device)), 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["ios", "giou", "diou", "ciou"])
def test_metrics(device, metric, rng):
    boxes, scores = scene(rng, size_for(device) // 2, dtype=f32)
    check(device, boxes, scores, 0.4, metric=metric, offset=1)
    check(device, boxes[:40], scores[:40], 0, metric=metric, inclusive=True)


@pytest.mark.parametrize("limit", [0, 1, 7, nms_cpu.FEW + 1, 2**63 - 1])
def test_max_output(device, limit, rng):
    n = 140 if device.simulated else 8000
    boxes, scores = scene(rng, n, per_object=2 if device.simulated else 40, dtype=f32)
    check(device, boxes, scores, 0.5, max_output=limit)
    # The best scores are all on a few objects, so the first candidates are not enough.
    check(device, boxes, -boxes[:, 0], 0.2, np.zeros(n, int), max_output=limit)


@pytest.mark.parametrize("n", [15, 16, 17, 255, 256, 257, 512, 513, 4096, 4097])
def test_sizes_around_full_nodes(n, rng):
    boxes, scores = scene(rng, n, dtype=f32)
    check(Device("cpu"), boxes, scores, 0.3, np.zeros(n, int))
    check(Device("cpu"), *scene(rng, n, per_object=n, dtype=f32), 0.3)


@pytest.mark.parametrize("classes", [1, 2, 500])
def test_groups_on_several_threads(classes, rng, monkeypatch):
    monkeypatch.setattr(nms_cpu, "_COST", 10**6)
    boxes, scores = scene(rng, 1200, per_object=20, dtype=f32)
    with threads(3):
        for limit in (None, 30):
            check(
                Device("cpu"),
                boxes,
                scores,
                0.3,
                rng.integers(classes, size=1200),
                max_output=limit,
            )


@st.composite
def awkward(draw, most):
    """Small whole numbers give ties, flipped and empty boxes, and overlaps on the threshold."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n = draw(st.integers(1, most))
    scales = draw(st.sampled_from([[1.0], [1.0, 30, 1000], [0.1], [1e-22, 1e-19], [1, 1e19, 1e37]]))
    boxes = rng.integers(-2, draw(st.sampled_from([3, 12])), (n, 4)) * rng.choice(scales, (n, 1))
    boxes[rng.random((n, 4)) < draw(st.sampled_from([0, 0.05]))] = np.inf
    boxes += draw(st.sampled_from([0, 0, 1e6]))
    return {
        "boxes": boxes.astype(f32),
        "scores": rng.integers(-3, 4, n).astype(f32),
        "threshold": draw(st.sampled_from([0, 1, 0.5, 1 / 3, 0.25, 1e-5, 0.9])),
        "groups": rng.integers(2, size=n) if draw(st.booleans()) else None,
        "inclusive": draw(st.booleans()),
        "offset": draw(st.integers(0, 1)),
        "metric": draw(st.sampled_from(["iou", "ios"])),
        "score_threshold": draw(st.sampled_from([None, -2])),
    }


@pytest.mark.slow
@settings(max_examples=300)
@given(awkward(150))
def test_awkward_boxes(arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tree_cpu, "UNSORTED_UP_TO", 30)
        check(Device("cpu"), **arguments)


@pytest.mark.slow
@given(awkward(80))
def test_awkward_boxes_on_cuda(cuda, arguments):
    check(cuda, **arguments)


class TestSieve:
    """Short lists take the way of long ones."""

    @pytest.fixture(autouse=True)
    def _sifted(self, monkeypatch):
        monkeypatch.setattr(greedy, "SIFTED", 1)

    @pytest.mark.parametrize("name", SCENES)
    def test_scenes(self, cuda, name):
        check(cuda, *SCENES[name](2 * size_for(cuda)), 0.5)

    def test_groups_limits_and_thresholds(self, cuda, rng):
        boxes, scores = scene(rng, n := size_for(cuda))
        check(cuda, boxes, scores, 0.3, rng.integers(-2, 3, n) << 60, score_threshold=0.2)
        check(cuda, boxes, scores, 0.3, max_output=9, metric="ios")
        check(cuda, boxes, scores, 0.3, score_threshold=2)

    def test_rotated(self, cuda, rng):
        check(cuda, *rotated_scene(rng, 70 if cuda.simulated else 530, 20, f32), 0.3)

    @pytest.mark.parametrize("visits", [0, 2])
    def test_boxes_that_it_gives_up_on(self, cuda, visits, rng, monkeypatch):
        monkeypatch.setattr(sieve_cuda, "MOST_VISITS", visits)
        check(cuda, *scene(rng, size_for(cuda), dtype=f32), 0.5)

    def test_the_chain_gets_next_to_nothing(self, cuda, rng, monkeypatch):
        left, chain = [], sieve_cuda.nms_cuda.suppress

        def noting(boxes, groups, test, order, state, kept):
            left.append(int(state[0, sieve_cuda.CANDIDATES]))
            chain(boxes, groups, test, order, state, kept)

        monkeypatch.setattr(sieve_cuda.nms_cuda, "suppress", noting)
        check(cuda, *scene(rng, size_for(cuda), dtype=f32), 0.5)
        assert left[0] < size_for(cuda) / 20

    def test_nan_is_refused(self, cuda):
        with pytest.raises(ValueError, match="NaN.*row 1"):
            cuda.call(jo.nms, f32([[0, 0, 1, 1], [0, np.nan, 1, 1]]), f32([1, 2]), 0.5)

    @pytest.mark.slow
    @given(awkward(80))
    def test_awkward_boxes(self, cuda, arguments):
        check(cuda, **arguments)


@pytest.mark.real_gpu
def test_memory_is_linear(device):
    n = 400_000
    corners = np.column_stack(np.divmod(np.arange(n), 1000)).astype(f32) * 3
    args = device.put((np.hstack([corners, corners + 2]), np.linspace(1, 0, n, dtype=f32)))
    jo.nms(args[0][:999], args[1][:999], 0.5)
    tracemalloc.start()
    kept = jo.nms(*args, 0.5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(device.get(kept), np.arange(n))
    assert peak < 150 * n


@pytest.mark.real_gpu
def test_many_chunks_at_once(cuda, rng):
    boxes, scores = scene(rng, 300_000, dtype=f32)
    for options in ({}, {"max_output": 20_000}):
        assert_array_equal(
            cuda.call(jo.nms, boxes, scores, 0.5, **options), jo.nms(boxes, scores, 0.5, **options)
        )


def test_waits_once(cuda, rng):
    args = cuda.put(scene(rng, 20, dtype=f32))
    with cuda.counting() as count:
        jo.nms(*args, 0.5)
    assert count.waits <= 1 and count.launches <= 3


def test_rotated(device, rng):
    boxes, scores = rotated_scene(rng, 70 if device.simulated else 530, 20, f32)
    check(device, boxes, scores, 0.3, max_output=40)
    check(device, boxes[:40], scores[:40], 0, rng.integers(2, size=40))


def test_rotated_boxes_with_no_area_or_no_bounds_are_kept(device):
    boxes = f32(
        [
            [0, 0, 0, 2, 1],
            [0, 0, 0, 2, 1],
            [np.inf, 0, 2, 2, 0],
            [0, 0, 2, 2, np.inf],
            [0, 0, 2, 2, 0],
        ]
    )
    assert device.call(jo.rotated_nms, boxes, None, 0.1).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("where", ["boxes", "scores"])
def test_nan_names_its_row(device, where, rng):
    data = dict(zip(("boxes", "scores"), scene(rng, 40, dtype=f32), strict=True))
    data["scores"][[21, 37]] = 0.001
    data[where].reshape(40, -1)[[21, 37], -1] = np.nan
    for limit in (None, 0, 1):
        with pytest.raises(ValueError, match="NaN.*row 21"):
            device.call(jo.nms, **data, iou_threshold=0.5, max_output=limit)
    check(device, **data, threshold=0.5, score_threshold=0.002)


def test_the_score_threshold_has_the_precision_of_the_scores(device):
    boxes, scores = np.zeros((2, 4), f32), f32([0.4, 0.5])
    assert device.call(jo.nms, boxes, scores, 0.5, score_threshold=0.4).tolist() == [1]
    assert device.call(jo.nms, boxes, scores, 0.5, score_threshold=1e300).tolist() == []


def test_an_empty_list_is_no_boxes():
    assert_array_equal(jo.batched_nms([], [], [], 0.5), np.zeros(0, np.int64), strict=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"boxes": np.ones((2, 5))}, ValueError, r"boxes must have shape \(N, 4\).*\(2, 5\)"),
        ({"boxes": np.ones(4)}, ValueError, r"boxes must have shape \(N, 4\)"),
        ({"boxes": None}, TypeError, "boxes must be an array"),
        ({"scores": np.ones(3)}, ValueError, "scores must have one value for each box"),
        ({"scores": np.ones((2, 1))}, ValueError, "scores must have one value for each box"),
        ({"groups": [1]}, ValueError, "groups must have one value for each box"),
        ({"groups": ["cat", "dog"]}, TypeError, "groups must hold"),
        ({"iou_threshold": 1.5}, ValueError, r"iou_threshold must be in \[0, 1\], got 1.5"),
        ({"iou_threshold": np.nan}, ValueError, "iou_threshold must be in"),
        ({"iou_threshold": "0.5"}, TypeError, "iou_threshold must be a real number"),
        ({"score_threshold": np.nan}, ValueError, "score_threshold must be a number"),
        ({"scores": None, "score_threshold": 0}, ValueError, "score_threshold needs scores"),
        ({"max_output": -1}, ValueError, "max_output must be at least 0"),
        ({"max_output": 2.0}, TypeError, "max_output must be an integer"),
        ({"metric": "rotated"}, ValueError, "metric must be one of 'iou', 'ios'"),
        ({"offset": 2}, ValueError, "offset must be at most 1"),
        ({"inclusive": "no"}, TypeError, "inclusive must be True or False"),
    ],
)
def test_bad_input(change, error, message):
    good = {"boxes": np.ones((2, 4)), "scores": np.ones(2), "groups": [0, 0], "iou_threshold": 0.5}
    with pytest.raises(error, match=message):
        jo.batched_nms(**{**good, **change})


@pytest.mark.slow
def test_warming_up_reaches_the_kernels_of_large_inputs(rng):
    warm_up(lambda x: x, f32)
    kernels = (
        nms_cpu._sweep("iou", False),
        nms_cpu._greedy("iou"),
        tree_cpu._curve_kernel(4),
        tree_cpu.share_out,
    )
    before = [len(kernel.dispatcher.signatures) for kernel in kernels]
    with threads(2):
        jo.batched_nms(*scene(rng, 9000, dtype=f32), np.arange(9000) % 7, 0.5)
    assert all(before) and before == [len(kernel.dispatcher.signatures) for kernel in kernels]


@pytest.mark.parametrize("count", [2, 5])
def test_sorting_and_laying_out_on_several_threads(count, rng, monkeypatch):
    monkeypatch.setattr(pool, "GRAIN", 2)
    with threads(count):
        for n in (1, 2, 3, 700):
            check(Device("cpu"), *scene(rng, n, dtype=f32), 0.3)
