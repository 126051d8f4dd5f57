"""Train a linear ranker with ListMLE under a decay schedule, and plot its nDCG."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes

import jitops as jo

features, progression = load_diabetes(return_X_y=True)
features = jo.standardize(features, axis=0)
grades = np.searchsorted(np.quantile(progression, [0.25, 0.5, 0.75]), progression)

rng = np.random.default_rng(0)
held_out = rng.integers(340, len(features), (500, 10))


def loss(w, lists):
    return jo.losses.list_mle(features[lists] @ w, progression[lists])


w = rng.normal(0, 0.3, features.shape[1])
rate = jo.schedules.polynomial_decay(0.01, 150, end=0.001)
quality = []
for step in range(150):
    quality.append(jo.metrics.ndcg(features[held_out] @ w, grades[held_out], k=5).mean())
    w -= rate(step) * jo.grad(loss)(w, rng.integers(0, 340, (32, 10)))
print(f"held-out nDCG@5: {quality[0]:.3f} before, {quality[-1]:.3f} after")

plt.figure(figsize=(6, 3), layout="constrained")
plt.plot(quality)
plt.xlabel("step")
plt.ylabel("held-out nDCG@5")
plt.show()
