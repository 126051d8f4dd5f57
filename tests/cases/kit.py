import numpy as np
from scipy import special, stats

import jitops as jo
from tests.cases import Case


def exits(logits, inputs, threshold):
    mask = stats.entropy(special.softmax(logits, 1), axis=1) / np.log(logits.shape[1]) < threshold
    return logits[mask], inputs[~mask], mask


def masked(x, p, rng):
    """The mask depends on the seed and the shape alone."""
    return x * (jo.nn.dropout(np.ones(x.shape), p, rng=rng) != 0) / (1 - p)


def discrete(q_values, actions):
    q = jo.nn.DiscreteActionValue(q_values)
    return q.evaluate_actions(actions), q.max, q.greedy_actions


def quadratic(mu, mat, v, actions):
    q = jo.nn.QuadraticActionValue(mu, mat, v, -0.5, [0.5, 1.0])
    return q.evaluate_actions(actions), q.max, q.greedy_actions


def quadratic_by_einsum(mu, mat, v, actions):
    best = np.clip(mu, -0.5, [0.5, 1])
    values = (
        v.ravel() - np.einsum("ni,nij,nj->n", a - mu, mat, a - mu) / 2 for a in (actions, best)
    )
    return *values, best


CASES = [
    Case(
        "nn.dropout",
        lambda rng: (rng.normal(size=(6, 7)),),
        masked,
        {"p": 0.3, "rng": 1},
        grad=(0,),
        empty=lambda rng: (np.zeros((0, 3)),),
    ),
    Case(
        "nn.early_exit",
        lambda rng: (rng.normal(0, 2, (8, 4)), rng.normal(size=(8, 2, 3))),
        exits,
        {"threshold": 0.6},
        covers=lambda logits, inputs: (logits != np.inf).all(),  # SciPy's softmax is NaN there
        grad=(0, 1),
        empty=lambda rng: (np.zeros((0, 3)), np.zeros((0, 2))),
        waits=True,
    ),
    Case(
        "nn.DiscreteActionValue",
        lambda rng: (rng.normal(size=(5, 3)), rng.integers(3, size=5)),
        lambda q, actions: (q[np.arange(len(q)), actions], q.max(1), q.argmax(1)),
        call=discrete,
        grad=(0,),
        empty=lambda rng: (np.zeros((0, 3)), np.zeros(0, int)),
        waits=True,
    ),
    Case(
        "nn.QuadraticActionValue",
        lambda rng: tuple(rng.normal(size=shape) for shape in [(5, 2), (5, 2, 2), 5, (5, 2)]),
        quadratic_by_einsum,
        call=quadratic,
        grad=(0, 1, 2, 3),
        empty=lambda rng: tuple(map(np.zeros, [(0, 2), (0, 2, 2), 0, (0, 2)])),
    ),
    Case(
        "optim.sdca",
        lambda rng: (rng.normal(size=(4, 3)), rng.normal(size=4)),
        lambda x, y: np.linalg.solve(x.T @ x + 30 * np.eye(x.shape[1]), x.T @ y),
        call=lambda x, y: jo.optim.sdca(x, y, l2=30, tol=1e-22).coef,
        empty=lambda rng: (np.zeros((0, 3)), np.zeros(0)),
        waits=True,
    ),
]
_LAYERS = "Linear Embedding LSTM Conv2d ConvTranspose2d BatchNorm LayerNorm".split()
TESTED_IN = {
    **{f"nn.{name}": "nn/test_module.py" for name in ("Module", "ModuleList", "Parameter")},
    **{f"nn.{name}": "nn/test_layers.py" for name in _LAYERS},
    "nn.greedy_decode": "nn/test_inference.py",
    "optim.SGD": "optim/test_descent.py",
    "optim.Adam": "optim/test_descent.py",
    "optim.YellowFin": "optim/test_yellowfin.py",
    "optim.elastic_average": "optim/test_elastic.py",
    "save": "checkpoint/test_checkpoint.py",
    "load": "checkpoint/test_checkpoint.py",
}
