"""Uses whose cost must follow the elements that they touch, and not the size of a table."""

import tracemalloc

import numpy as np
import pytest

import jitops as jo
from jitops.autodiff import shapes
from jitops.scatter import primitives


def peak(call):
    call()
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("look_up", "owner", "whole"),
    [
        (lambda x, i: x[i], shapes, "_embed"),
        (lambda x, i: x[[i]], primitives, "total"),
        (lambda x, i: jo.gather(x, [i]), primitives, "total"),
    ],
)
def test_many_lookups_make_one_whole_gradient(look_up, owner, whole, device, monkeypatch):
    made, make = [], getattr(owner, whole)
    monkeypatch.setattr(owner, whole, lambda *args, **how: made.append(1) or make(*args, **how))
    ids = np.arange(30) % 7
    gradient = jo.grad(lambda x: sum(look_up(x, int(i)).sum() for i in ids))
    got = device.call(gradient, np.ones((50, 2)))
    np.testing.assert_array_equal(got, np.bincount(ids, minlength=50)[:, None] * [1, 1])
    assert len(made) == 1


def test_lookups_leave_a_shared_gradient_alone():
    seed = np.ones(3)
    _, pullback = jo.vjp(lambda x, y: (x[0], x[1], x + y, x[2]), np.zeros(3), np.zeros(3))
    for _ in range(2):
        by_x, by_y = pullback((1.0, 2.0, seed, 3.0))
        assert (by_x.tolist(), by_y.tolist(), seed.tolist()) == ([2, 3, 4], [1] * 3, [1] * 3)


def test_a_softmax_of_sparse_ids(device):
    ids = [0, 10**7, 10**7, -1]
    got, held = peak(lambda: device.call(jo.segment_softmax, np.ones(4), ids, mode="drop"))
    assert got.tolist() == [1, 0.5, 0.5, 0] and held < 10**7


def test_only_the_rows_that_are_gathered_are_converted():
    table = np.arange(200_000 * 16, dtype=">f4").reshape(-1, 16)
    got, held = peak(lambda: jo.gather(table, [7, 3]))
    np.testing.assert_array_equal(got, table[[7, 3]].astype("f4"), strict=True)
    assert held < 100_000


def test_a_pairwise_gradient(rng):
    boxes = np.sort(rng.random((1000, 2, 2), np.float32), 1).reshape(-1, 4)
    gradient = jo.grad(lambda a, b: jo.box_iou(a, b, metric="ciou").sum(), (0, 1))
    assert peak(lambda: gradient(boxes, boxes + 0.1))[1] < 4 * 4 * 1000**2
