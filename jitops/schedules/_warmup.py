"""The calls that `jitops.precompile` makes for this family."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitops.schedules import decays


def warm_up(put: Callable[[Any], Any], dtype: Any) -> None:
    for schedule in (
        decays.warmup(decays.polynomial_decay(1, 2), 1),
        decays.exponential_decay(1, 2, 0.5),
        decays.inverse_time_decay(1, 2, 0.5),
        decays.piecewise_constant([1], [1, 2]),
        decays.cosine_decay(1, 2),
        decays.cosine_restarts(1, 2),
        decays.one_cycle(1, 2),
    ):
        schedule(put(np.arange(2)))
