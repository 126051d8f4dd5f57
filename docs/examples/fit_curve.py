"""Fit a small network by gradient descent with NumPy alone, then check it against torch."""

import importlib.util

import matplotlib.pyplot as plt
import numpy as np

import jitops as jo

rng = np.random.default_rng(0)
x = rng.uniform(-3, 3, (200, 1))
y = np.sin(2 * x) + rng.normal(0, 0.1, x.shape)
y[::20] += 3  # outliers, which the Huber loss shrugs off


@jo.elementwise(derivative=lambda z: (1 + z * z) ** -1.5)
def squash(z):
    return z / (1 + z * z) ** 0.5


def predict(p, x):
    return squash(x * p["slope"] + p["shift"]) @ p["mix"]


def loss(p, x, y):
    return jo.losses.huber(predict(p, x), y, delta=0.3)


params = {"slope": np.full(16, 2.0), "shift": np.linspace(-7, 7, 16), "mix": np.zeros((16, 1))}
rate = jo.schedules.cosine_decay(0.3, 1500)
for step in range(1500):
    value, gradient = jo.value_and_grad(loss)(params, x, y)
    params = {name: params[name] - rate(step) * gradient[name] for name in params}
print(f"final loss {value:.4f}")

if importlib.util.find_spec("torch"):
    import torch

    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in params.items()}
    loss(tensors, torch.tensor(x), torch.tensor(y)).backward()
    for name, ours in jo.grad(loss)(params, x, y).items():
        np.testing.assert_allclose(tensors[name].grad, ours, atol=1e-12)
    print("torch gives the same gradient")

grid = np.linspace(-3, 3, 300)[:, None]
plt.figure(figsize=(6, 3), layout="constrained")
plt.plot(x, y, ".", color="gray", label="data")
plt.plot(grid, predict(params, grid), linewidth=2, label="fit")
plt.legend()
plt.show()
