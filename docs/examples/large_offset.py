"""How float32 variances and standardized values fare as the data moves away from zero."""

import matplotlib.pyplot as plt
import numpy as np

import jitops as jo

noise = np.random.default_rng(0).standard_normal((20_000, 16))
offsets = np.logspace(0, 6, 19)
variance_errors, standardized_errors = {}, {}

for offset in offsets:
    x = (noise + offset).astype(np.float32)
    exact = x.astype(np.float64)
    variances = {
        "NumPy": x.var(0),
        "jitops": jo.moments(x, 0)[1],
        "sums with no shift": jo.normalize_moments(*jo.sufficient_statistics(x, 0))[1],
    }
    for name, var in variances.items():
        variance_errors.setdefault(name, []).append(np.abs(var / exact.var(0) - 1).max())
    standardized = {"NumPy": (x - x.mean(0)) / x.std(0), "jitops": jo.standardize(x, 0, eps=0)}
    for name, y in standardized.items():
        error = np.abs(y - (exact - exact.mean(0)) / exact.std(0)).max()
        standardized_errors.setdefault(name, []).append(error)

figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
titles = "Variance: relative error", "Standardized values: absolute error"
for panel, title, errors in zip(
    panels, titles, (variance_errors, standardized_errors), strict=True
):
    for name, values in errors.items():
        panel.loglog(offsets, values, marker=".", label=name)
    panel.set(title=title, xlabel="mean, in standard deviations")
    panel.legend()
plt.show()
