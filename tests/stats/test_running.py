import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import jitops as jo
from tests.stats import references


def seen_in(*batches, **options):
    seen = jo.RunningMoments(**options)
    for batch in batches:
        seen.update(batch)
    return seen


def test_before_any_data():
    seen = seen_in([])
    seen.merge(jo.RunningMoments())
    assert_array_equal([seen.count, seen.mean, seen.var, seen.std], [0, np.nan, np.nan, np.nan])


@given(st.lists(st.lists(st.floats(-100, 100), max_size=5), min_size=1, max_size=6), st.data())
def test_batches_and_merges_in_any_order(batches, data):
    batches = [np.array(batch) + 1e6 for batch in [*batches, [0.0]]]
    cut = data.draw(st.integers(0, len(batches)))
    seen, other = seen_in(*batches[cut:]), seen_in(*batches[:cut])
    before = other.state_dict()
    seen.merge(other)
    everything = np.concatenate(batches)
    assert seen.count == everything.size
    assert_allclose([seen.mean, seen.std], [everything.mean(), everything.std()], atol=1e-9)
    assert_equal(other.state_dict(), before)


def test_one_value_at_a_time_matches_nist():
    seen = seen_in(10000000.2, *[10000000.1, 10000000.3] * 500)
    assert_allclose(np.sqrt(seen.var * 1001 / 1000), 0.1, rtol=6e-9)


def test_features_weights_and_nan(device, rng):
    x, weights = rng.normal(1e4, 1, (9, 3)).astype(np.float32), rng.uniform(0, 2, (9, 1))
    x[:4, 0] = x[5, 1] = np.nan
    seen = jo.RunningMoments(0, skip_nan=True)
    for part in (slice(4), slice(4, 4), slice(4, None)):
        seen.update(*device.put((x[part], weights[part])))
    want = references.moments(x, 0, weights=weights, skip_nan=True)
    assert_allclose(device.get((seen.mean, seen.var)), want, rtol=1e-10)
    assert_allclose(device.get(seen.count), (weights * ~np.isnan(x)).sum(0))


def test_nan_and_infinity_spread():
    assert np.isnan(seen_in(1.0, np.nan, 2.0).mean)
    assert seen_in(1.0, np.inf, 2.0).mean == np.inf


def test_nothing_waits_for_the_gpu(cuda):
    summary, other = jo.Summary(), jo.Summary()
    values = cuda.put([np.array(v, np.float32) for v in (2, 3, 6)])
    with cuda.counting() as count:
        summary.add({"loss": 1.0})
        summary.add({"loss": values[0]})
        other.add({"loss": values[1], "rate": values[2]})
        summary.merge(other)
        summary.add({"loss": 2.0}, weights=5)
        std = summary["loss"].std
    assert count.waits == 0
    assert_allclose(cuda.get(std), 0.5)
    assert summary.statistics() == pytest.approx(
        {"loss": 2, "loss.std": 0.5, "rate": 6, "rate.std": 0}
    )


def test_no_gradient_and_no_aliasing():
    torch = pytest.importorskip("torch")
    x = np.array([1.0, 3.0])
    seen = seen_in(jo.Variable(x), torch.tensor(x, requires_grad=True), torch.tensor(x).bfloat16())
    x[:] = seen.mean[...] = seen.state_dict()["var"][...] = 0
    assert (type(seen.mean), seen.count, seen.mean, seen.var) == (np.ndarray, 6, 2, 1)
    seen.merge(seen)
    assert (seen.count, seen.mean, seen.var) == (12, 2, 1)


def test_state_round_trip(device):
    summary, restored = jo.Summary(), jo.Summary()
    summary.add(device.put({"a": np.array([1.0, 3.0]), "nothing": np.zeros(0)}))
    restored.add({"stale": 1})
    restored.load_state_dict(jo.to_device(summary.state_dict(), "cpu"))
    copy = pickle.loads(pickle.dumps(summary))
    for each in (summary, restored, copy):
        each.add({"a": device.put(np.array(5.0))})
        assert_equal(each.means(), {"a": 3, "nothing": np.nan})
    restored.load_state_dict({})
    assert restored.means() == {}


def test_an_empty_state_takes_any_shape():
    seen = seen_in([[1.0]], axis=0)
    seen.load_state_dict(jo.RunningMoments(0).state_dict())
    seen.update([[1.0, 2.0]])
    assert_array_equal(seen.mean, [1, 2])


GOOD = {"count": 2, "mean": 1.0, "var": 0.5}


@pytest.mark.parametrize(
    "state",
    [
        [1, 2, 3],
        {"count": 1, "mean": 0},
        {**GOOD, "extra": 0},
        {**GOOD, "count": -1},
        {**GOOD, "var": -1.0},
        {**GOOD, "var": "wide"},
        {**GOOD, "var": None},
        {**GOOD, "mean": np.zeros(2)},
    ],
)
def test_a_bad_state_changes_nothing(state):
    seen, summary = seen_in(7.0), jo.Summary()
    summary.add({"a": 7.0})
    with pytest.raises(ValueError, match="state"):
        seen.load_state_dict(state)
    with pytest.raises(ValueError, match=r"state\['b'\]"):
        summary.load_state_dict({"a": GOOD, "b": state})
    assert seen.mean == 7 and summary.means() == {"a": 7}


def test_bad_input_changes_nothing():
    seen, summary = seen_in([[1.0, 2.0]], axis=0), jo.Summary()
    summary.add({"a": 7.0})
    for call, error, message in (
        (lambda: seen.update([[1.0]]), ValueError, r"x must have moments of shape \(2,\)"),
        (lambda: seen.update(1.0), ValueError, "axis must be in"),
        (lambda: seen.update([[1, 2]], [1, 2, 3]), ValueError, "weights must broadcast"),
        (lambda: seen.merge(seen_in(1.0)), ValueError, "other must have moments of shape"),
        (lambda: seen.merge(summary), TypeError, "other must be a RunningMoments"),
        (lambda: jo.RunningMoments(0.5), TypeError, "axis must be an integer"),
        (lambda: summary.add({"a": 1, "b": "text"}), TypeError, r"values\['b'\] must hold"),
        (lambda: summary.add({"a": 1, "b": None}), TypeError, r"values\['b'\] must be an array"),
        (lambda: summary.add({"a": 1, 2: 1}), TypeError, "names must be strings"),
        (lambda: summary.add([1.0]), TypeError, "values must be a dict"),
        (lambda: summary.merge(seen), TypeError, "other must be a Summary"),
    ):
        with pytest.raises(error, match=message):
            call()
    assert_array_equal(seen.count, [1, 1])
    assert summary.means() == {"a": 7}
    summary.add({"a.std": 1})
    with pytest.raises(ValueError, match="hides the deviation"):
        summary.statistics()
