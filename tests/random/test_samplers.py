import itertools
from functools import partial

import numpy as np
import pytest
from scipy import stats

import jitops as jo
from jitops import random
from jitops._core.arrays.randomness import new_key
from tests.support import threads


def draws(device):
    return 1200 if device.simulated else 100_000


def test_categorical_frequencies(device):
    probs, n = np.float32([0, 2, 0, 1, 5, 0]), draws(device)
    counts = np.bincount(
        device.call(random.categorical, np.tile(probs, (n, 1)), rng=1), minlength=6
    )
    assert not counts[probs == 0].any()
    assert stats.chisquare(counts[probs > 0], n * probs[probs > 0] / 8).pvalue > 1e-3


def test_the_smallest_probability_beats_zero():
    assert (random.categorical(np.broadcast_to([0, 5e-324, 0], (1000, 3)), rng=0) == 1).all()


@pytest.mark.parametrize("offset", [0, 1e6])
def test_plackett_luce_frequencies(device, offset):
    scores, n = np.float32([1, 0, 2]), draws(device)
    orders = device.call(random.plackett_luce, np.tile(scores + offset, (n, 1)), 2.0, rng=2)
    weights = np.exp(scores.astype(float) / 2)
    every = [list(order) for order in itertools.permutations(range(3))]
    exact = [np.prod(weights[order] / np.cumsum(weights[order][::-1])[::-1]) for order in every]
    assert (
        stats.chisquare(
            [(orders == order).all(1).sum() for order in every], n * np.array(exact)
        ).pvalue
        > 1e-3
    )


def test_masked_and_distant_items_come_last_in_a_fair_order():
    orders = random.plackett_luce(np.tile([-np.inf, 0, 1e30, 0], (2000, 1)), rng=0)
    assert (orders[:, 0] == 2).all() and (orders[:, 3] == 0).all()
    assert stats.binomtest(int((orders[:, 1] == 1).sum()), 2000).pvalue > 1e-3


@pytest.mark.parametrize(("top", "temperature"), [(np.inf, 1), (1e30, 1), (1e300, 1e-310)])
def test_a_far_better_item_leaves_the_order_of_the_others(device, top, temperature):
    scores = np.tile([0, top, 100, -100], (50, 1))
    assert (device.call(random.plackett_luce, scores, temperature, rng=0) == [1, 2, 0, 3]).all()


@pytest.mark.parametrize(
    ("scores", "temperature"),
    [([np.inf] * 2, 1), ([1e300] * 2, 1), ([0, 0], 5e-324), ([0, 1e300], 1.7e308)],
)
def test_extreme_ties_are_fair(scores, temperature):
    orders = random.plackett_luce(np.tile(scores, (4000, 1)), temperature, rng=0)
    assert stats.binomtest(int(orders[:, 0].sum()), 4000).pvalue > 1e-3


def test_both_devices_and_any_thread_count_draw_alike(cuda, rng):
    x = rng.random((3000, 100))
    for function in (random.categorical, random.plackett_luce, partial(random.add_noise, sigma=1)):
        with threads(3):
            want = function(x, rng=5)
        with threads(1):
            np.testing.assert_array_equal(function(x, rng=5), want)
        np.testing.assert_allclose(cuda.call(function, x[:6], rng=5), want[:6])


@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.MT19937])
def test_a_draw_takes_64_bits_from_any_generator(bits):
    ours, theirs = (np.random.Generator(bits(0)) for _ in range(2))
    assert new_key(ours) == theirs.integers(2**64, dtype=np.uint64)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_neighbouring_noise_is_independent(dtype):
    x = random.add_noise(np.zeros(300_000, dtype), 1, rng=0)
    assert x.dtype == dtype and stats.kstest(x, "norm").pvalue > 1e-3
    assert abs(np.corrcoef(x[1:], x[:-1])[0, 1]) < 0.01


def test_add_noise(device):
    x = np.full((draws(device), 2), 3, np.float32)
    noisy = device.call(random.add_noise, x, np.array([0.5, 2]), rng=3)
    assert stats.kstest(((noisy - 3) / [0.5, 2]).ravel(), "norm").pvalue > 1e-3
    jo.check_grads(lambda x, s: random.add_noise(x, s, rng=0), device.put((x[:2], np.ones(2))))


def test_a_seed_repeats_and_a_generator_advances():
    probs, rng = np.ones((50, 9)), np.random.default_rng(4)
    first = random.categorical(probs, rng=rng)
    assert (first == random.categorical(probs, rng=4)).all()
    assert (first != random.categorical(probs, rng=rng)).any()


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (
            random.categorical,
            ([[1, 2], [3, -1]],),
            r"probs must be finite and not negative, got -1 at \(1, 1\)",
        ),
        (random.categorical, ([1, np.nan],), "got nan"),
        (random.categorical, ([[1, 0], [0, 0]],), r"positive sum in each row, got 0 at \(1,\)"),
        (random.categorical, ([],), "last axis of length at least 1"),
        (random.plackett_luce, ([np.nan],), "scores must not be NaN"),
        (random.plackett_luce, ([1.0], 0), "temperature must be above 0"),
        (random.add_noise, ([1.0], -1), "sigma must be in"),
    ],
)
def test_bad_input_leaves_the_generator_alone(device, function, args, message):
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match=message):
        function(device.put(np.array(args[0])), *args[1:], rng=rng)
    assert rng.random() == np.random.default_rng(0).random()
