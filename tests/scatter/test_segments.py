import itertools
import tracemalloc

import numpy as np
import pytest

import jitops as jo
from jitops._core.jit.cuda import BLOCK, CudaKernel
from jitops.scatter.kernels import accumulate_cpu, sorted_cpu
from tests.scatter import reference
from tests.support import threads


def segment(name):
    return getattr(jo, f"segment_{name}")


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("name", reference.SEGMENTS)
def test_ids_of_two_axes_between_others(device, name, rng):
    data = rng.integers(-3, 4, (2, 3, 4, 2)).astype(np.float32)  # with ties and zeros
    ids = rng.choice([-1, 0, 1, 3, 5], (3, 4))
    got = device.call(segment(name), data, ids, 5, axis=1, mode="drop")
    want = reference.segment(name, data, ids, 5, axis=1, mode="drop")
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("name", ["sum", "max"])
@pytest.mark.parametrize("ids", [[3, 3, 9, 1, 5], [-1] * 5])
@pytest.mark.parametrize("n", [12, 99])
def test_bucketed_rows_fill_the_empty_segments(name, ids, n, rng):
    data, ids = rng.normal(size=(2, 5, 9)).astype(np.float32), np.array(ids)
    want = reference.segment(name, data, ids, n, axis=1, mode="drop")
    np.testing.assert_allclose(segment(name)(data, ids, n, axis=1, mode="drop"), want, rtol=1e-6)


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize(("name", "inner"), [("sum", 3), ("mean", 3), ("var", 1), ("argmin", 1)])
def test_sorted_ids_and_those_that_only_seem_so(name, inner, rng, monkeypatch):
    monkeypatch.setattr(sorted_cpu, "GRAIN", 1)
    monkeypatch.setattr(sorted_cpu, "_SAMPLES", 1)
    runs = np.repeat([2, 3, 4, 7, 8, 11], [1, 40, 2, 9, 8, 1])
    data = rng.integers(-3, 3, (len(runs), inner)).astype(np.float32)
    for at, stray in [(0, 2), *itertools.product(range(1, 60, 3), (-1, 0, 12, 99))]:
        (ids := runs.copy())[at] = stray
        want = reference.segment(name, data, ids, 14, mode="drop")
        np.testing.assert_allclose(segment(name)(data, ids, 14, mode="drop"), want, 1e-5, 1e-6)
    with pytest.raises(IndexError, match="got 99"):
        segment(name)(data, ids, 14)


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("name", ["sum", "max", "mean", "var", "argmin", "logsumexp"])
def test_every_way_through_the_items(name, rng, monkeypatch):
    """One table or several, short planes side by side, and buckets that are full, thin or empty."""
    monkeypatch.setattr(accumulate_cpu, "NEAR_BYTES", 100)
    for outer, m, n, inner in itertools.product((1, 11), (3, 90), (2, 14, 200), (1, 3, 9)):
        data = rng.integers(-9, 9, (outer, m, inner)).astype(np.float32)
        ids = rng.integers(-1, n + 1, m)
        want = reference.segment(name, data, ids, n, axis=1, mode="drop")
        got = segment(name)(data, ids, n, axis=1, mode="drop")
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)
        with pytest.raises(IndexError, match=rf"segment_ids\[{m - 1}\] .* got {n}"):
            segment(name)(data, np.append(ids[1:] % n, n), n, axis=1)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_positions_tell_huge_integers_apart(device, dtype):
    data, ids = np.iinfo(dtype).max - np.array([1, 2, 0, 0], dtype), np.zeros(4, int)
    assert device.call(jo.segment_argmin, data, ids) == 1
    assert device.call(jo.segment_argmax, data, ids) == 2


@pytest.mark.parametrize("name", ["mean", "var", "argmax", "logsumexp"])
def test_summaries_need_no_temporary_of_the_items(name, rng):
    data, ids = rng.random(500_000, np.float32), rng.integers(0, 100, 500_000)
    segment(name)(data, ids, 100)
    tracemalloc.start()
    segment(name)(data, ids, 100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.nbytes / 10


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "argmax", "max"])
@pytest.mark.parametrize("dtype", ["bool", "int8"])
def test_narrow_integers_do_not_overflow(device, name, dtype):
    data, ids = np.array([100, 120, 0, 110, 7]).astype(dtype), np.array([0, 0, 1, 0, 1], np.int32)
    got = device.call(segment(name), data, ids)
    np.testing.assert_allclose(got, reference.segment(name, data, ids, 2), strict=True)


def test_identities_of_integers(device):
    data, ids = np.array([-4, -2], np.int32), np.array([0, 0])
    assert device.call(jo.segment_max, data, ids, 2).tolist() == [-2, -(2**31)]
    assert device.call(jo.segment_max, data, ids, 2, fill_value=0).tolist() == [-2, 0]


def test_fill_value_marks_only_empty_segments(device):
    data, ids = np.array([-np.inf, 0.0]), np.array([0, 2])
    for name in ("max", "sum", "logsumexp"):
        assert device.call(segment(name), data, ids, fill_value=9).tolist() == [-np.inf, 9, 0]
    got = device.call(jo.segment_softmax, data, ids, 1, mode="drop", fill_value=9)
    assert got.tolist() == [0, 9]


def test_nan_spreads_wherever_it_is(device):
    data = np.array([[np.nan, 2, 2], [2, np.nan, 5], [5, 5, np.nan]])
    for name in ("min", "max", "logsumexp", "softmax", "var"):
        assert np.isnan(device.call(segment(name), data, np.zeros(3, int))).all()
    assert device.call(jo.segment_argmin, data, np.zeros(3, int)).tolist() == [[0, 1, 2]]


def test_extreme_values(device):
    ids = np.array([0, 0, 1, 1, 2, 2])
    data = np.array([3e38, 3e38, -np.inf, -np.inf, np.inf, 1], np.float32)
    want = np.array([3e38, -np.inf, np.inf], np.float32)
    np.testing.assert_array_equal(device.call(jo.segment_mean, data, ids), want)
    np.testing.assert_array_equal(device.call(jo.segment_logsumexp, data, ids), want)
    assert device.call(jo.segment_softmax, data, ids).tolist() == [0.5, 0.5, 0, 0, 1, 0]
    assert np.isnan(device.call(jo.segment_var, data, np.arange(6))[2:5]).all()


def test_logsumexp_of_items_that_keep_rising():
    data = np.linspace(0, 1, 200_000, dtype=np.float32)
    got = jo.segment_logsumexp(data, np.zeros(data.size, int))
    np.testing.assert_allclose(got, np.log(np.exp(data.astype(float)).sum()), rtol=1e-7)


def test_float64_variance_ignores_an_offset_and_a_first_item_far_out(device, rng):
    noise, ids = rng.integers(-8, 8, 400).astype(float), np.arange(400) % 2
    noise[1] = 1e6
    got = device.call(jo.segment_var, noise + 1e15, ids)
    np.testing.assert_allclose(got, [noise[::2].var(), noise[1::2].var()], rtol=1e-13)


def test_variance_ignores_an_offset(device):
    data = np.array([300.1] * 3 + [4097, 4098, 4099, 1e7, 1e7 + 1, 5], np.float32)
    ids = np.array([0, 0, 0, 1, 1, 1, 2, 2, 3])
    got = device.call(jo.segment_var, data, ids, correction=1)
    np.testing.assert_array_equal(got, [0, 1, 0.5, np.nan])


@pytest.mark.real_gpu
def test_sum_of_twenty_million_ones(device):
    ones, ids = np.ones(20_000_000, np.float32), np.zeros(20_000_000, np.int32)
    options = {"deterministic": device.name == "cuda"}
    assert device.call(jo.segment_sum, ones, ids, 1, **options) == 2e7


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize(("slots", "width"), [(1, 1), (4, 8), (5000, 1)])
def test_float32_is_rounded_once(device, slots, width):
    target, ones = np.full((slots, width), 2**24, np.float32), np.ones((50, width), np.float32)
    got = device.call(jo.scatter_add, target, np.zeros(50, int), ones, deterministic=True)
    assert (got[0] == 2**24 + 50).all()


def test_mean_of_half_precision():
    assert jo.segment_mean(np.full(5000, 3, np.float16), np.zeros(5000, int)) == 3


@pytest.mark.parametrize("shape", [(1_200_000,), (40_000, 16), (50_000, 8)])
@pytest.mark.parametrize("order", ["random", "sorted", "skewed"])
def test_same_bits_on_any_number_of_threads(shape, order, rng):
    n = 50 if shape[-1] == 8 else 5000
    ids = rng.zipf(1.3, shape[0]) % n if order == "skewed" else rng.integers(0, n, shape[0])
    ids, data = np.sort(ids) if order == "sorted" else ids, rng.normal(size=shape)
    want, results = np.zeros((n, *shape[1:])), set()
    np.add.at(want, ids, data)
    for count in (1, 2, 5):
        with threads(count):
            results.add(jo.segment_sum(data, ids, n, deterministic=True).tobytes())
            np.testing.assert_allclose(jo.segment_sum(data, ids, n), want, atol=1e-9)
            with pytest.raises(IndexError, match=rf"segment_ids\[{len(ids) - 1}\] .* got {n}"):
                jo.segment_sum(data, np.append(ids[1:], n), n)
    assert len(results) == 1


def test_summaries_repeat_on_any_number_of_threads(rng):
    data, ids, results = rng.normal(size=400_000), rng.integers(0, 50, 400_000), set()
    for count in (1, 2, 5):
        with threads(count):
            got = jo.segment_var(data, ids, 50, deterministic=True)
        results.add(got.tobytes())
    assert len(results) == 1
    np.testing.assert_allclose(got, [data[ids == k].var() for k in range(50)], rtol=1e-12)


def test_table_beyond_the_caches(rng):
    data, ids = rng.normal(size=100_000), rng.integers(-5, 300_000, 100_000)
    want = np.bincount(ids[ids >= 0], data[ids >= 0], 300_000)
    np.testing.assert_allclose(jo.segment_sum(data, ids, 300_000, mode="drop"), want)


def limit_grids(monkeypatch, blocks):
    monkeypatch.setattr(
        CudaKernel, "cover", lambda self, _, *args: self.launch(blocks, BLOCK, *args)
    )


@pytest.mark.usefixtures("as_if_large")
def test_same_bits_in_any_order_of_gpu_threads(cuda, rng, monkeypatch):
    data, ids = rng.normal(size=600) * 10.0 ** rng.integers(-8, 8, 600), rng.integers(0, 3, 600)
    results = set()
    for blocks in (1, 3):
        limit_grids(monkeypatch, blocks)
        got = cuda.call(jo.segment_sum, data, ids, 3, deterministic=True)
        results.add(got.tobytes())
    assert len(results) == 1
    np.testing.assert_allclose(got, np.bincount(ids, data))


@pytest.mark.usefixtures("as_if_large")
def test_ids_that_compete_for_the_cache_of_a_block(cuda, rng, monkeypatch):
    limit_grids(monkeypatch, 1)
    ids = rng.choice([0, 1025, 2050, 1, 1024, 77], 600)  # they share three lines
    data = rng.integers(0, 9, 600).astype(np.float32)
    np.testing.assert_array_equal(cuda.call(jo.segment_sum, data, ids), np.bincount(ids, data))


@pytest.mark.parametrize("n", [2**16 - 1, 2**16])
def test_dropped_ids_stay_apart_in_narrow_sort_keys(device, n):
    ids = np.array([n - 1, n, -1, 2**16, 2**32, 0])
    got = device.call(jo.segment_sum, np.ones(6), ids, n, mode="drop", deterministic=True)
    assert (got[0], got[-1], got.sum()) == (1, 1, 2)


def test_number_of_segments_from_the_ids(device):
    ids = np.array([-3, 2, -1])
    assert device.call(jo.segment_sum, np.ones(3), ids, mode="drop").tolist() == [0, 0, 1]
    assert device.call(jo.segment_sum, np.ones(3), ids, mode="wrap").tolist() == [1, 0, 2]
    assert device.call(jo.segment_mean, np.ones(3), ids - 5, mode="drop").shape == (0,)
    assert device.call(jo.segment_sum, np.ones((0, 2)), ids[:0]).shape == (0, 2)


@pytest.mark.parametrize("name", reference.SEGMENTS)
def test_bad_ids_and_one_id(device, name):
    with pytest.raises(IndexError, match=r"segment_ids\[1\] must be in \[0, 1\), got -2"):
        device.call(segment(name), np.ones(2), np.array([0, -2]))
    got = device.call(segment(name), np.array(2.0), np.array(1), 2)
    want = reference.segment(name, np.array([2.0]), np.array([1]), 2)
    np.testing.assert_allclose(got, want)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jo.segment_sum([1, 2], [0]), ValueError, "segment_ids must match"),
        (lambda: jo.segment_sum([1], [0.0]), TypeError, "segment_ids must hold integers"),
        (lambda: jo.segment_sum([1], [0], -1), ValueError, "num_segments"),
        (lambda: jo.segment_sum([1], [0], 2.0), TypeError, "num_segments"),
        (lambda: jo.segment_sum([1], [2**50]), MemoryError, "would take"),
        (lambda: jo.segment_mean([1], [2**50]), MemoryError, "would take"),
        (lambda: jo.segment_max([1], [0], fill_value=np.nan), ValueError, "fill_value"),
        (lambda: jo.segment_var([1], [0], correction=-1), ValueError, "correction"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
