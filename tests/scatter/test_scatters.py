import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitops as jo
from tests.scatter import reference


def scatter(name):
    return getattr(jo, f"scatter_{name}")


def assert_same(got, want):
    assert got.dtype == want.dtype and got.shape == want.shape
    if want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
    else:
        np.testing.assert_array_equal(got, want)


def test_last_duplicate_wins(device):
    got = device.call(jo.scatter_update, np.zeros(2, int), np.array([1, 1, 1]), np.array([5, 6, 7]))
    assert got.tolist() == [0, 7]


# (outer, slots, inner, items): values, partial tables, planes, grouped rows, a sparse table
SHAPES = [(1, 40, 1, 70), (1, 3, 2, 60), (3, 5, 1, 20), (2, 70, 9, 30), (1, 900, 1, 25)]


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("name", reference.SCATTERS)
def test_every_path(device, name, rng):
    for k, (outer, n, inner, m) in enumerate(SHAPES):
        target = rng.uniform(0.5, 2, (outer, n, inner)).astype(np.float32)
        updates = rng.uniform(0.5, 1.6, (outer, m, inner)).astype(np.float32)
        ids = np.repeat(rng.integers(-1, n + 1, m), rng.integers(1, 4, m))[:m]
        options = {"axis": 1, "mode": "drop"}
        want = reference.scatter(name, target, ids, updates, **options)
        if name != "update":
            options["deterministic"] = k == 3
        assert_same(device.call(scatter(name), target, ids, updates, **options), want)
        if name in ("update", "add"):
            got = device.call(scatter(name), target.copy(), ids, updates, inplace=True, **options)
            assert_same(got, want)


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        ("bool", "update add mul min max"),
        ("int8", "add min"),
        ("uint16", "sub"),
        ("int32", "mul max"),
        ("uint32", "sub max"),
        ("int64", "add"),
        ("uint64", "min"),
    ],
)
def test_integers_are_exact_and_wrap(device, dtype, names, rng):
    def values(n):
        return (
            rng.integers(0, 2**64, n, np.uint64).astype(dtype)
            if dtype != "bool"
            else rng.random(n) < 0.5
        )

    for name in names.split():
        for n in (6, 40):
            arguments = values(n), np.sort(rng.integers(0, 6, 20)), values(20)
            assert_same(device.call(scatter(name), *arguments), reference.scatter(name, *arguments))


@st.composite
def indexings(draw):
    """A table's shape, an axis, indices of any form, and a mode."""
    shape = tuple(draw(st.lists(st.integers(1, 4), min_size=1, max_size=4)))
    axis = draw(st.integers(0, len(shape) - 1))
    mode = draw(st.sampled_from(["raise", "drop", "clip", "wrap"]))
    extent = tuple(draw(st.lists(st.integers(0, 3), max_size=2)))
    rng, margin, parts = np.random.default_rng(draw(st.integers(0, 99))), 5 * (mode != "raise"), []
    for n in shape[axis : axis + draw(st.integers(1, 3))]:
        part = rng.integers(-margin, n + margin, extent[draw(st.integers(0, 2)) :])
        dtype = draw(st.sampled_from(["int64", "int8", "uint64"]))
        parts.append(
            np.asarray(part, int).astype(dtype) if part.ndim or draw(st.booleans()) else int(part)
        )
    indices = tuple(parts) if len(parts) > 1 or draw(st.booleans()) else parts[0]
    return shape, indices, {"axis": axis - draw(st.booleans()) * len(shape), "mode": mode}


@given(indexings(), st.sampled_from(["update", "add"]), st.integers(0, 4), st.booleans())
def test_any_index(device, indexing, name, dropped_axes, transposed):
    shape, indices, options = indexing
    rng = np.random.default_rng(0)
    x = rng.normal(size=shape[::-1] if transposed else shape)
    placed = device.put(x.copy())
    x, placed = (x.T, placed.T) if transposed else (x, placed)
    items = reference.gather(x, indices, fill_value=7, **options)
    assert_same(device.get(jo.gather(placed, device.put(indices), fill_value=7, **options)), items)
    updates = rng.normal(size=items.shape[dropped_axes:])
    want = reference.scatter(name, x, indices, updates, **options)
    assert_same(device.call(scatter(name), x, indices, updates, **options), want)
    assert scatter(name)(placed, *device.put((indices, updates)), inplace=True, **options) is placed
    assert_same(device.get(placed), want)


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("dtype", ["bool", "float16", "float32"])
def test_gather_in_threads(device, dtype, rng):
    for shape in ((2, 9), (2, 9, 5)):
        x, ids = rng.integers(0, 3, shape).astype(dtype), rng.integers(-1, 10, 21)
        options = {"axis": 1, "mode": "drop", "fill_value": 1}
        assert_same(device.call(jo.gather, x, ids, **options), reference.gather(x, ids, **options))


@pytest.mark.parametrize("name", ["min", "max"])
def test_nan_spreads_from_either_side(device, name):
    target, updates = np.array([np.nan, 1, 1, -np.nan]), np.array([0, np.nan, 5, 5, np.nan, 9.0])
    assert np.isnan(device.call(scatter(name), target, np.array([0, 1, 1, 2, 2, 3]), updates)).all()


def test_in_place_leaves_the_rest_of_the_base_alone(device):
    base = np.arange(48.0).reshape(6, 8)
    placed = device.put(base.copy())
    jo.scatter_add(placed[::-2, 1:6:2], [2, -1, 2], 100, inplace=True, mode="drop")
    base[::-2, 1:6:2][2] += 200
    assert_same(device.get(placed), base)


def test_in_place_with_overlapping_arguments(device):
    x = device.put(np.arange(6))
    jo.scatter_update(x, [1, 2, 3, 4, 5], x[:5], inplace=True)
    assert device.get(x).tolist() == [0, 0, 1, 2, 3, 4]
    x = device.put(np.array([1, 2, 0]))
    jo.scatter_add(x, x, 10, inplace=True)
    assert device.get(x).tolist() == [11, 12, 10]


def test_half_precision_in_place_is_summed_wider(device):
    x = device.put(np.array([2048, 1], np.float16))
    jo.scatter_add(x, [0, 0, 0, 0], 0.5, inplace=True)
    assert_same(device.get(x), np.array([2050, 1], np.float16))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("step", [1, 2])
def test_few_items_need_no_memory_like_the_target(dtype, step):
    x = np.zeros(2_000_000, dtype)[::step]

    def work():
        for name in ("add", "update"):
            scatter(name)(x, [5, 900_000, 5], 1.0, inplace=True)
        return jo.gather(x, [5, 6])

    work()
    tracemalloc.start()
    assert work().tolist() == [1, 0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


def test_torch_target_is_changed_in_place():
    torch = pytest.importorskip("torch")
    x = torch.zeros(3, 2)
    assert jo.scatter_add(x, torch.tensor([2, 2]), 1.5, inplace=True) is x
    assert x[2].tolist() == [3, 3]


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    ("indices", "message"),
    [
        (np.array([[0, 1], [3, 9]]), r"indices\[1, 0\] must be in \[0, 3\), got 3"),
        (np.array([0, -1], np.int32), r"indices\[1\] .* got -1"),
        (np.array([0, 2**63 + 1], np.uint64), f"got {2**63 + 1}"),
        (np.array(5), r"indices must be in \[0, 3\), got 5"),
        (2**70, f"got {2**70}"),
        ((np.array([0, 0]), np.array([1, 2])), r"indices\[1\]\[1\] must be in \[0, 2\), got 2"),
    ],
)
def test_bad_index_changes_nothing(device, indices, message, inplace):
    x, indices = device.put((np.zeros((3, 2)), indices))
    for op in (jo.scatter_update, jo.scatter_add):
        with pytest.raises(IndexError, match=message):
            op(x, indices, 1.0, inplace=inplace)
    with pytest.raises(IndexError, match=message):
        jo.gather(x, indices)
    assert not device.get(x).any()


def test_indices_are_checked_when_there_is_nothing_to_write(device):
    with pytest.raises(IndexError):
        device.call(jo.scatter_add, np.zeros((2, 0)), np.array([2]), 1)
    for mode in ("raise", "clip", "wrap"):
        with pytest.raises(IndexError):
            device.call(jo.gather, np.zeros(0), np.array([0]), mode=mode)
    assert device.call(jo.gather, np.zeros(0), np.array([0]), mode="drop", fill_value=3) == 3


def test_coordinates_cannot_overflow_into_a_slot(device):
    indices = (np.array([2**62, 0]), np.array([1, 4]))
    assert not device.call(jo.scatter_add, np.zeros((2, 4)), indices, 1, mode="drop").any()


X, INTS = np.zeros(3), np.zeros(3, np.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jo.scatter_add(X, [0.0], 1), TypeError, "indices must hold integers"),
        (lambda: jo.scatter_add(X, [True] * 3, 1), TypeError, "indices must hold integers"),
        (lambda: jo.scatter_add(X, 1.0, 1), TypeError, "indices must hold integers"),
        (lambda: jo.scatter_add(X, (0, 0), 1), ValueError, "indices must hold 1 to 1"),
        (lambda: jo.gather(np.eye(3), ([0, 1], [0, 1, 2])), ValueError, "broadcast together"),
        (lambda: jo.gather(np.eye(3), (0, None)), TypeError, r"indices\[1\]"),
        (lambda: jo.scatter_add(np.eye(2), [0, 1], np.ones((2, 3))), ValueError, "updates must"),
        (lambda: jo.scatter_add(INTS, [0], [0.5]), TypeError, "updates must hold integers"),
        (lambda: jo.scatter_add(INTS, [0], 300), ValueError, "uint8 can hold"),
        (lambda: jo.scatter_div(INTS, [0], 1), TypeError, "target must hold floats"),
        (lambda: jo.scatter_sub(X > 0, [0], True), TypeError, "bool"),
        (lambda: jo.scatter_add(X, [0], 1, mode="fill"), ValueError, "mode must be one of"),
        (lambda: jo.scatter_add(X, [0], 1, axis=1), ValueError, "axis"),
        (lambda: jo.scatter_add(X, [0], 1, deterministic="no"), TypeError, "deterministic"),
        (lambda: jo.scatter_add([0.0], [0], 1, inplace=True), TypeError, "target is written"),
        (lambda: jo.scatter_add(np.broadcast_to(X, 3), 0, 1, inplace=True), ValueError, "writable"),
        (lambda: jo.scatter_add(X, 0, jo.Variable(1.0), inplace=True), TypeError, "in place"),
        (lambda: jo.gather(INTS, [0], fill_value=np.nan), ValueError, "fill_value"),
        (lambda: jo.gather(X, [0], fill_value="0"), TypeError, "fill_value"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.huge
@pytest.mark.real_gpu
def test_more_than_2_31_elements(device):
    x = device.xp.zeros((2**21 + 1, 1024), np.uint8)
    jo.scatter_add(x, [2**21, 2**21], 3, inplace=True)
    jo.scatter_update(x.ravel(), [2**31 + 1], 9, inplace=True)
    assert device.get(jo.gather(x, 2**21))[:3].tolist() == [6, 9, 6]


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_rows_that_bypass_the_caches(dtype, rng):
    x, ids = rng.integers(0, 99, (2, 7, 37)).astype(dtype), np.array([3, -1, 0, 6, 3, 7])
    want = reference.gather(x, ids, 1, "drop", 5)
    np.testing.assert_array_equal(jo.gather(x, ids, axis=1, mode="drop", fill_value=5), want)
