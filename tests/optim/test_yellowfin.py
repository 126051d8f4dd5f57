import numpy as np
import pytest

import jitops as jo
from jitops import optim


def reference(w, gradient, steps, beta, window, log=False, sparse=False, clip=np.inf):
    """The paper's tuner, with every average taken anew over its whole history."""
    history, lr, mu, v = {}, 0.05, 0.1, 0

    def average(name, value):
        history.setdefault(name, []).append(value)
        return np.average(history[name], 0, beta ** np.arange(len(history[name]))[::-1])

    for t in range(steps):
        g = gradient(w, t)
        g = g * min(1, clip / np.linalg.norm(g))
        v = mu * v + g
        w = w - lr * v
        h = average("h", g @ g)
        there, back = (np.log, np.exp) if log else (float, float)
        r = average("r", np.mean(g != 0)) if sparse else 1
        recent = history["h"][-window:]
        low, high = (r * back(average(pick, there(pick(recent)))) for pick in (min, max))
        variance = r * max(1e-6, h - np.sum(average("g", g) ** 2))
        distance = average("d", average("norm", np.linalg.norm(g)) / h) / np.sqrt(r)
        roots = np.roots([-1, 3, -3 - distance**2 * low**2 / (2 * variance), 1])
        x, ratio = roots[np.abs(roots.imag).argmin()].real, np.sqrt(high / low)
        best = max(x**2, ((ratio - 1) / (ratio + 1)) ** 2)
        if t:
            mu = beta * mu + (1 - beta) * best
            lr = beta * lr + (1 - beta) * (1 - np.sqrt(best)) ** 2 / low
        yield w, lr, mu


@pytest.mark.parametrize(
    "log, sparse, clip, dtype",
    [(False, False, None, "float64"), (True, True, 3.0, "float64"), (False, True, None, "float32")],
)
def test_equal_to_the_reference(device, rng, log, sparse, clip, dtype):
    start, noise = rng.normal(size=7), rng.normal(size=(14, 7))

    def gradient(w, t):
        return (np.arange(1, 8) * w + noise[t]) * (noise[t] > -1)

    parts = device.put(np.split(start.astype(dtype), [3]))
    options = {"log_curvature": log, "sparsity_debias": sparse, "clip_norm": clip}
    optimizer = optim.YellowFin(parts, 0.05, 0.1, beta=0.9, window=5, **options)
    bound = 1e-9 if dtype == "float64" else 1e-4
    for t, (w, lr, mu) in enumerate(
        reference(start, gradient, 14, 0.9, 5, log, sparse, clip or 1e9)
    ):
        optimizer.step(device.put(np.split(gradient(np.concatenate(device.get(parts)), t), [3])))
        np.testing.assert_allclose(np.concatenate(device.get(parts)), w, atol=bound)
        assert (optimizer.current_lr, optimizer.momentum) == pytest.approx((lr, mu), rel=bound)


@pytest.mark.parametrize("options", [{}, {"log_curvature": True, "sparsity_debias": True}])
def test_zero_gradients_leave_a_finite_state(device, options):
    w = device.put(np.ones(3, np.float32))
    optimizer = optim.YellowFin(w, **options)
    for _ in range(2):
        optimizer.step(w * 0)
    assert (device.get(w) == 1).all() and (optimizer.current_lr, optimizer.momentum) == (0.1, 0)
    for scale in (1, 0, 1, 1):
        optimizer.step(w * scale)
    assert np.isfinite([*device.get(w), *optimizer.state_dict()["tuner"].values()]).all()


@pytest.mark.parametrize("size", [1e-160, 1e-70, 1.0, 1e70, 1e150])
def test_constant_gradients_of_any_size(size):
    optimizer = optim.YellowFin(np.zeros(2))
    for _ in range(4):
        optimizer.step(np.full(2, size))
    assert np.isfinite(optimizer.current_lr) and 0 <= optimizer.momentum < 1


def test_schedules():
    w = np.zeros(1)
    factor = jo.schedules.piecewise_constant([1], [0.5, 0])
    optimizer = optim.YellowFin(w, lambda step: 1.0 + step, lr_factor=factor)
    for _ in range(4):
        optimizer.step(np.ones(1))
    assert w == -0.5 * (1 + 2)
