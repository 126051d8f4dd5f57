import itertools
import tracemalloc

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import jitops as jo
from tests.boxes import reference
from tests.boxes.reference import REAL_SETS, detections, scene
from tests.support import threads


@pytest.mark.parametrize("keep_best", [False, True])
def test_anchors_on_a_grid(device, rng, keep_best):
    """Whole numbers give ties between anchors, between targets, and with the thresholds."""
    side = 4 if device.simulated else 45
    anchors = jo.grid_anchors(
        np.float32([[0, 0, 8, 8], [0, 2, 16, 6], [3, 3, 3, 9]]), 4, side, side
    )
    targets = (
        rng.integers(-4, 4 * side, (side + 3, 2)).repeat(2, 0).reshape(-1, 4).astype(np.float32)
    )
    targets[:, 2:] += rng.integers(-8, 12, (len(targets), 2))
    targets = np.vstack([targets, targets[:2], targets[:1] + 1000])
    for limits in ((0.5, 0.25), (0.3,), (0,), (1, 0)):
        want = reference.match_boxes(anchors, targets, *limits, keep_best=keep_best)
        with threads(3):
            got = device.call(jo.match_boxes, anchors, targets, *limits, keep_best=keep_best)
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("name", REAL_SETS)
def test_real_boxes(name):
    boxes = detections(name)[0]
    anchors, targets = np.delete(boxes, np.s_[::9], 0), boxes[::9]
    got = jo.match_boxes(anchors, targets, 0.7, 0.3, keep_best=True)
    np.testing.assert_array_equal(got, reference.match_boxes(anchors, targets, 0.7, 0.3, True))


def test_matching_builds_no_matrix(rng):
    anchors, targets = (scene(rng, n, dtype=np.float32)[0] for n in (20_000, 200))
    jo.match_boxes(anchors, targets, 0.5, keep_best=True)
    tracemalloc.start()
    found = jo.match_boxes(anchors, targets, 0.5, keep_best=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < found.nbytes + 30_000


def test_bad_boxes(device):
    good = np.ones((3, 4), np.float32)
    assert device.call(jo.match_boxes, good, [], 0.0).tolist() == [-1] * 3
    for value in (np.nan, -np.inf):
        bad = good.copy()
        bad[1, 2] = value
        for name, args in (("anchors", (bad, good)), ("targets", (good, bad))):
            with pytest.raises(ValueError, match=f"{name} must be finite.* in row 1"):
                device.call(jo.match_boxes, *args, 0.5)
    with pytest.raises(ValueError, match=r"low must be in \[0, 0.5\]"):
        jo.match_boxes(good, good, 0.5, 0.6)


def costs(rng, most):
    """Uniform, tied, low-rank and partly forbidden, in all proportions."""
    for trial in itertools.count():
        n, m = rng.integers(1, most, 2)
        cost = [
            rng.normal(size=(n, m)),
            rng.integers(3, size=(n, m)).astype(float),
            np.outer(rng.integers(-9, 9, n), rng.integers(9, size=m)).astype(float),
            np.where(rng.random((n, m)) < 0.5, np.inf, rng.random((n, m))),
        ]
        yield cost[trial % 4]


def total(cost, pairs, max_cost=0):
    rows, columns = pairs
    assert (np.diff(rows) > 0).all() and len(set(columns)) == len(columns)
    return (cost[rows, columns] - max_cost).sum()


def test_against_scipy(rng):
    for cost in itertools.islice(costs(rng, 40), 400):
        for sign in (1, -1):
            try:
                want = linear_sum_assignment(sign * cost, sign < 0)
            except ValueError:
                with pytest.raises(ValueError, match="no feasible assignment"):
                    jo.linear_assignment(sign * cost, maximize=sign < 0)
                continue
            got = jo.linear_assignment(sign * cost, maximize=sign < 0)
            assert len(got[0]) == min(cost.shape)
            assert total(cost, got) == pytest.approx(total(cost, want), abs=1e-11)
        for most in (-1.5, 0.3, 1, 50):
            got, want = (
                jo.linear_assignment(cost, max_cost=most),
                reference.linear_assignment(cost, False, most),
            )
            assert total(cost, got, most) == pytest.approx(total(cost, want, most), abs=1e-10)


def test_a_large_problem_and_real_overlaps(rng):
    cost = rng.random((300, 310))
    np.testing.assert_array_equal(jo.linear_assignment(cost), linear_sum_assignment(cost))
    boxes = detections("detr_motorcycle")[0].astype(float)
    cost = 1 - reference.overlap(boxes[:200], boxes[200:500])
    got, want = (
        jo.linear_assignment(cost, max_cost=0.7),
        reference.linear_assignment(cost, False, 0.7),
    )
    assert total(cost, got, 0.7) == pytest.approx(total(cost, want, 0.7))


def test_both_devices_break_ties_alike(cuda, rng):
    wide = rng.integers(2, size=(3, 70)).astype(float)
    for trial, cost in enumerate([*itertools.islice(costs(rng, 7), 8), wide]):
        most = 1.0 if trial % 2 else None
        got = cuda.call(jo.linear_assignment, cost, max_cost=most)
        np.testing.assert_array_equal(got, jo.linear_assignment(cost, max_cost=most))


def test_max_cost_is_not_a_filter_after_the_fact(device):
    cost = np.array([[0.1, 0.5], [0.5, 0.65]])
    np.testing.assert_array_equal(device.call(jo.linear_assignment, cost, max_cost=0.6), [[0], [0]])
    assert len(jo.linear_assignment(np.float32([[0.3]]), max_cost=0.3)[0]) == 1
    assert len(jo.linear_assignment(np.float16([[0.3]]), max_cost=0.3)[0]) == 1


def test_extreme_numbers(rng):
    cost = np.where(rng.random((12, 12)) < 0.85, np.inf, rng.random((12, 12)))
    want = reference.linear_assignment(cost, False, 100)
    np.testing.assert_array_equal(jo.linear_assignment(cost, max_cost=1e300), want)
    cost = rng.uniform(-1, 1, (9, 9))
    np.testing.assert_array_equal(jo.linear_assignment(cost * 1.7e308), linear_sum_assignment(cost))


def test_a_batch_on_threads(rng):
    cost = rng.random((40, 60, 50))
    with threads(3):
        got = jo.linear_assignment(cost, max_cost=0.02)
    np.testing.assert_array_equal(got, reference.linear_assignment(cost, False, 0.02))
    assert (got[0] == -1).any()


def test_bad_costs(device):
    def refused(cost, message, **options):
        with pytest.raises(ValueError, match=message):
            device.call(jo.linear_assignment, np.array(cost), **options)

    inf = np.inf
    refused([[1, 2], [np.nan, 3]], r"cost must not be NaN, got nan at \(1, 0\)", max_cost=0)
    refused([[1, -inf]], r"cost must be finite, or inf to forbid a pair, got -inf at \(0, 1\)")
    refused([[1, inf]], "cost must be finite, or -inf to forbid", maximize=True)
    refused([[1, inf], [2, inf]], "no feasible assignment: none is left for row 1")
    refused([[[1], [2]], [[inf], [inf]]], r"cost\[1\] must allow a row for each column.* column 0")
    refused([[2**53 + 1, 2**53]], r"cost must be under 2\*\*53")
    refused([1, 2], r"cost must have shape \(N, M\) or \(B, N, M\)")
    refused([[1]], "max_cost must be None with maximize", maximize=True, max_cost=1)
    refused([[1]], "max_cost must be finite", max_cost=inf)
