"""Inputs that leave the samplers no choice. Their frequencies are tested in tests/random."""

import numpy as np

from tests.cases import Case


def only_choice(probs, rng):
    assert (np.count_nonzero(probs, -1) == 1).all()
    return probs.argmax(-1)


def only_order(scores, **_):
    assert (np.diff(np.sort(scores)) > 0.5).all()
    return np.argsort(-scores)


def no_noise(x, sigma, rng):
    assert not sigma.any()
    return x


CASES = [
    Case(
        "random.categorical",
        lambda rng: (np.eye(5)[rng.integers(0, 5, (2, 3))],),
        only_choice,
        {"rng": 0},
        empty=lambda rng: (np.zeros((0, 5)),),
        waits=True,
    ),
    Case(
        "random.plackett_luce",
        lambda rng: (rng.permutation(12).reshape(2, 6) * 1.0,),
        only_order,
        {"temperature": 1e-3, "rng": 0},
        empty=lambda rng: (np.zeros((2, 0)),),
        waits=True,
    ),
    Case(
        "random.add_noise",
        lambda rng: (rng.normal(size=(3, 4)), np.zeros(4)),
        no_noise,
        {"rng": 0},
        grad=(0,),
        empty=lambda rng: (np.zeros((0, 4)), np.zeros(4)),
    ),
]
