"""Buffers that change in place, on either device. A refused call leaves them as they were."""

from jitops._pickling import publish as _publish
from jitops.state.average import SparseMovingAverage
from jitops.state.episodes import EpisodeBuffer
from jitops.state.history import FrameHistory
from jitops.state.memory import KeyValueMemory
from jitops.state.rows import assign_rows, check_finite, reset_rows
from jitops.state.thin_stack import thin_stack_get, thin_stack_set
from jitops.state.top import TopN

__all__ = [
    "EpisodeBuffer",
    "FrameHistory",
    "KeyValueMemory",
    "SparseMovingAverage",
    "TopN",
    "assign_rows",
    "check_finite",
    "reset_rows",
    "thin_stack_get",
    "thin_stack_set",
]
_publish(__name__)
