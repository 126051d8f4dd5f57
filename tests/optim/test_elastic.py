import numpy as np
import pytest

from jitops import nn
from jitops.optim import elastic_average


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("options, alpha", [({"alpha": 0.3}, 0.3), ({"num_workers": 3}, 0.03)])
def test_both_move_by_the_same_amount(device, options, alpha, dtype):
    modules = [nn.Linear(5, 3, rng=seed, dtype=dtype).to(device.name) for seed in (0, 1)]
    x, center = (device.get(module.weight).copy() for module in modules)
    with device.counting() as count:
        elastic_average(*modules, **options)
    got, move = [device.get(module.weight) for module in modules], alpha * (x - center)
    np.testing.assert_allclose(got, [x - move, center + move], atol=1e-7)
    assert count.waits == 0


def test_strided_and_half_arrays_are_written():
    both = np.array([[4, 0], [8, 0]], np.float16)
    elastic_average({"w": both[:, 0]}, {"w": both[:, 1]}, 0.25)
    assert both.tolist() == [[3, 1], [6, 2]]


@pytest.mark.parametrize(
    "center, error",
    [
        ([np.zeros(2)], ValueError),
        ([np.zeros(2), np.zeros(3)], ValueError),
        ([np.zeros(2), np.zeros(2, np.float32)], TypeError),
        ([np.zeros(2), np.broadcast_to(0.0, 2)], ValueError),
    ],
)
def test_a_center_that_does_not_fit_changes_nothing(center, error):
    params = [np.ones(2), np.ones(2)]
    with pytest.raises(error, match="center"):
        elastic_average(params, center)
    assert np.all(params) and not center[0].any()
