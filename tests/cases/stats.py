import numpy as np

import jitops as jo
from tests.cases import Case
from tests.stats import references


def normal(*shapes):
    """Inputs of these shapes; an integer stands for itself."""
    return lambda rng: tuple(s if isinstance(s, int) else rng.normal(1, 2, s) for s in shapes)


def row(name, shapes, empty=None, label="", wide=(), **options):
    return Case(
        name,
        normal(*shapes),
        getattr(references, name),
        options,
        grad=tuple(i for i, s in enumerate(shapes) if not isinstance(s, int)),
        empty=empty and normal(empty, *shapes[1:]),
        wide=wide,
        label=label,
    )


def sums(rng):
    x = rng.normal(1, 2, (6, 4))
    return np.full(4, 6.0), x.sum(0), (x * x).sum(0), rng.normal(size=4)


CASES = [
    row("moments", [(3, 4, 5)], (0, 4, 5), wide=(1,), axis=(0, 2)),
    row("moments", [(6, 5)], (6, 0), "columns", (1,), axis=0, correction=1, keepdims=True),
    Case(
        "moments",
        lambda rng: (rng.normal(1, 2, (3, 4, 5)), rng.uniform(0.5, 2, (4, 5))),
        lambda x, w, **options: references.moments(x, weights=w, **options),
        {"axis": (0, 2), "correction": 1},
        call=lambda x, w, **options: jo.moments(x, weights=w, **options),
        grad=(0, 1),
        empty=normal((0, 4, 5), (4, 5)),
        wide=(1,),
        label="weighted",
    ),
    Case(
        "sufficient_statistics",
        normal((3, 4, 5), (4,)),
        references.sufficient_statistics,
        {"axis": (0, 2)},
        call=lambda x, shift, axis: jo.sufficient_statistics(x, axis, shift=shift),
        grad=(0, 1),
        empty=normal((0, 4, 5), (4,)),
        wide=(1, 2, 3),
    ),
    Case(
        "normalize_moments",
        sums,
        references.normalize_moments,
        grad=(0, 1, 2, 3),
        empty=normal((0,), (0,), (0,)),
        wide=(1,),
    ),
    row("standardize", [(3, 4, 5)], (3, 0, 5), axis=1),
    row("layer_norm", [(2, 3, 6), (6,), (6,)], (0, 3, 6)),
    row(
        "rms_norm",
        [
            (2, 3, 4),
            (3, 4),
        ],
        (0, 3, 4),
        axis=(1, 2),
    ),
    row("batch_norm", [(3, 4, 5), (4,), (4,)], (0, 4, 5)),
    Case(
        "batch_norm",
        lambda rng: (*normal((3, 5, 4), (4,), (4,), (4,))(rng), rng.uniform(1, 2, 4)),
        references.batch_norm,
        {"channel_axis": -1},
        call=lambda x, w, b, mean, var, **options: jo.batch_norm(
            x, w, b, mean=mean, var=var, **options
        ),
        grad=(0, 1, 2, 3, 4),
        empty=lambda rng: (np.zeros((0, 4)), *np.ones((4, 4))),
        label="inference",
    ),
    row("group_norm", [(2, 6, 5), 2, (6,), (6,)], (0, 6, 5)),
    row("instance_norm", [(2, 3, 5), (3,), (3,)], (2, 3, 0)),
    row("weight_norm", [(3, 2, 4), (3,)], (3, 0, 4)),
    row("softmax", [(3, 6)], (3, 0)),
    row("log_softmax", [(3, 6)], (0, 6)),
    row("logsumexp", [(3, 6)], (3, 0)),
    row("logcumsumexp", [(3, 6)], (3, 0)),
    row("logcumsumexp", [(5, 3)], (0, 3), "reverse", axis=0, reverse=True),
]
TESTED_IN = dict.fromkeys(["RunningMoments", "Summary"], "stats/test_running.py")
