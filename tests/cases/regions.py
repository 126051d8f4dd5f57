import numpy as np

from tests.cases import Case
from tests.regions import reference


def speckle(rng):
    return (rng.integers(0, 3, (9, 11)).astype(float),)


CASES = [
    Case("label", speckle, reference.label, empty=lambda rng: (np.zeros((0, 3)),), waits=True),
    Case(
        "label",
        speckle,
        reference.label,
        {"connectivity": 2, "by_value": True, "wrap": True},
        waits=True,
        label="by-value",
    ),
]
