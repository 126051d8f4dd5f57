import numpy as np
import pytest

import jitops as jo


def test_known_values(device):
    average, seen = jo.state.SparseMovingAverage(2, 0.9, device=device.name), []
    for value in (1.0, 2.0, 4.0):
        average.update(1, value)
        seen.append(device.get(average.read(1)))
    np.testing.assert_allclose(seen, [1, 1.526316, 2.439114], rtol=1e-6)


@pytest.mark.parametrize("decay", [0, 0.8, 1 - 1e-15, 1])
def test_against_weighted_means(device, decay, rng):
    average = jo.state.SparseMovingAverage(
        (5, 2, 3), decay, clip=1.5, dtype=np.float64, device=device.name
    )
    history = [[] for _ in range(5)]
    for _ in range(5):
        rows, values = rng.integers(0, 4, (2, 2)), rng.normal(size=(2, 2, 2, 3))
        average.update(*device.put((rows, values)))
        for row in np.unique(rows):
            history[row].append(values[rows == row].sum(0).clip(-1.5, 1.5))
    assert device.get(average.counts()).tolist() == list(map(len, history))
    for got, values in zip(device.get(average.read()), history, strict=True):
        weights = float(decay) ** np.arange(len(values))[::-1]
        np.testing.assert_allclose(got, np.average(values, 0, weights) if values else 0)


def test_refused_calls(device, refused):
    average = jo.state.SparseMovingAverage((2, 3), device=device.name)
    average.update([], 1.0)
    with refused(average, IndexError, r"rows\[1\]"):
        average.update([0, 2], 1.0)
    with refused(average, ValueError, "values must broadcast"):
        average.update([0], [1.0, 2.0])
    for options in ({"decay": 1.5}, {"clip": 0}, {"shape": ()}, {"dtype": int}):
        with pytest.raises((ValueError, TypeError), match=next(iter(options))):
            jo.state.SparseMovingAverage(**{"shape": 2} | options)
