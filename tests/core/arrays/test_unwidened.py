"""Ops read half precision where it lies, and give what its values would in float32."""

import tracemalloc

import numpy as np
import pytest

import jitops as jo
from jitops._core import tree
from jitops._core.arrays import kinds, unwidened
from jitops._core.calls import replay

torch = pytest.importorskip("torch")
IDS, SOURCES = [3, 0, 0, 3, 1, 3], [5, 5, 2, 0, 1, 4]
LABELS = np.arange(30).reshape(5, 6) // 4 % 3
BOXES = [[0.5, 1.0, 7.0, 8.5], [-2.0, -1.0, 30.0, 30.0]]
COLUMNS = ["sum", "std", "min", "argmax", "median", "weighted_centroid"]
REDUCTIONS = ["sum", "prod", "max", "mean", "var", "logsumexp", "argmin", "softmax"]


def _pyramid(*levels):
    return jo.pyramid_roi_align(list(levels), BOXES, 2, spatial_scales=(1, 0.5), canonical_size=30)


CALLS = {
    **{x: (lambda a, x=x: getattr(jo, f"segment_{x}")(a, IDS), [(6, 3)]) for x in REDUCTIONS},
    "propagate": (lambda x, w: jo.propagate(x, SOURCES, IDS, weights=w), [(6, 75), (6,)]),
    "scatter_add": (lambda x: jo.scatter_add(x.new_ones(4, 3).float(), IDS, x), [(6, 3)]),
    "in place": (lambda x: jo.scatter_update(x.float(), SOURCES, x, inplace=True), [(6, 3)]),
    "broadcast": (lambda x: jo.scatter_max(x.new_ones(4, 20).float(), IDS, x), [(1, 20)]),
    "strided": (lambda x: jo.segment_sum(x.T[::2], IDS), [(3, 12)]),
    "table": (lambda x: jo.region_stats(LABELS.tolist(), x, properties=COLUMNS), [(5, 6, 2)]),
    "roi_align": (lambda x: jo.roi_align(x, BOXES, 3), [(1, 9, 9, 10)]),
    "channels last": (lambda x: jo.roi_align(x.permute(0, 3, 1, 2), BOXES, 1), [(1, 9, 10, 33)]),
    "pyramid": (_pyramid, [(1, 2, 12, 12), (1, 2, 3, 3)]),
}


@pytest.fixture
def forbid_copies(monkeypatch):
    """Once it is called, small arrays count as large, and the border may not widen any."""

    def forbid():
        def astype(self, x, name, like=None):
            assert name != "float32"
            return originals[type(self)](self, x, name, like)

        originals = {type(x): type(x).astype for x in (kinds.NUMPY, kinds.TORCH, kinds.JAX)}
        for kind in originals:
            monkeypatch.setattr(kind, "astype", astype)
        monkeypatch.setattr(unwidened, "LARGE", 12)
        monkeypatch.setattr(replay.Plans, "run", lambda *_: None)

    return forbid


def assert_rounded(got, want):
    for a, b in zip(tree.leaves(got), tree.leaves(want), strict=True):
        torch.testing.assert_close(a, b.to(a.dtype), equal_nan=True)


@pytest.mark.compiled
@pytest.mark.parametrize("name", CALLS)
def test_the_same_as_in_float32(name, device, tensor_on, forbid_copies, rng):
    call, shapes = CALLS[name]
    dtype = (torch.float16, torch.bfloat16)[list(CALLS).index(name) % 2]
    args = [tensor_on(rng.normal(size=shape)).to(dtype) for shape in shapes]
    want = call(*[x.float() for x in args])
    forbid_copies()
    assert_rounded(call(*args), want)


@pytest.mark.parametrize("route", ["sorted", "buckets", "parts"])
def test_the_routes_of_large_reductions(route, forbid_copies, rng):
    count, rows = {"sorted": (50, 9000), "buckets": (8000, 9000), "parts": (50, 20_000)}[route]
    ids = rng.integers(0, count, rows)
    ids = np.sort(ids) if route == "sorted" else ids
    x = rng.normal(size=(rows, 32)).astype(np.float16)
    sums = np.zeros((count, 32))
    np.add.at(sums, ids, x)
    forbid_copies()
    got = jo.segment_sum(x, ids, deterministic=True)
    np.testing.assert_allclose(got, sums[: len(got)], 1e-3, 1e-6)
    with np.errstate(invalid="ignore"):
        means = sums[: len(got)] / np.bincount(ids)[:, None]
    np.testing.assert_allclose(jo.segment_mean(x, ids, deterministic=True), means, 1e-3, 1e-6)


def test_updates_that_are_many_or_lie_in_the_target(forbid_copies, rng):
    x, order = rng.normal(size=(3000, 16)).astype(np.float16), rng.permutation(3000)
    want = x[np.argsort(order)]
    forbid_copies()
    np.testing.assert_array_equal(jo.scatter_update(np.zeros(x.shape, np.float32), order, x), want)
    np.testing.assert_array_equal(jo.scatter_update(x, order, x, inplace=True), want)


def test_a_watershed_orders_float16_as_it_is(device, forbid_copies):
    image = np.array([-3, -2.5, -0.0, 0.0, 6e-8, np.inf, 1, -1, -np.inf], np.float16)
    markers = np.array([1, 0, 0, 0, 0, 0, 0, 0, 2])
    forbid_copies()
    assert device.call(jo.watershed, image, markers).tolist() == [1] * 6 + [2] * 3
    image[3] = np.nan
    with pytest.raises(ValueError, match="image must not hold NaN"):
        device.call(jo.watershed, image, markers)


def test_jax_and_read_only_arrays(forbid_copies, rng):
    jnp = pytest.importorskip("jax.numpy")
    x = rng.integers(-9, 9, (6, 4))
    want = np.array([x[np.equal(IDS, k)].sum(0) for k in range(4)])
    forbid_copies()
    for given in (jnp.asarray(x, jnp.bfloat16), np.asarray(jnp.asarray(x, jnp.bfloat16))):
        got = jo.segment_sum(given, IDS)
        assert type(got) is type(given) and got.dtype == given.dtype
        np.testing.assert_array_equal(np.asarray(got, float), want)


def test_what_cannot_be_read_directly_is_still_right(monkeypatch, rng):
    monkeypatch.setattr(unwidened, "LARGE", 12)
    x = rng.integers(-9, 9, (6, 4))
    want = np.array([x[np.equal(IDS, k)].sum(0) for k in range(4)])
    np.testing.assert_array_equal(jo.segment_sum(x.astype(">f2"), IDS), want)

    weights = torch.ones(6, requires_grad=True)
    jo.propagate(torch.tensor(x).half(), SOURCES, IDS, weights=weights).sum().backward()
    np.testing.assert_array_equal(weights.grad, x[SOURCES].sum(1))

    fine, coarse = (torch.tensor(rng.normal(size=s)).half() for s in CALLS["pyramid"][1])
    assert_rounded(_pyramid(fine, coarse.float()), _pyramid(fine.float(), coarse.float()))
    with pytest.raises(TypeError, match="data must be a dense tensor"):
        jo.segment_sum(torch.ones(6, 4).half().to_sparse(), IDS)


def test_memory_of_a_first_call(rng):
    x, ids = rng.normal(size=(20_000, 64)).astype(np.float16), rng.integers(0, 10, 20_000)
    for call in (jo.segment_mean, lambda x, ids: jo.region_stats(ids + 1, x, properties="mean")):
        call(x[1:], ids[1:])
        tracemalloc.start()
        try:
            call(x, ids)
            assert tracemalloc.get_traced_memory()[1] < x.nbytes / 2
        finally:
            tracemalloc.stop()
