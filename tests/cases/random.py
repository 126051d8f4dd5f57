"""Inputs that leave the samplers no choice. Their frequencies are tested in tests/random."""

import numpy as np

from tests.cases import Case

CASES = [
    Case(
        "random.categorical",
        lambda rng: (np.eye(5)[rng.integers(0, 5, (2, 3))],),
        lambda probs, rng: probs.argmax(-1),
        {"rng": 0},
        empty=lambda rng: (np.zeros((0, 5)),),
        covers=lambda probs: (np.count_nonzero(probs, -1) == 1).all(),
        waits=True,
    ),
    Case(
        "random.plackett_luce",
        lambda rng: (rng.permutation(12).reshape(2, 6) * 1.0,),
        lambda scores, **_: np.argsort(-scores),
        {"temperature": 1e-3, "rng": 0},
        empty=lambda rng: (np.zeros((2, 0)),),
        covers=lambda scores: (np.diff(np.sort(scores)) > 0.5).all(),
        waits=True,
    ),
    Case(
        "random.add_noise",
        lambda rng: (rng.normal(size=(3, 4)), np.zeros(4)),
        lambda x, sigma, rng: x,
        {"rng": 0},
        grad=(0,),
        empty=lambda rng: (np.zeros((0, 4)), np.zeros(4)),
        covers=lambda x, sigma: not sigma.any(),
    ),
]
