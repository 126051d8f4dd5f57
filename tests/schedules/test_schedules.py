import dataclasses
import math
import pickle
from fractions import Fraction

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitops as jo
from jitops import schedules
from tests.cases.schedules import CASES

EVERY = pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)


@EVERY
def test_one_step_gives_a_float(case):
    steps = np.arange(120)
    values = [case.call(int(step)) for step in steps]
    assert {type(value) for value in values} == {float}
    np.testing.assert_allclose(values, case.reference(steps), atol=1e-12)
    assert case.call(np.int32(7)) == values[7]
    assert case.call(-3) == values[0] == case.call(np.array(-3))


def test_a_schedule_and_a_join_of_two_are_instances_of_the_public_class():
    decay = schedules.cosine_decay(1.0, 10)
    assert isinstance(decay, schedules.Schedule)
    assert isinstance(schedules.join([decay, decay], [5]), schedules.Schedule)


@EVERY
def test_float_steps_keep_their_dtype(case, device):
    steps = np.float32([0, 2.5, 33])
    got = device.call(case.call, steps)
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, [case.call(float(step)) for step in steps], rtol=1e-6)


@EVERY
def test_schedules_are_values(case):
    copy = pickle.loads(pickle.dumps(case.call))
    assert copy == case.call and hash(copy) == hash(case.call) and copy(33) == case.call(33)
    with pytest.raises(dataclasses.FrozenInstanceError):
        copy.arguments = ()


def test_a_cycle_starts_at_its_initial_value(device):
    rate = schedules.polynomial_decay(1.0, 10, cycle=True)
    assert rate(0) == 1
    got = device.call(rate, np.array([0, 10, 11, 20, 21]))
    np.testing.assert_allclose(got, [1, 0, 0.45, 0, 0.3], atol=0)


@given(period=st.integers(1, 10**6), cycles=st.integers(1, 2**42), offset=st.integers(-1, 1))
def test_cycles_are_exact_at_large_steps(period, cycles, offset):
    step = period * cycles + offset
    rate = schedules.polynomial_decay(1.0, period, cycle=True)
    want = float(1 - Fraction(step, period * max(1, -(-step // period))))
    assert rate(step) == pytest.approx(want, rel=1e-12, abs=0)
    assert rate(np.array(step)) == pytest.approx(want, rel=1e-12, abs=0)


@pytest.mark.parametrize("factor", [1, 2, 3])
def test_every_restart_is_hit(device, factor):
    rate = schedules.cosine_restarts(1.0, 10, period_factor=factor)
    starts = np.cumsum([10 * factor**k for k in range(30)]) + (10 * 2**55 if factor == 1 else 0)
    assert [rate(int(step)) for step in starts] == [1.0] * 30
    assert (device.call(rate, starts) == 1).all()
    assert (device.call(rate, starts - 1) < 0.03).all()


def test_periods_that_are_not_whole_or_that_shrink():
    rate = schedules.cosine_restarts(1.0, 3, period_factor=1.5)  # restarts at 3, 7.5 and 14.25
    assert rate(8) == pytest.approx((1 + math.cos(math.pi * 0.5 / 6.75)) / 2)
    shrinking = schedules.cosine_restarts(1.0, 8, end=0.25, period_factor=0.5)
    assert [shrinking(step) for step in (8, 12, 14, 15, 16, 10**9)] == [1, 1, 1, 1, 0.25, 0.25]


def test_extreme_steps():
    assert schedules.exponential_decay(1.0, 1, 2.0)(10**6) == math.inf
    assert schedules.cosine_decay(1.0, 10, 0.5)(np.array([2**64 - 1], np.uint64)) == 0.5
    assert schedules.polynomial_decay(1.0, 1000)(np.array([250], np.uint8)) == 0.75
    assert 0 <= schedules.cosine_restarts(1.0, 10)(np.array(2**63 - 1)) <= 1


def test_a_rule_runs_in_a_users_kernel():
    @numba.njit
    def values(step):
        return (
            jo.rules.polynomial_decay(step, 1.0, 10),
            jo.rules.exponential_decay(step, 1.0, 5, 0.5),
            jo.rules.inverse_time_decay(step, 1.0, 5, 1.0),
            jo.rules.piecewise_constant(step, (2, 7), (1.0, 0.5, 0.0)),
            jo.rules.cosine_decay(step, 1.0, 10),
            jo.rules.cosine_restarts(step, 1.0, 10, period_factor=1.0),
            jo.rules.one_cycle(step, 1.0, 100, 10.0, 0.0, 0.0),
            jo.rules.warmup(step, 1.0, 10),
        )

    np.testing.assert_allclose(values(5), 0.5)


def test_lambda_lr_and_torchs_own_schedule():
    torch = pytest.importorskip("torch")
    lr = torch.optim.lr_scheduler
    ours, theirs = (torch.optim.SGD([torch.zeros(1)], lr=0.1) for _ in range(2))
    first = lr.LambdaLR(ours, schedules.cosine_restarts(1.0, 4))
    second = lr.CosineAnnealingWarmRestarts(theirs, 4, 2)
    for _ in range(30):
        for stepper in (ours, theirs, first, second):
            stepper.step()
        assert first.get_last_lr() == pytest.approx(second.get_last_lr())
    first.load_state_dict(pickle.loads(pickle.dumps(first.state_dict())))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: schedules.polynomial_decay(1, 0), ValueError, "decay_steps must be at least 1"),
        (lambda: schedules.cosine_decay(1, 2.5), TypeError, "decay_steps must be an integer"),
        (lambda: schedules.cosine_decay(math.nan, 2), ValueError, "initial"),
        (lambda: schedules.polynomial_decay(1, 5, power=-1), ValueError, "power"),
        (lambda: schedules.piecewise_constant([3, 3], [1, 2, 3]), ValueError, "must increase"),
        (lambda: schedules.piecewise_constant([3], [1]), ValueError, "values must hold one more"),
        (lambda: schedules.join([1.0, "a"], [3]), TypeError, r"schedules\[1\]"),
        (lambda: schedules.one_cycle(1, 9, warmup_fraction=2), ValueError, "warmup_fraction"),
        (lambda: schedules.cosine_decay(1, 2)("a"), TypeError, "step"),
        (lambda: schedules.cosine_decay(1, 2)(None), TypeError, "step"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
