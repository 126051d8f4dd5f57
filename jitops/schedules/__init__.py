"""Learning-rate and decay schedules: immutable functions of the step."""

from jitops._pickling import publish as _publish
from jitops.schedules.decays import (
    cosine_decay,
    cosine_restarts,
    exponential_decay,
    inverse_time_decay,
    join,
    one_cycle,
    piecewise_constant,
    polynomial_decay,
    warmup,
)
from jitops.schedules.schedule import Schedule

__all__ = [
    "Schedule",
    "cosine_decay",
    "cosine_restarts",
    "exponential_decay",
    "inverse_time_decay",
    "join",
    "one_cycle",
    "piecewise_constant",
    "polynomial_decay",
    "warmup",
]
_publish(__name__)
