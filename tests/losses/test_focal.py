import numpy as np
import pytest

import jitops as jo

focal = jo.losses.sigmoid_focal


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_far_logits(gamma):
    """A right answer has no loss and no slope, and a wrong one those of the cross-entropy."""
    x, t = np.float32([200, -200, np.inf, -np.inf, 200, -200]), np.float32([1, 0, 1, 0, 0, 1])
    options = {"alpha": None, "gamma": gamma}
    assert focal(x, t, reduction="none", **options).tolist() == [0, 0, 0, 0, 200, 200]
    assert jo.grad(focal)(x, t, reduction="sum", **options).tolist() == [0, 0, 0, 0, 1, -1]
    assert np.isnan(focal(np.float32([np.nan]), t[:1], reduction="sum", **options))


def test_a_small_loss_keeps_its_digits():
    got = focal(np.float32([20, -20]), np.float32([1, -1]), reduction="none")
    np.testing.assert_allclose(got, np.exp(-60) * np.array([0.25, 0.75]), rtol=1e-5)


def test_second_order_at_a_logit_of_0():
    jo.check_grads(lambda x: focal(x, np.array([0.0, 1])), (np.zeros(2),), order=2)


@pytest.mark.parametrize("options", [{"alpha": -1}, {"alpha": 2}, {"gamma": -1}, {"gamma": np.inf}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        focal([0.0], [1], **options)


@pytest.mark.parametrize("gamma", [0, 2])
def test_nan_spreads_unless_its_weight_is_zero(gamma):
    x, t = np.float32([0, np.nan]), np.float32([1, 1])
    assert np.isnan(focal(x, t, gamma=gamma)) and np.isnan(focal(t, x, gamma=gamma))
    value, slope = jo.value_and_grad(focal)(x, t, gamma=gamma, weights=np.float32([2, 0]))
    assert value == pytest.approx(np.log(2) / 4 / 2**gamma) and slope[1] == 0
