"""Pickles that a release wrote still load, as the same functions and as objects that act alike.

`data/pickles_066de29.pkl` was written by running this file on that commit.
"""

import importlib
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import jitops as jo
from jitops.compat.tf.keras.optimizers import schedules as keras

STORED = Path(__file__).with_name("data") / "pickles_066de29.pkl"
ROWS, IMAGES = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3), np.ones((1, 3, 2, 2), "f")


def used(thing, *calls):
    for call in calls:
        call(thing)
    return thing


def with_gradient(x):
    (x * x).sum().backward()
    return x


def optimizer(kind, **options):
    params = [jo.nn.Parameter(ROWS.copy())]
    return used((params, kind(params, **options)), step)


def step(pair):
    (param,), descent = pair
    descent.zero_grads()
    with_gradient(param)
    descent.step()
    return param.array


def at_steps(schedule):
    return [schedule(k) for k in (0, 3, 8, 50)]


def objects():
    """For each name: how to make the object, and what to look at after it has been stored."""
    nn, state, s = jo.nn, jo.state, jo.schedules
    layers = {
        "Linear": (lambda: nn.Linear(3, 2, rng=0), ROWS),
        "Embedding": (lambda: nn.Embedding(4, 2, rng=0), [3, 0]),
        "Conv2d": (lambda: nn.Conv2d(3, 2, 2, weight_norm=True, rng=0), IMAGES),
        "ConvTranspose2d": (lambda: nn.ConvTranspose2d(3, 2, 2, rng=0), IMAGES),
        "LSTM": (lambda: nn.LSTM(3, 2, dropout=0.5, num_layers=2, rng=0), ROWS[None]),
        "LayerNorm": (lambda: nn.LayerNorm(3), ROWS),
        "BatchNorm": (lambda: used(nn.BatchNorm(3), lambda m: m(ROWS)).eval(), ROWS),
        "lazy Linear": (lambda: nn.Linear(None, 2, rng=0), ROWS),
    }
    schedules = {
        "cosine_decay": lambda: s.cosine_decay(1, 10),
        "cosine_restarts": lambda: s.cosine_restarts(1, 5),
        "exponential_decay": lambda: s.exponential_decay(1, 5, 0.5),
        "inverse_time_decay": lambda: s.inverse_time_decay(1, 5, 0.5),
        "one_cycle": lambda: s.one_cycle(1, 20),
        "piecewise_constant": lambda: s.piecewise_constant([4], [1, 2]),
        "warmup": lambda: s.warmup(s.polynomial_decay(1, 10), 4),
        "join": lambda: s.join([s.cosine_decay(1, 10), s.cosine_decay(2, 10)], [5]),
        "CosineDecay": lambda: keras.CosineDecay(1, 10),
        "CosineDecayRestarts": lambda: keras.CosineDecayRestarts(1, 5),
        "ExponentialDecay": lambda: keras.ExponentialDecay(1, 5, 0.5),
        "InverseTimeDecay": lambda: keras.InverseTimeDecay(1, 5, 0.5),
        "PiecewiseConstantDecay": lambda: keras.PiecewiseConstantDecay([4], [1, 2]),
        "PolynomialDecay": lambda: keras.PolynomialDecay(1, 10),
    }
    stateful = {
        "RunningMoments": lambda: used(jo.RunningMoments(0), lambda m: m.update(ROWS)),
        "Summary": lambda: used(jo.Summary(), lambda m: m.add({"loss": 2.0})),
        "ModuleList": lambda: nn.ModuleList([nn.Linear(3, 2, rng=0), nn.Module()]),
        "EpisodeBuffer": lambda: state.EpisodeBuffer({"x": np.zeros(())}, 2, 3),
        "FrameHistory": lambda: used(state.FrameHistory(2, 2, 3), lambda m: m.push(ROWS)),
        "SparseMovingAverage": lambda: state.SparseMovingAverage((2, 3)),
        "TopN": lambda: state.TopN(4),
    }
    return {
        **{name: (make, lambda m, x=x: m(x)) for name, (make, x) in layers.items()},
        **{name: (make, at_steps) for name, make in schedules.items()},
        **{name: (make, lambda m: m.state_dict()) for name, make in stateful.items()},
        "KeyValueMemory": (
            lambda: state.KeyValueMemory(4, 3, 2, neighbors=2, rng=0),
            lambda m: m.query(ROWS),
        ),
        "Variable": (lambda: with_gradient(jo.Variable(ROWS)), lambda x: with_gradient(x).grad),
        "Parameter": (lambda: nn.Parameter(ROWS), lambda x: with_gradient(x).grad),
        "DiscreteActionValue": (lambda: nn.DiscreteActionValue(ROWS), lambda q: q.max),
        "QuadraticActionValue": (
            lambda: nn.QuadraticActionValue(ROWS, np.ones((2, 3, 3)), np.ones(2), 0, 1),
            lambda q: q.max,
        ),
        "SGD": (lambda: optimizer(jo.optim.SGD, lr=s.cosine_decay(1, 9), momentum=0.9), step),
        "Adam": (lambda: optimizer(jo.optim.Adam, amsgrad=True), step),
        "YellowFin": (lambda: optimizer(jo.optim.YellowFin), step),
        "sdca": (lambda: jo.optim.sdca(ROWS, [0.0, 1.0], l2=1, rng=0), lambda fit: fit.coef),
    }


def numbers(value):
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [number for item in items for number in numbers(item)]
    return np.ravel(jo.stop_gradient(value)).tolist()


def public(name):
    module, _, own = name.rpartition(".")
    return getattr(importlib.import_module(module), own)


if __name__ == "__main__":
    from tests.test_public_api import exports

    pickles = {name: pickle.dumps(make(), 4) for name, (make, _) in objects().items()}
    seen = {name: numbers(look(make())) for name, (make, look) in objects().items()}
    names = {name: pickle.dumps(value, 4) for name, value in exports().items()}
    sys.exit(not STORED.write_bytes(pickle.dumps((names, pickles, seen), 4)))

NAMES, PICKLES, SEEN = pickle.loads(STORED.read_bytes())


def test_functions_and_classes():
    pytest.importorskip("dask")
    assert len(NAMES) > 200
    assert [
        name for name, stored in NAMES.items() if pickle.loads(stored) is not public(name)
    ] == []


def test_new_pickles_use_public_names():
    modules = {name.rpartition(".")[0] for name in NAMES}
    assert {public(name).__module__ for name in NAMES} <= modules


@pytest.mark.parametrize("name", PICKLES)
def test_objects(name):
    look = objects()[name][1]
    np.testing.assert_allclose(numbers(look(pickle.loads(PICKLES[name]))), SEEN[name], atol=1e-6)
