import numpy as np

import jitops as jo
from tests.cases import Case


def half_cosine(start, end, fraction):
    return end + (start - end) * (1 + np.cos(np.pi * np.clip(fraction, 0, 1))) / 2


def restarts(s):
    period = np.floor(np.log2(s // 10 + 1))
    return half_cosine(0.1 + 1.9 * 0.5**period, 0.1, (s - 10 * (2**period - 1)) / (10 * 2**period))


def row(name, arguments, reference, label=""):
    return Case(
        f"schedules.{name}",
        lambda rng: (np.arange(120).reshape(8, 15),),
        lambda steps: reference(np.maximum(steps, 0)),
        call=getattr(jo.schedules, name)(*arguments),
        empty=lambda rng: (np.zeros((0, 3), int),),
        label=label,
    )


LINE = jo.schedules.polynomial_decay(2.0, 40)
CASES = [
    row(
        "polynomial_decay", (2, 50, 0.1, 2), lambda s: 0.1 + 1.9 * (1 - np.minimum(s, 50) / 50) ** 2
    ),
    row(
        "polynomial_decay",
        (2, 50, 0.1, 0.5, True),
        lambda s: 0.1 + 1.9 * (1 - s / (50 * np.maximum(1, np.ceil(s / 50)))) ** 0.5,
        "cycle",
    ),
    row("exponential_decay", (2, 10, 0.9), lambda s: 2 * 0.9 ** (s / 10)),
    row("inverse_time_decay", (2, 10, 0.9, True), lambda s: 2 / (1 + 0.9 * (s // 10))),
    row("piecewise_constant", ([5, 60], [3, 2, 1]), lambda s: 3.0 - (s > 5) - (s > 60)),
    row("cosine_decay", (2, 50, 0.1), lambda s: half_cosine(2, 0.1, s / 50)),
    row("cosine_restarts", (2, 10, 0.1, 2, 0.5), restarts),
    row(
        "one_cycle",
        (1, 100),
        lambda s: np.where(
            s < 30, half_cosine(0.04, 1, s / 30), half_cosine(1, 4e-6, (s - 30) / 70)
        ),
    ),
    row("warmup", (LINE, 10, 0.5), lambda s: np.interp(s, [0, 10, 50], [0.5, 2, 0])),
    row(
        "join",
        ([LINE, 5.0, LINE], [20, 30]),
        lambda s: np.select([s < 20, s < 30], [2 - s / 20, 5], np.interp(s, [30, 70], [2, 0])),
    ),
]
TESTED_IN = {"schedules.Schedule": "schedules/test_schedules.py"}
