"""The scalar mathematics behind the ops, callable inside your own ``@njit`` or ``@cuda.jit`` code.

Rules check nothing. They are plain Python functions too.
"""

from jitops.boxes import rules as _boxes
from jitops.boxes.rules import *  # noqa: F403
from jitops.schedules import rules as _schedules
from jitops.schedules.rules import *  # noqa: F403

__all__ = []
__all__ += _boxes.__all__
__all__ += _schedules.__all__
