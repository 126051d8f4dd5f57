"""Ops read narrow dtypes where they lie, and give what their values would in a wide one."""

import tracemalloc

import numpy as np
import pytest
from scipy import special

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


def _detect(scores):
    boxes = torch.arange(160.0, device=scores.device).view(2, 20, 4).sqrt()
    return jo.multiclass_nms(boxes, scores, 0.1, score_threshold=0.5, max_output=9)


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
    "half target": (lambda x, u: jo.scatter_add(x, IDS, u), [(9, 3), (6, 3)]),
    "few slots": (lambda x, u: jo.scatter_max(x, IDS, u), [(4, 3), (3,)]),
    "gather": (lambda x: jo.gather(x, [7, 1], mode="drop", fill_value=0.3), [(6, 3)]),
    "box_iou": (jo.box_iou, [(4, 4), (3, 4)]),
    "match_boxes": (lambda a: jo.match_boxes(a, a[:2].float(), 0.3, keep_best=True), [(9, 4)]),
    "dropout": (lambda x: jo.nn.dropout(x, 0.3, rng=0), [(6, 3)]),
    "add_noise": (lambda x: jo.random.add_noise(x, 0.5, rng=0), [(6, 3)]),
    "label": (lambda x: jo.label(x.relu().round(), by_value=True), [(9, 20)]),
    "fill_holes": (lambda x: jo.fill_holes(x * (x > -1)), [(9, 9)]),
    "local_maxima": (lambda x: jo.local_maxima(x, min_distance=2, threshold=0.5), [(9, 30)]),
    "multiclass_nms": (_detect, [(2, 20, 3)]),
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


def peak_of(function, *args, **options):
    tracemalloc.start()
    try:
        function(*args, **options)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_rounded(got, want):
    for a, b in zip(tree.leaves(got), tree.leaves(want), strict=True):
        torch.testing.assert_close(a, b.to(a.dtype) if hasattr(b, "to") else b, equal_nan=True)


@pytest.mark.compiled
@pytest.mark.parametrize("name", CALLS)
def test_the_same_as_in_float32(name, device, tensor_on, forbid_copies, rng):
    call, shapes = CALLS[name]
    dtype = (torch.float16, torch.bfloat16)[list(CALLS).index(name) % 2]
    args = [tensor_on(rng.normal(size=shape)).to(dtype) for shape in shapes]
    want = call(*[x.float() for x in args])
    forbid_copies()
    assert_rounded(call(*args), want)


@pytest.mark.parametrize("name", ["sum", "max", "propagate", "half target", "few slots", "gather"])
def test_gradients_of_two_orders(name, device, tensor_on, forbid_copies, rng):
    def slopes(args):
        y = call(*[x.requires_grad_() for x in args])
        first = torch.autograd.grad(y, args, seed.to(y.dtype), retain_graph=True)
        again = torch.autograd.grad(
            y, args, weight := seed.to(y.dtype).requires_grad_(), True, True
        )
        return y, first, torch.autograd.grad(again, weight, [x.detach() for x in args])

    call, shapes = CALLS[name]
    args = [tensor_on(rng.normal(size=shape)).bfloat16() for shape in shapes]
    seed = tensor_on(rng.integers(-4, 4, call(*args).shape))
    want = slopes([x.float() for x in args])
    forbid_copies()
    assert_rounded(slopes(args), want)


def test_a_few_rows_of_a_bfloat16_table_cost_only_those(device, tensor_on, forbid_copies):
    table = tensor_on(np.zeros((400_000, 8), np.float32)).bfloat16()
    rows = torch.full_like(table[:3], 1 + 2**-7)
    forbid_copies()
    jo.scatter_add(table, [5, 9, 5], rows, inplace=True)
    before = table._version
    assert peak_of(jo.scatter_add, table, [5, 9, 5], rows, inplace=True) < table.nbytes / 2
    assert table._version > before
    assert table[:, 0].nonzero().tolist() == [[5], [9]]
    assert table[[5, 9], 7].tolist() == [4 + 2**-5, 2 + 2**-6]


def _standardized(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


ON_INTEGERS = {
    "uint8": (lambda x: jo.standardize(x, (0, 1)), lambda x: _standardized(x, (0, 1))),
    "uint16": (jo.layer_norm, lambda x: _standardized(x, -1)),
    "int16": (jo.softmax, lambda x: special.softmax(x, -1)),
    "bool": (lambda x: jo.logsumexp(x, 0), lambda x: special.logsumexp(x, 0)),
}


@pytest.mark.compiled
@pytest.mark.parametrize("dtype", ON_INTEGERS)
def test_integers_pass_for_float64(dtype, device, monkeypatch, rng):
    ours, theirs = ON_INTEGERS[dtype]
    shape = (3, 5, 8) if device.simulated else (400, 300, 8)
    x = rng.integers(-3, 3, shape).astype(dtype if dtype != "bool" else "u1").view(dtype)
    monkeypatch.setattr(unwidened, "LARGE", 12)
    got = device.call(ours, x)
    np.testing.assert_allclose(got, theirs(x.astype(float)), 1e-9, 1e-12, strict=True)
    assert device.is_cuda or peak_of(ours, x) < got.nbytes + 4 * x.size


def test_a_weight_has_its_gradient_beside_integers(monkeypatch, rng):
    x, weight = rng.integers(0, 256, (80, 64), np.uint8), torch.ones(64).double().requires_grad_()
    monkeypatch.setattr(unwidened, "LARGE", 12)
    want = _standardized(x.astype(float), -1)
    y = jo.layer_norm(torch.tensor(x), weight)
    (slope,) = torch.autograd.grad((y * y).sum(), weight, create_graph=True)
    for got in slope.detach(), *torch.autograd.grad(slope.sum(), weight):
        np.testing.assert_allclose(got, 2 * (want * want).sum(0))

    y = jo.layer_norm(x, jo.Variable(np.ones(64)))
    jo.scatter_update(x, 0, 0, inplace=True)
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()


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
        assert peak_of(call, x, ids) < x.nbytes / 2
