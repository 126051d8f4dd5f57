"""The calls that `jitops.precompile` makes for this family."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitops.random import samplers


def warm_up(put: Callable[[Any], Any], dtype: Any) -> None:
    x = put(np.ones(3, dtype))
    samplers.categorical(x)
    samplers.plackett_luce(x)
    samplers.add_noise(x, 1.0)
