"""The calls that `jitops.precompile` makes for this family."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitops.random import samplers


def warm_up(put: Callable[[Any], Any], dtype: Any) -> None:
    for shape in ((3,), (2, 3), (2, 1024)):  # each broadcasts differently inside
        x = put(np.ones(shape, dtype))
        samplers.categorical(x)
        samplers.plackett_luce(x)
        samplers.add_noise(x, 1.0)
