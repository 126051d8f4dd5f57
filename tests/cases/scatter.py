import functools

import numpy as np

import jitops as jo
from tests.cases import Case
from tests.scatter import reference

IDS = np.array([3, 0, 3, 1, 0, 3])
DROP = {"mode": "drop"}


def away_from_zero(rng, *shape):
    return rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape)


def scatter_row(name):
    return Case(
        f"scatter_{name}",
        lambda rng: (away_from_zero(rng, 5, 2), IDS, away_from_zero(rng, 6, 2)),
        functools.partial(reference.scatter, name),
        DROP,
        grad=(0, 2),
        long_like=1,
        empty=lambda rng: (np.ones((3, 2)), IDS[:0], np.ones((0, 2))),
    )


def segment_row(name):
    return Case(
        f"segment_{name}",
        lambda rng: (away_from_zero(rng, 6, 2), IDS, 5),
        functools.partial(reference.segment, name),
        DROP | ({} if name in ("sum", "prod", "softmax") else {"fill_value": 7}),
        grad=() if name.startswith("arg") else (0,),
        empty=lambda rng: (np.ones((0, 2)), IDS[:0], 3),
        wide=(0,) if name == "var" else (),
    )


def passed(x, sources, targets, n, weights, reduce, mode):
    kept = (sources >= 0) & (sources < len(x))
    messages = (x[sources[kept]].T * weights[kept]).T
    return reference.segment(reduce, messages, targets[kept], n, mode=mode)


def propagate_row(reduce):
    return Case(
        "propagate",
        lambda rng: (rng.normal(size=(4, 11)), IDS[::-1] % 3, IDS, 5, away_from_zero(rng, 6)),
        passed,
        DROP | {"reduce": reduce},
        call=lambda *args, **options: jo.propagate(*args[:4], weights=args[4], **options),
        grad=(0, 4),
        empty=lambda rng: (np.ones((3, 2)), IDS[:0], IDS[:0], 2, np.ones(0)),
        label=reduce,
        long_like=1,
    )


CASES = [
    *map(propagate_row, ("sum", "mean", "max")),
    *map(scatter_row, reference.SCATTERS),
    *map(segment_row, reference.SEGMENTS),
    Case(
        "gather",
        lambda rng: (rng.normal(size=(2, 4, 3)), IDS.reshape(2, 3)),
        reference.gather,
        {"axis": 1},
        grad=(0,),
        empty=lambda rng: (np.ones((2, 4, 0)), IDS),
        waits=True,
    ),
]
