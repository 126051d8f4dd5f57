"""Moments and the segment reductions, against the ops in memory and exact arithmetic."""

import statistics

import dask.array as da
import numpy as np
import pytest

import jitops as jo
import jitops.dask as jd
from tests.dask.common import assert_same, computed, never_computed, scattered

SEGMENT_OPS = [name for name in jd.__all__ if name.startswith("segment_")]
each_segment_op = pytest.mark.parametrize("name", SEGMENT_OPS)


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), ()], ids=str)
@pytest.mark.parametrize("keepdims", [False, True])
def test_moments_match_numpy(axis, keepdims, rng):
    x = rng.normal(3, 2, (9, 5, 7))
    want = x.mean(axis, keepdims=keepdims), x.var(axis, keepdims=keepdims)
    assert_same(computed(jd.moments(scattered(rng, x), axis, keepdims=keepdims)), want, 1e-12)


@pytest.mark.parametrize("dtype", ["f2", ">f4", "i8"])
def test_moments_keep_the_dtypes(dtype, rng):
    x = rng.uniform(0, 900, (30, 4)).astype(dtype)
    got = computed(jd.moments(scattered(rng, x), 0, correction=1))
    assert_same(got, jo.moments(x, 0, correction=1), 1e-12)


@pytest.mark.parametrize("shape", [(8, 6), (6,), (8, 1), ()], ids=str)
def test_weighted_moments_with_gaps(shape, rng):
    x, weights = rng.normal(size=(8, 6)), np.array(rng.integers(0, 3, shape) + 0.5 * (not shape))
    x[:4, 1] = x[:, 2] = np.nan
    options = {"correction": 1, "skip_nan": True}
    for given in (weights, scattered(rng, weights)):
        got = computed(jd.moments(da.from_array(x, (2, 4)), 0, weights=given, **options))
        assert_same(got, jo.moments(x, 0, weights=weights, **options), 1e-12)


@pytest.mark.parametrize(
    ("x", "options"),
    [
        ([], {}),
        (5.0, {}),
        ([1, np.inf, 2], {}),
        ([np.inf, 1, -np.inf], {}),
        ([1, np.nan, 2], {}),
        ([1e200, -1e200, 3], {}),
        ([1e300, 1e300, np.nan], {"skip_nan": True}),
        ([1, 2, 3], {"correction": 3}),
        ([1, 2, 3], {"weights": [1.0, -1, 1]}),
        ([1, np.nan, 3], {"weights": [1.0, 0, 1]}),
        ([1, 2, 3], {"weights": [0.0, 0, 0]}),
    ],
    ids=str,
)
def test_moments_of_extreme_values(x, options):
    x = np.array(x, float)
    assert_same(
        computed(jd.moments(da.from_array(x, 1), **options)), jo.moments(x, **options), 1e-14
    )


@pytest.mark.parametrize(("dtype", "offset"), [("f4", 1e6), ("f8", 1e14), ("i8", 2**62)])
def test_a_large_offset_costs_no_accuracy(dtype, offset, rng):
    x = (rng.normal(size=300) * 5).astype(dtype) + np.array(offset, dtype)
    ids, lazy = rng.integers(0, 2, 300), da.from_array(x, 7)
    exact = [statistics.pvariance(part.tolist()) for part in (x, x[ids == 0], x[ids == 1])]
    table = jd.region_stats(da.from_array(ids + 1, 7), lazy, properties="var")
    got = computed([jd.moments(lazy)[1], jd.segment_var(lazy, ids, 2), table["var"]])
    bound = 2e-7 if dtype == "f4" else 1e-13
    np.testing.assert_allclose(np.hstack(got), exact + exact[1:], rtol=bound)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_constant_has_no_variance(dtype):
    x = da.full(23, 300.1, dtype=dtype, chunks=((3, 7, 1, 12),))
    assert computed(jd.moments(x))[1] == computed(jd.segment_var(x, [0] * 23, 1)) == 0


def check(name, data, ids, count, lazy, lazy_ids=None, **options):
    got = computed(getattr(jd, name)(lazy, ids if lazy_ids is None else lazy_ids, count, **options))
    assert_same(got, getattr(jo, name)(data, ids, count, **options), 1e-12, 1e-14)


@each_segment_op
@pytest.mark.parametrize(
    ("shape", "axis", "stop"), [((30,), 0, 1), ((3, 12, 4), -2, 2), ((5, 6, 2), 0, 2)], ids=str
)
def test_segments_in_any_chunks(name, shape, axis, stop, rng):
    data = rng.integers(1, 4, shape).astype(float)  # with ties
    for mode in ("raise", "drop", "clip", "wrap"):
        ids = rng.choice([0, 1, 3] if mode == "raise" else [-2, 0, 3, 9], shape[axis:stop])
        check(name, data, ids, 5, scattered(rng, data), scattered(rng, ids), axis=axis, mode=mode)


def test_segments_against_a_plain_loop(rng):
    data, ids = rng.normal(size=200), rng.integers(0, 6, 200)
    for name in ("sum", "prod", "min", "max", "mean", "var"):
        want = np.array([getattr(np, name)(data[ids == k]) for k in range(6)])
        got = getattr(jd, f"segment_{name}")(da.from_array(data, 9), ids, 6)
        assert_same(computed(got, "threads"), want, 1e-12)


@each_segment_op
def test_segments_with_nan_and_infinities(name, rng):
    rows = [[2, np.nan, 5, np.nan], [1, np.inf, 3, np.inf], [-np.inf] * 4, [-np.inf, 0, 900, 1]]
    data, ids = np.array(rows).T.ravel(), np.tile(np.arange(4), 4)
    with np.errstate(all="ignore"):
        check(name, data, ids, 5, da.from_array(data, 3))


@each_segment_op
def test_segments_fill_and_empty_input(name):
    data, ids = np.arange(1.0, 7), np.array([0, 0, 9, 2, 0, 9])
    check(name, data, ids, 4, da.from_array(data, 2), mode="drop", fill_value=7)
    check(name, data, ids, 0, da.from_array(data, 2), mode="drop")
    check(name, data[:0], ids[:0], 3, da.from_array(data[:0]))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("segment_sum", "?"),
        ("segment_sum", "f2"),
        ("segment_max", "?"),
        ("segment_min", "f2"),
        ("segment_mean", "i8"),
        ("segment_var", "f2"),
        ("segment_argmax", "i8"),
        ("segment_softmax", ">f8"),
    ],
)
def test_segments_keep_the_dtypes(name, dtype, rng):
    data, ids = rng.integers(0, 5, 20).astype(dtype), rng.integers(0, 3, 20)
    check(name, data, ids, 4, da.from_array(data, 6))


def test_segment_var_with_a_correction():
    data, ids = np.arange(6.0) ** 2, np.array([0, 1, 0, 2, 0, 2])
    check("segment_var", data, ids, 4, da.from_array(data, 2), correction=1, fill_value=-1)


def test_partial_sums_are_not_rounded():
    data = da.from_array(np.array([2**24, 1, 1, 1, 1, -(2**24)], np.float32), 2)
    assert computed(jd.segment_sum(data, [0] * 6, 1)) == 4


def test_an_id_out_of_range_is_named_by_its_place_in_the_whole():
    ids = np.zeros((4, 6), int)
    ids[3, 4] = 7
    for name in ("segment_sum", "segment_var"):
        result = getattr(jd, name)(da.ones((4, 6), chunks=2), ids, 3)
        with pytest.raises(IndexError, match=r"segment_ids\[3, 4\] must be in \[0, 3\), got 7"):
            computed(result)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jd.segment_sum(x, [0] * 4, None), TypeError, "num_segments must be an integer"),
        (lambda x: jd.segment_sum(x, [0] * 4, -1), ValueError, "num_segments"),
        (lambda x: jd.segment_sum(x, [0] * 4, 2**50), MemoryError, "partial result"),
        (lambda x: jd.segment_sum(x, [0] * 3, 1), ValueError, "segment_ids must match"),
        (lambda x: jd.segment_sum(x, None, 1), TypeError, "segment_ids must be an array"),
        (lambda x: jd.segment_sum(x, x, 1), TypeError, "segment_ids must hold integers"),
        (lambda x: jd.segment_max(x, [0] * 4, 1, mode="skip"), ValueError, "mode"),
        (lambda x: jd.segment_argmax(x, [0] * 4, 1, fill_value=0.5), ValueError, "fill_value"),
        (lambda x: jd.segment_var(x, [0] * 4, 1, correction=-1), ValueError, "correction"),
        (lambda x: jd.moments(x, 1), np.exceptions.AxisError, "axis"),
        (lambda x: jd.moments(x, weights=[1, 2]), ValueError, "weights must broadcast"),
        (lambda x: jd.moments(x, correction=np.nan), ValueError, "correction"),
    ],
)
def test_bad_arguments_raise_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call(never_computed(4))
