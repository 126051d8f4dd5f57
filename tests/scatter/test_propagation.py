import tracemalloc

import numpy as np
import pytest

import jitops as jo
from jitops._core.jit import threads as threading
from tests.scatter import reference
from tests.support import threads

REDUCTIONS = ["sum", "mean", "min", "max"]


def composed(x, sources, targets, n, reduce, weights=None):
    messages = x[sources] if weights is None else (x[sources].T * weights).T
    return reference.segment(reduce, messages, targets, n)


@pytest.mark.parametrize("shape", [(), (3,), (8,), (2, 37), (1100,)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_widths_degrees_and_thread_counts(shape, dtype, rng, monkeypatch):
    monkeypatch.setattr(threading, "GRAIN", 4)
    monkeypatch.setattr(threading, "PLANNED_GRAIN", 4)
    x, weights = rng.normal(size=(9, *shape)).astype(dtype), rng.normal(size=150).astype(dtype)
    sources, targets = rng.integers(0, 9, 150), rng.choice([2, 3, 3, 3, 3, 3, *range(9, 20)], 150)
    for ids in (targets, np.sort(targets), np.full(150, 29)):
        for reduce, given in (("sum", None), ("sum", weights), ("max", weights)):
            found = []
            for count in (1, 3, 7):
                with threads(count):
                    found.append(jo.propagate(x, sources, ids, 30, reduce=reduce, weights=given))
                np.testing.assert_array_equal(found[-1], found[0])
            want = composed(x.astype(float), sources, ids, 30, reduce, given)
            np.testing.assert_allclose(found[0], want.astype(dtype), 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("deterministic", [False, True])
def test_edges_out_of_range(reduce, deterministic, device, rng):
    x, (sources, targets) = rng.normal(size=(4, 2)), rng.integers(-1, 5, (2, 40))
    x[1, 0] = np.nan
    kept = (sources >= 0) & (sources < 4) & (targets >= 0) & (targets < 4)
    for mode, edges in (
        ("drop", (sources[kept], targets[kept])),
        ("clip", (sources.clip(0, 3), targets.clip(0, 3))),
        ("wrap", (sources % 4, targets % 4)),
    ):
        options = {"reduce": reduce, "mode": mode, "deterministic": deterministic}
        got = device.call(jo.propagate, x, sources, targets, 4, **options)
        np.testing.assert_allclose(got, composed(x, *edges, 4, reduce))


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_integers(reduce, device):
    x, sources, targets = np.uint8([[200], [100]]), np.array([0, 1, 0]), np.array([2, 2, 0])
    for weights in (None, np.array([3, -2, 1]), np.array([0.5, 1, 2])):
        got = device.call(jo.propagate, x, sources, targets, reduce=reduce, weights=weights)
        np.testing.assert_array_equal(
            got, composed(x, sources, targets, 3, reduce, weights), strict=True
        )


def test_a_hub_is_summed_accurately():
    x, edges = np.full((1, 8), 0.1, np.float32), np.zeros(1_000_000, int)
    np.testing.assert_allclose(jo.propagate(x, edges, edges), 1e5, 1e-6)


def test_tied_messages_share_the_gradient(device):
    def largest(x, weights):
        return jo.propagate(x, [0, 1, 1], [0, 0, 0], reduce="max", weights=weights).sum()

    by_x, by_weight = device.call(
        jo.grad(largest, (0, 1)), np.array([2.0, 1]), np.array([1.0, 2, 1])
    )
    assert (by_x.tolist(), by_weight.tolist()) == ([0.5, 1], [1, 0.5, 0])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"sources": [0, 3]}, IndexError, r"sources\[1\] must be in \[0, 3\), got 3"),
        ({"targets": [-1, 0]}, IndexError, r"targets\[0\] must be in \[0, 2\), got -1"),
        ({"targets": [0]}, ValueError, "targets must have the shape of sources"),
        ({"sources": [[0, 1]]}, ValueError, "sources must have one dimension"),
        ({"sources": [0.0, 1.0]}, TypeError, "sources must hold integers"),
        ({"weights": [[1.0], [1.0]]}, ValueError, "weights must have the shape of sources"),
        ({"reduce": "prod"}, ValueError, "reduce must be one of"),
        ({"num_segments": 2**50}, MemoryError, "would take"),
    ],
)
def test_refused(change, error, message, device):
    arguments = {"sources": [0, 1], "targets": [1, 0], "num_segments": 2} | change
    with pytest.raises(error, match=message):
        device.call(jo.propagate, np.ones((3, 2)), **arguments)


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_no_array_of_messages(reduce, rng):
    x, (sources, targets) = np.ones((50, 256)), rng.integers(0, 50, (2, 20_000))
    gradient = jo.grad(
        lambda x, w: jo.propagate(x, sources, targets, reduce=reduce, weights=w).sum(), (0, 1)
    )
    gradient(x, weights := np.ones(20_000))
    tracemalloc.start()
    try:
        gradient(x, weights)
        assert tracemalloc.get_traced_memory()[1] < 20_000 * 256 * 8 / 20
    finally:
        tracemalloc.stop()
